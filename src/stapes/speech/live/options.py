"""What a caller may ask of a live session."""

from dataclasses import dataclass
from typing import Any

from stapes.audio.chunking import SpeechFilter
from stapes.errors import InvalidRequestError
from stapes.speech.options import TranscriptionOptions, make_options
from stapes.utils import checks

_USUAL_CHUNK_MS = 500
_USUAL_SILENCE_MS = 600
_LONGEST_PADDING_MS = 5000


@dataclass(frozen=True)
class LiveOptions:
    speech: TranscriptionOptions
    endpoints: SpeechFilter
    chunk_ms: int  # of new audio between two readings, at the least


def make_live_options(usual_seed: int | None = None, /, **fields: Any) -> LiveOptions:
    """The fields of a file's transcription, and `chunk_ms`.

    A session whose options may be sent again has a `usual_seed`, or each time would be a change.
    """
    given = {name: value for name, value in fields.items() if value is not None}
    if given.get("temperature"):
        given.setdefault("seed", usual_seed)
    chunk_ms = checks.number(int, 100, 10_000)("chunk_ms", given.pop("chunk_ms", _USUAL_CHUNK_MS))
    checks.number(int, 0, _LONGEST_PADDING_MS)("vad_padding_ms", given.get("vad_padding_ms", 0))
    if given.get("channels") == "separate":
        raise InvalidRequestError("a live session cannot honour channels", param="channels")
    for name in ("max_completion_tokens", "audio_track"):
        if name in given:
            raise InvalidRequestError(f"a live session cannot honour {name}", param=name)
    # Utterances end at pauses even when nothing is skipped.
    pauses = {
        name: given.pop(name) for name in list(given) if name.startswith("vad_") and name != "vad_filter"
    }
    endpoints = make_options(**{"vad_silence_ms": _USUAL_SILENCE_MS} | pauses).speech_filter
    assert endpoints is not None
    return LiveOptions(make_options(**{"condition_on_previous_text": True} | given), endpoints, chunk_ms)
