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

_ERASE_TO_END, _DIM, _PLAIN, _SAVE_PLACE, _BACK = "\x1b[J", "\x1b[2m", "\x1b[0m", "\x1b7", "\x1b8"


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
    """The answers for the audio on standard input. The last has the decoder's warnings too."""
    from stapes.audio.pcm import read_pipe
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
    """A line for each utterance. A terminal also shows the tail, dimmed."""
    shown, column = 0, 0
    for answer in answers:
        fixed, ends = answer["fixed_text"], answer["utterance_ends"]
        for index, (start, stop) in enumerate(pairwise([shown, *ends, len(fixed)]) if prints_text else ()):
            text = _printable(fixed[start:stop] if column else fixed[start:stop].lstrip())
            column += len(text)
            if index < len(ends) and column:
                text, column = text + "\n", 0
            _write(_ERASE_TO_END * sys.stdout.isatty() + text)
        shown = len(fixed)
        if prints_text and sys.stdout.isatty():
            _show_tail(_printable(answer["text"][shown:]), column)
    transcript: Transcript = answer["transcript"]
    return transcript


def _show_tail(tail: str, column: int) -> None:
    """Only as much as fits on the line, as there is no way back once the screen has scrolled."""
    width = shutil.get_terminal_size().columns
    room = (width - 1 - column % width) // (1 if tail.isascii() else 2)
    _write(f"{_SAVE_PLACE}{_DIM}{tail[: max(room, 0)]}{_PLAIN}{_BACK}")


def _printable(text: str) -> str:
    """A model's text must not steer the terminal."""
    return "".join(" " if ord(c) < 0x20 or 0x7F <= ord(c) < 0xA0 else c for c in text)


def _write(text: str) -> None:
    sys.stdout.buffer.write(text.encode())  # As UTF-8, whatever the locale.
    sys.stdout.flush()
