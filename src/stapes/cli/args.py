"""The flags that several commands share. They are generated from the pydantic fields of the same names.

A field's type, description and default make its flag. `_OVERRIDES` adds what only a command line needs.
Every flag defaults to None, so that the field's own default applies and a config file can fill it in.
"""

import argparse
import json
import re
from collections.abc import Collection
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from stapes.cli.parser import AddFlag, FlagParser, port
from stapes.config import vllm_compat
from stapes.config.engine import parse_size
from stapes.config.engine_args import SETTING_NAMES, HardwareArgs, ModelArgs
from stapes.config.limits import LIMITS, flag_of
from stapes.config.validation import Schema, validate
from stapes.errors import StapesError
from stapes.utils.files import require_path

# argparse names these functions in its complaints, as in "invalid size value".


def size(text: str) -> int:
    return parse_size(text)


def amount(text: str) -> float:
    return parse_size(text) if text[-1:] in "kKmMgG" else float(text)


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def names(text: str) -> list[str]:
    """Read a JSON list, as vLLM takes it, or names with commas between."""
    listed = json.loads(text) if text.lstrip().startswith("[") else text.split(",")
    if not all(isinstance(name, str) for name in listed):
        raise ValueError(text)
    return [name.strip() for name in listed if name.strip()]


_SHORT_FLAGS = {
    "quantization": "-q",
    "tensor_parallel_size": "-tp",
    "data_parallel_size": "-dp",
    "pipeline_parallel_size": "-pp",
    "compilation_config": "-cc",
    "optimization_level": "-O",
}
# Keywords for `add_argument`, by field. The parser lets a flag whose metavar is JSON be given key by key.
_OVERRIDES: dict[str, dict[str, Any]] = {
    "dtype": {"metavar": "TYPE"},
    "max_model_len": {"type": str},
    **{name: {"type": size} for name in ("max_num_seqs", "kv_cache_memory_bytes", "max_num_batched_tokens")},
    "limit_mm_per_prompt": {"type": str, "metavar": "JSON"},
    **{name: {"metavar": "JSON"} for name in ("compilation_config", "profiler_config")},
    **{name: {"metavar": "FOLDER"} for name in ("download_dir", "data_dir", "allowed_local_media_path")},
    "allowed_media_domains": {"nargs": "+", "metavar": "HOST"},
    **{name: {"metavar": "A,B"} for name in ("languages", "hotwords", "speaker_names")},
    "replacements": {"metavar": "A=>B,C=>D"},
    "spk_model": {"metavar": "NAME"},
    "prompt": {"metavar": "TEXT"},
    **{name: {"type": port} for name in ("port", "wyoming_port")},
    "extra_models": {"nargs": "+", "action": "extend", "metavar": "NAME"},
    "served_model_name": {"nargs": "+", "metavar": "NAME"},
    "root_path": {"metavar": "PATH"},
    "api_key": {"nargs": "+", "action": "extend", "metavar": "KEY"},
    "allowed_hosts": {"type": names, "nargs": "+", "action": "extend", "metavar": "NAME"},
    **{f"allowed_{part}": {"type": names, "metavar": "LIST"} for part in ("origins", "methods", "headers")},
    **{name: {"metavar": "FILE"} for name in ("ssl_certfile", "ssl_keyfile", "ssl_ca_certs")},
    "ssl_ciphers": {"metavar": "LIST"},
    **{name: {"type": amount, "metavar": "N"} for name in LIMITS},
}
_VLLM_JSON_FLAGS = ("hf_overrides", "mm_processor_kwargs", "override_generation_config")
# Options of a transcription that only HTTP, Python and a batch's manifest offer.
_OPTIONS_WITHOUT_FLAG = (
    "max_completion_tokens",
    "length_penalty",
    "top_p",
    "top_k",
    "min_p",
    "frequency_penalty",
    "presence_penalty",
)
# The sections of the help, each with a pattern for the names of its options. The others are about decoding.
_OPTION_GROUPS = {
    "language and wording": "task|language|prompt|hotwords|replacements|itn",
    "speakers and channels": "spk|speaker|channels|track",
    "speech detection": "vad_",
}


def add_flags(add_flag: AddFlag, schema: type[Schema], skip: Collection[str] = ()) -> None:
    """Add a flag for each field of a schema."""
    for name, field in schema.model_fields.items():
        if name not in skip:
            add_field_flag(add_flag, name, field)


