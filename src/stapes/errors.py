"""Errors whose message is fit to show a user as it is, and the helpers that word those messages."""

import reprlib
from collections.abc import Iterable

_MAX_SHOWN_CHARS = 60  # Enough to recognise a value, and short enough for one line of a log.
_SHORT_REPR = reprlib.Repr()
_SHORT_REPR.maxstring = _MAX_SHOWN_CHARS
_SHORT_REPR.maxlevel = 2

MEMORY_REMEDY = "free some, or choose a smaller model, such as base"


class StapesError(Exception):
    """Base of every error that Stapes raises on purpose."""


class InvalidRequestError(StapesError, ValueError):
    """The caller's audio or options cannot be served. `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class StartupError(StapesError):
    """The model or the engine's settings cannot be used on this machine."""


class EngineError(StapesError):
    """A valid request failed inside the engine."""


class UnavailableError(EngineError):
    """A valid request cannot be served now, and may be sent again later."""


def no_room(what: str, error: OSError) -> UnavailableError:
    """The error for a temporary file that could not be written."""
    return UnavailableError(f"{what} cannot be stored ({error.strerror}); set TMPDIR to a folder with room")


def is_out_of_memory(error: Exception) -> bool:
    """PyTorch, safetensors and the dynamic loader tell this only in their messages."""
    signs = ("allocate memory", "failed to map segment")
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)


def missing_extra(what: str, extra: str) -> StapesError:
    """The error for a feature whose optional packages are not installed."""
    return StapesError(
        f"{what} needs more packages; install Stapes with its extra, as in pip install '.[{extra}]'"
    )


def shown(value: object) -> str:
    """Quote a caller's value for a message, at the same cost however large the value is."""
    try:
        return _SHORT_REPR.repr(value)[:_MAX_SHOWN_CHARS]
    except ValueError:  # Python refuses to print an integer of thousands of digits.
        return "a value that is too large to show"


def suggestion(name: str, known: Iterable[str]) -> str:
    """Return "; did you mean ...?" with the closest known name, or nothing if none is close."""
    import difflib  # Every process imports this module, and few ever need a suggestion.

    close = difflib.get_close_matches(name[:_MAX_SHOWN_CHARS], list(known), 1)
    return f"; did you mean {close[0]}?" if close else ""
