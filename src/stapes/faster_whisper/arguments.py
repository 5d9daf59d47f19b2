"""From faster-whisper's arguments to Stapes's settings and options."""

import math
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from numbers import Real
from typing import Any

from stapes.errors import InvalidRequestError, StartupError, shown, suggestion
from stapes.faster_whisper.vad import vad_values
from stapes.speech.terms.lists import MAX_TERM_CHARS, split_terms

# `transcribe`'s arguments after the audio, in their order, with faster-whisper's defaults.
DEFAULTS: dict[str, Any] = {
    "language": None,
    "task": "transcribe",
    "log_progress": False,
    "beam_size": 5,
    "best_of": 5,
    "patience": 1,
    "length_penalty": 1,
    "repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "temperature": (0.0, 0.2, 0.4, 0.6, 0.8, 1.0),
    "compression_ratio_threshold": 2.4,
    "log_prob_threshold": -1.0,
    "no_speech_threshold": 0.6,
    "condition_on_previous_text": True,
    "prompt_reset_on_temperature": 0.5,
    "initial_prompt": None,
    "prefix": None,
    "suppress_blank": True,
    "suppress_tokens": [-1],
    "without_timestamps": False,
    "max_initial_timestamp": 1.0,
    "word_timestamps": False,
    "prepend_punctuations": "\"'\u201c\xbf([{-",
    "append_punctuations": "\"'.\u3002,\uff0c!\uff01?\uff1f:\uff1a\u201d)]}\u3001",
    "multilingual": False,
    "vad_filter": False,
    "vad_parameters": None,
    "max_new_tokens": None,
    "chunk_length": None,
    "clip_timestamps": "0",
    "hallucination_silence_threshold": None,
    "hotwords": None,
    "language_detection_threshold": 0.5,
    "language_detection_segments": 1,
}
BATCHED_DEFAULTS = DEFAULTS | {"vad_filter": True, "clip_timestamps": None, "batch_size": 8}
# These would change the text, in ways that Stapes lacks.
_ONLY_DEFAULT = (
    *("no_repeat_ngram_size", "prefix", "suppress_blank", "suppress_tokens"),
    *("prepend_punctuations", "append_punctuations"),
)
_VAD_OPTIONS = {
    "threshold": "vad_threshold",
    "min_silence_duration_ms": "vad_silence_ms",
    "speech_pad_ms": "vad_padding_ms",
}
_FLOAT_TYPES = ("float32", "float16", "bfloat16")
_OTHER_TYPES = ("default", "auto", "int8", "int8_float32", "int8_float16", "int8_bfloat16", "int16")


def dtype_of(compute_type: str) -> str:
    if compute_type not in (*_FLOAT_TYPES, *_OTHER_TYPES):
        raise StartupError(f"compute_type must be one of {', '.join(_OTHER_TYPES + _FLOAT_TYPES)}")
    return compute_type if compute_type in _FLOAT_TYPES else "auto"


def bind(defaults: dict[str, Any], positional: Sequence[Any], named: dict[str, Any]) -> dict[str, Any]:
    """Return every argument by name. Refuse those that cannot be honoured."""
    given = dict(zip(defaults, positional, strict=False)) | named
    for name, value in given.items():
        if name not in defaults:
            raise TypeError(f"transcribe() has no argument {shown(name)}{suggestion(name, defaults)}")
        if name in _ONLY_DEFAULT and (list(value) if isinstance(value, tuple) else value) != defaults[name]:
            raise InvalidRequestError(f"{name} is supported only as {defaults[name]!r}", name)
    if not isinstance(given.get("initial_prompt"), str | None):
        raise InvalidRequestError("initial_prompt must be text, not token ids", "initial_prompt")
    return defaults | given


def temperatures_of(arguments: dict[str, Any]) -> list[Any]:
    given = arguments["temperature"]
    return [given] if isinstance(given, Real) else list(given) or [0]


def options_of(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the options of `LLM.transcribe`, but for the language."""
    temperatures = temperatures_of(arguments)
    beam_size = 1 if temperatures[0] else arguments["beam_size"]  # With a temperature, it samples instead.
    vad_filter = bool(arguments["vad_filter"]) and not clips_of(arguments["clip_timestamps"])
    return {
        **{name: arguments[name] for name in ("task", "repetition_penalty", "condition_on_previous_text")},
        **vad_options_of(vad_filter, arguments["vad_parameters"]),
        "prompt": arguments["initial_prompt"],
        "hotwords": _hotwords(arguments["hotwords"] or ""),
        "temperature": float(temperatures[0]),
        "fallback": len(temperatures) > 1,
        "beam_size": beam_size,
        "length_penalty": 1 if beam_size == 1 else arguments["length_penalty"],
        "max_completion_tokens": arguments["max_new_tokens"],
    }


def vad_options_of(vad_filter: object, vad_parameters: Any) -> dict[str, Any]:
    """Return Stapes's options for speech detection."""
    given = vad_values(vad_parameters)
    options = {option: given[name] for name, option in _VAD_OPTIONS.items() if name in given}
    return options | {"vad_filter": True} if vad_filter else {"vad_filter": False}


def _hotwords(text: str) -> list[str]:
    """To faster-whisper they are a prompt, so people often put only spaces between them."""
    terms = split_terms(text)
    if len(terms) != 1:
        return list(terms)
    words = [word for word in terms[0].split() if word != word.lower() or len(word) > 4]
    return [term for term in (*terms, *words) if len(term) <= MAX_TERM_CHARS]


def clips_of(timestamps: Any) -> list[tuple[float, float]]:
    """Return the start and end of each clip in seconds, or nothing for the whole recording."""
    try:
        items = timestamps.split(",") if isinstance(timestamps, str) else timestamps or []
        pairs = ((item["start"], item["end"]) if isinstance(item, Mapping) else (item,) for item in items)
        times = [float(time) for pair in pairs for time in pair if time != ""]
    except (TypeError, ValueError, KeyError):
        times = [math.nan]
    clips = list(zip_longest(times[::2], times[1::2], fillvalue=math.inf))
    if not all(0 <= start < end for start, end in clips):
        raise InvalidRequestError(
            "clip_timestamps takes each clip's start and end in seconds", "clip_timestamps"
        )
    return [] if times == [0] else clips
