"""What a live session gives. Times are seconds from its start."""

from dataclasses import dataclass

from stapes.speech.transcript import TokenLogprob, Transcript, Word


@dataclass(frozen=True)
class SpeechStarted:
    time: float


@dataclass(frozen=True, kw_only=True)
class Update:
    """What one pass of the model has changed."""

    text: str = ""  # newly committed, and final; a session's text is these, joined
    words: tuple[Word, ...] = ()
    logprobs: tuple[TokenLogprob, ...] = ()
    tail: str = ""  # what may follow, in place of the last tail


@dataclass(frozen=True)
class SpeechStopped:
    time: float


@dataclass(frozen=True)
class UtteranceEnded:
    """All of an utterance's text has been committed."""

    transcript: Transcript


Event = SpeechStarted | Update | SpeechStopped | UtteranceEnded
