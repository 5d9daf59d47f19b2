"""The flags that every command with an engine shares."""

import argparse
import json
from typing import Any

from stapes.limits import flag_of
from stapes.settings import CHOICES, DEFAULT_MODEL, SETTING_NAMES, foreign, size

_SHORT = {
    "tensor_parallel_size": "-tp",
    "pipeline_parallel_size": "-pp",
    "data_parallel_size": "-dp",
    "compilation_config": "-cc",
    "optimization_level": "-O",
}
_JSON = ("compilation_config", "hf_overrides", "mm_processor_kwargs", "override_generation_config")


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument_group("engine").add_argument
    flag("--model", help=f"a name on the Hugging Face hub, or a folder (default: {DEFAULT_MODEL})")
    flag("--revision", help="the branch, tag or commit on the hub")
    flag(
        "--dtype", choices=CHOICES["dtype"], metavar="TYPE", help="auto (int8), float32, bfloat16 or float16"
    )
    flag(
        "-q",
        "--quantization",
        choices=CHOICES["quantization"],
        help="auto means int8 unless --dtype is given",
    )
    flag("--fold", choices=CHOICES["fold"], help="fold the padding after short clips (default: auto)")
    flag(
        "--max-model-len",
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
    flag("--max-num-batched-tokens", type=size, metavar="N", help="positions in one step (default: 512)")
    flag(
        "--enable-prefix-caching", **switch, help="share the pages of prompts that begin alike (default: on)"
    )
    flag(
        "--generation-config",
        choices=CHOICES["generation_config"],
        help="vllm leaves out the checkpoint's sampling defaults",
    )
    flag("--download-dir", metavar="FOLDER", help="in place of the hub's usual cache")

    # They are many, and docs/from-vllm.md lists them.
    for name in foreign.NAMES:
        kind: dict[str, Any] = {"type": int} if name.endswith("parallel_size") else {}
        if name in foreign.SWITCHES or name == "enable_lora":
            kind = switch
        elif name in _JSON:
            kind = {"type": json.loads, "metavar": "JSON"}
        elif name == "gpu_memory_utilization":
            kind = {"type": float}
        parser.add_argument(*filter(None, [_SHORT.get(name), flag_of(name)]), **kind, help=argparse.SUPPRESS)


def engine_choices(arguments: argparse.Namespace) -> dict[str, Any]:
    given = {name: getattr(arguments, name, None) for name in SETTING_NAMES}
    return {name: value for name, value in given.items() if value is not None}