def add_field_flag(add_flag: AddFlag, name: str, field: FieldInfo) -> None:
    keywords = _keywords_for(field.annotation) | _OVERRIDES.get(name, {})
    add_flag(*_spellings(name), help=_help_for(field), **keywords)


def _spellings(name: str) -> list[str]:
    return [_SHORT_FLAGS[name], flag_of(name)] if name in _SHORT_FLAGS else [flag_of(name)]


def _keywords_for(annotation: Any) -> dict[str, Any]:
    """How argparse reads a value of this type. Any other type stays text, for the field to read."""
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin in (Annotated, Union, UnionType):
        return _keywords_for(next(part for part in parts if part is not NoneType))
    if origin is Literal:
        return {"type": type(parts[0]), "choices": parts}
    if annotation is bool:
        return {"action": argparse.BooleanOptionalAction}
    if annotation in (int, float):
        return {"type": annotation, "metavar": "N" if annotation is int else "X"}
    return {}


def _help_for(field: FieldInfo) -> str:
    """The description, and the default unless that is off or empty."""
    default = field.default
    if default is True:
        default = "on"
    elif default is False or default == "" or not isinstance(default, str | int | float):
        return str(field.description)
    elif isinstance(default, float):
        default = f"{default:g}"
    return f"{field.description} (default: {default})"


def add_engine_flags(parser: FlagParser) -> None:
    add_flags(parser.group("engine"), ModelArgs)
    add_flags(parser.group("hardware"), HardwareArgs)
    # vLLM's other flags are too many for the help; docs/from-vllm.md lists them.
    for name in vllm_compat.NAMES:
        keywords: dict[str, Any] = {}
        if name in vllm_compat.SWITCHES or name == "enable_lora":
            keywords = {"action": argparse.BooleanOptionalAction}
        elif name in _VLLM_JSON_FLAGS:
            keywords = {"type": json.loads, "metavar": "JSON"}
        elif name == "pipeline_parallel_size":
            keywords = {"type": int}
        parser.add_argument(*_spellings(name), **keywords, help=argparse.SUPPRESS)


def engine_args(arguments: argparse.Namespace) -> dict[str, Any]:
    """The engine's flags that were given, as keywords for `make_settings` or `LLM`."""
    values = {name: getattr(arguments, name, None) for name in SETTING_NAMES}
    return {name: value for name, value in values.items() if value is not None}


def add_transcription_flags(parser: FlagParser) -> None:
    from stapes.speech.options import TranscriptionFields  # `stapes serve --help` need not load numpy.

    groups = {title: parser.group(title) for title in (*_OPTION_GROUPS, "decoding")}
    for name, field in TranscriptionFields.model_fields.items():
        title = next((title for title, words in _OPTION_GROUPS.items() if re.search(words, name)), "decoding")
        if name == "spk":
            groups[title]("--speakers", dest=name, action="store_true", default=None, help=field.description)
        elif name not in _OPTIONS_WITHOUT_FLAG:
            add_field_flag(groups[title], name, field)
    groups["language and wording"]("--hotwords-file", metavar="FILE", help="more hotwords, one in each line")


def transcription_args(arguments: argparse.Namespace) -> dict[str, Any]:
    """The decoding flags as keywords for `make_options`, with None for those not given.

    The values stay as they were typed, since `stapes batch` stores a digest of them with each row.
    """
    from stapes.speech.options import OPTION_NAMES

    options = {name: getattr(arguments, name) for name in OPTION_NAMES if name not in _OPTIONS_WITHOUT_FLAG}
    if arguments.hotwords_file is not None:
        options["hotwords"] = _with_hotwords_of(arguments.hotwords_file, arguments.hotwords)
    return options


def _with_hotwords_of(path: str, given: str | None) -> list[str]:
    from stapes.audio.manifest import read_text
    from stapes.speech.terms.lists import Hotwords

    require_path(path)
    listed = validate(Hotwords, f"{path}:", read_text(Path(path)))
    if not listed:
        raise StapesError(f"{path} has no hotwords")
    return [*validate(Hotwords, "hotwords", given or ""), *listed]


def add_ray_flags(add_flag: AddFlag) -> None:
    add_flag("--ray-address", metavar="ADDRESS", help="of a cluster, or RAY_ADDRESS")
    add_flag("--cpus-per-worker", type=count, metavar="N", help="default: a node's, up to 16")
    add_flag("--max-workers", type=count, metavar="N", help="default: as many as the cluster has room for")
