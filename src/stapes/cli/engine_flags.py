"""The flags that every command with an engine shares."""

import argparse
import json
import re
from typing import Any

from stapes.settings import CHOICES, DEFAULT_MODEL, SETTING_NAMES

_MULTIPLES = {"": 1, "k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2, "g": 1000**3, "G": 1024**3}


def size(text: str) -> int:
    """A count as vLLM writes it: 1k is 1000 and 1K is 1024."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([kKmMgG]?)", text)
    if match is None or ("." in text and not match[2]):
        raise ValueError(text)
    return round(float(match[1]) * _MULTIPLES[match[2]])


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument_group("engine").add_argument
    flag("--model", help=f"a name on the Hugging Face hub, or a folder (default: {DEFAULT_MODEL})")
    flag("--revision", help="the branch, tag or commit on the hub")
    flag(
        "--dtype", choices=CHOICES["dtype"], metavar="TYPE", help="auto (int8), float32, bfloat16 or float16"
    )
    flag("--quantization", choices=CHOICES["quantization"], help="auto means int8 unless --dtype is given")
    flag("--fold", choices=CHOICES["fold"], help="fold the padding after short clips (default: auto)")
    flag(
        "--max-model-len",
        type=size,
        metavar="N",
        help="prompt and output tokens per window (default: the model's)",
    )
    flag("--max-num-seqs", type=size, metavar="N", help="windows decoded together (default: 64)")
    flag("--kv-cache-memory-bytes", type=size, metavar="N", help="the size of the cache, such as 2G")
    flag("--threads", type=int, metavar="N", help="default: the cores that affinity and quota allow")
    flag("--load-format", choices=CHOICES["load_format"], help="dummy runs on random weights, for timing")
    flag(
        "--limit-mm-per-prompt",
        metavar="JSON",
        help='the most clips in a prompt, as {"audio": 1} (default: 999)',
    )
    switch: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
    flag("--enable-prompt-embeds", **switch, help="accept embeddings in place of a prompt")
    flag("--enable-mm-embeds", **switch, help="accept embeddings in place of a clip")

    flag = parser.add_argument_group(
        "from vLLM and FunASR", "accepted, or refused with the remedy"
    ).add_argument
    flag("-tp", "--tensor-parallel-size", type=int, metavar="N")
    flag("--gpu-memory-utilization", type=float, metavar="SHARE")
    flag("-cc", "--compilation-config", type=json.loads, metavar="JSON")
    flag("--enforce-eager", **switch)
    flag("--trust-remote-code", **switch)
    flag("--device")
    flag("--hub")


def engine_choices(arguments: argparse.Namespace) -> dict[str, Any]:
    given = {name: getattr(arguments, name, None) for name in SETTING_NAMES}
    return {name: value for name, value in given.items() if value is not None}
