"""Errors whose message is fit to show a user as it is."""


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
    return UnavailableError(f"{what} cannot be stored ({error.strerror}); set TMPDIR to a folder with room")


def missing_extra(what: str, extra: str) -> StapesError:
    return StapesError(
        f"{what} needs more packages; install Stapes with its extra, as in pip install '.[{extra}]'"
    )
