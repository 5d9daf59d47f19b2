"""`stapes transcribe --live -`: text on standard output while the audio is still coming."""

import os
import shutil
import signal
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stapes.llm import LLM
    from stapes.speech.transcript import Transcript

# A terminal's escape sequences.
_ERASE_TO_END = "\x1b[J"
_DIM, _PLAIN = "\x1b[2m", "\x1b[0m"
_SAVE_CURSOR, _RESTORE_CURSOR = "\x1b7", "\x1b8"


@contextmanager
def interrupt_ends_input() -> Iterator[None]:
    """The first Ctrl-C ends the audio with what has come, so that its last words still show."""

    def stop_waiting(number: int, frame: object) -> None:
        os.set_blocking(sys.stdin.fileno(), False)
        signal.signal(signal.SIGINT, before)

    before = signal.signal(signal.SIGINT, stop_waiting)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
        os.set_blocking(sys.stdin.fileno(), True)


def live_answers(llm: "LLM", rate: int | None, options: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield `streaming_generate`'s answers for standard input. The last has the decoder's warnings too."""
    from stapes.audio.pipe import read_pipe
    from stapes.speech.options import make_options

    track = make_options(**{name: options[name] for name in ("audio_track", "language", "languages")}).track
    warnings: list[str] = []
    chunks = read_pipe(sys.stdin.buffer, rate, track, warnings)
    live_options = {name: value for name, value in options.items() if name != "audio_track"}
    for answer in llm.streaming_generate(chunks, **live_options):
        if answer["is_final"]:
            answer["transcript"].warnings[:0] = warnings
        yield answer


def show_live(answers: Iterable[dict[str, Any]], *, prints_text: bool) -> "Transcript":
    """Print a line for each utterance, and return the whole transcript.

    A terminal also shows the tail, which may still change, dimmed.
    """
    is_terminal = sys.stdout.isatty()
    num_printed, column = 0, 0
    for answer in answers:
        if not prints_text:
            continue
        fixed, ends = answer["fixed_text"], answer["utterance_ends"]
        for index, (start, stop) in enumerate(pairwise([num_printed, *ends, len(fixed)])):
            text = _printable(fixed[start:stop] if column else fixed[start:stop].lstrip())
            column += len(text)
            if index < len(ends) and column:
                text, column = text + "\n", 0
            _write(_ERASE_TO_END + text if is_terminal else text)
        num_printed = len(fixed)
        if is_terminal:
            _show_tail(_printable(answer["text"][num_printed:]), column)
    transcript: Transcript = answer["transcript"]
    return transcript


def _show_tail(tail: str, column: int) -> None:
    """Show as much of the tail as fits on the line. Once the screen has scrolled, it cannot be erased."""
    width = shutil.get_terminal_size().columns
    columns_per_char = 1 if tail.isascii() else 2  # Chinese and Japanese characters are twice as wide.
    room = (width - 1 - column % width) // columns_per_char
    _write(f"{_SAVE_CURSOR}{_DIM}{tail[: max(room, 0)]}{_PLAIN}{_RESTORE_CURSOR}")


def _printable(text: str) -> str:
    """Replace control characters with spaces, so that a model's text cannot steer the terminal."""
    return "".join(" " if ord(c) < 0x20 or 0x7F <= ord(c) < 0xA0 else c for c in text)


def _write(text: str) -> None:
    sys.stdout.buffer.write(text.encode())  # As UTF-8, whatever the locale.
    sys.stdout.flush()
