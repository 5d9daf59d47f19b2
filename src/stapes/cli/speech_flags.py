"""The flags that say how to transcribe."""

import argparse
from typing import Any

_SWITCH = argparse.BooleanOptionalAction
# By the name that the Python API has for each.
_OPTIONS: dict[str, dict[str, Any]] = {
    "language": {"help": "the language spoken, such as en, pt-BR or German (default: detect it)"},
    "languages": {"metavar": "A,B", "help": "detect the language among these"},
    "task": {"choices": ["transcribe", "translate"], "help": "translate gives English"},
    "prompt": {"metavar": "TEXT", "help": "text that precedes the audio, to guide spelling and style"},
    "hotwords": {"metavar": "A,B", "help": "names and terms to expect"},
    "itn": {"action": _SWITCH, "help": "write numbers as figures (default: on; Fun-ASR can turn it off)"},
    "audio_track": {"type": int, "metavar": "N", "help": "from 1 (default: by language, else the main one)"},
    "channels": {"choices": ["mix", "separate"], "help": "separate transcribes each side of a call"},
    "num_speakers": {"type": int, "metavar": "N", "help": "how many speak, if known; implies --speakers"},
    "condition_on_previous_text": {"action": _SWITCH, "help": "give each window the text before it (slower)"},
    "vad_filter": {"action": _SWITCH, "help": "skip what is not speech (default: on)"},
    "vad_threshold": {"type": float, "metavar": "P", "help": "lower keeps more (default: 0.35)"},
    "vad_padding_ms": {"type": int, "metavar": "N", "help": "kept around speech (default: 400)"},
    "vad_silence_ms": {"type": int, "metavar": "N", "help": "the shortest pause to skip (default: 2000)"},
    "beam_size": {"type": int, "metavar": "N", "help": "search with N beams (default: 1)"},
    "temperature": {"type": float, "metavar": "T", "help": "default: 0"},
    "fallback": {"action": _SWITCH, "help": "decode doubtful or missing text again (default: on)"},
    "repetition_penalty": {"type": float, "metavar": "X", "help": "default: 1"},
    "seed": {"type": int, "metavar": "N", "help": "for random draws"},
}


def add_speech_flags(parser: argparse.ArgumentParser) -> None:
    decoding = parser.add_argument_group("decoding")
    decoding.add_argument("--speakers", dest="spk", action="store_true", default=None, help="say who speaks")
    for name, settings in _OPTIONS.items():
        decoding.add_argument(f"--{name.replace('_', '-')}", **settings)


def speech_choices(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in [*_OPTIONS, "spk"]}
