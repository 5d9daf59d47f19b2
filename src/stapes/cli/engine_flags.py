"""The flags that every command with an engine shares."""

import argparse
import json
from typing import Any

from stapes.limits import flag_of
from stapes.settings import CHOICES, DEFAULT_MODEL, SETTING_NAMES, foreign, size

_SHORT = {"pipeline_parallel_size": "-pp", "optimization_level": "-O"}
_JSON = ("hf_overrides", "mm_processor_kwargs", "override_generation_config")


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument_group("engine").add_argument
    flag(
        "--model",
        help=f"a folder, a Hugging Face name, or a short one such as turbo (default: {DEFAULT_MODEL})",
    )
    flag("--revision", help="the branch, tag or commit on the hub")
    flag(
        "--dtype",
        choices=CHOICES["dtype"],
        metavar="TYPE",
        help="auto (int8; 16 bits on a GPU), float32, bfloat16 or float16",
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
    flag(
        "--max-num-seqs",
        type=size,
        metavar="N",
        help="windows decoded together (default: 64, or 256 on a GPU)",
    )
    flag("--kv-cache-memory-bytes", type=size, metavar="N", help="the size of the cache, such as 2G")
    flag(
        "--load-format",
        choices=CHOICES["load_format"],
        help="safetensors reads no pickle, and pt only pickles; dummy runs on random weights, for timing",
    )
    flag(
        "--limit-mm-per-prompt",
        metavar="JSON",
        help='the most clips in a prompt, as {"audio": 1} (default: 999)',
    )
    switch: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
    flag("--enable-prompt-embeds", **switch, help="accept embeddings in place of a prompt")
    flag("--enable-mm-embeds", **switch, help="accept embeddings in place of a clip")
    flag(
        "--max-num-batched-tokens",
        type=size,
        metavar="N",
        help="positions in one step (default: 512, or 8192 on a GPU)",
    )
    flag(
        "--enable-prefix-caching", **switch, help="share the pages of prompts that begin alike (default: on)"
    )
    flag(
        "--generation-config",
        choices=CHOICES["generation_config"],
        help="vllm leaves out the checkpoint's sampling defaults",
    )
    flag("--download-dir", metavar="FOLDER", help="in place of the hub's usual cache")

    flag = parser.add_argument_group("hardware").add_argument
    flag("--device", help="auto (a GPU if there is one), cpu, cuda or xpu")
    flag("--threads", type=int, metavar="N", help="of each rank; default: its share of the usable cores")
    flag("-tp", "--tensor-parallel-size", type=int, metavar="N", help="ranks that share the model's layers")
    flag("-dp", "--data-parallel-size", type=int, metavar="N", help="whole copies of the model")
    flag(
        "--gpu-memory-utilization", type=float, metavar="X", help="the share of a GPU to fill (default: 0.92)"
    )
    flag("--enforce-eager", **switch, help="no CUDA graphs and no compilation")
    flag(
        "-cc",
        "--compilation-config",
        metavar="JSON",
        help='compile unquantised layers, as with {"inductor_compile_config": {"max_autotune": true}}',
    )

    # They are many, and docs/from-vllm.md lists them.
    for name in foreign.NAMES:
        kind: dict[str, Any] = {"type": int} if name.endswith("parallel_size") else {}
        if name in foreign.SWITCHES or name == "enable_lora":
            kind = switch
        elif name in _JSON:
            kind = {"type": json.loads, "metavar": "JSON"}
        parser.add_argument(*filter(None, [_SHORT.get(name), flag_of(name)]), **kind, help=argparse.SUPPRESS)


def engine_choices(arguments: argparse.Namespace) -> dict[str, Any]:
    given = {name: getattr(arguments, name, None) for name in SETTING_NAMES}
    return {name: value for name, value in given.items() if value is not None}
