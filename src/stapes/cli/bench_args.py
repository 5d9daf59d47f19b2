"""The flags of `stapes bench serve`, which are those of `vllm bench serve`."""

import argparse
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stapes.cli.parser import FlagParser, port

SAMPLING_FLAGS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
)


def _number(kind: Callable[[str], Any], *, allow_zero: bool) -> Callable[[str], Any]:
    """The type of a flag that takes a positive number, or with `allow_zero` also 0."""

    def number(text: str) -> Any:
        if not ((value := kind(text)) > 0 or (allow_zero and value == 0)):
            raise argparse.ArgumentTypeError(f"must be {'at least' if allow_zero else 'above'} 0, not {text}")
        return value

    return number


def numbers(text: str) -> tuple[float, ...]:
    return tuple(map(float, text.split(",")))


def json_object(text: str) -> dict[str, Any]:
    if not isinstance(value := json.loads(text), dict):
        raise ValueError(text)
    return value


def _pair(separator: str) -> Callable[[str], tuple[str, str]]:
    """The type of a flag that takes a key and a value, with `separator` between them."""

    def pair(text: str) -> tuple[str, str]:
        key, found, value = text.partition(separator)
        if not (found and key.strip()):
            raise argparse.ArgumentTypeError(f"must be like KEY{separator}VALUE")
        return key.strip(), value.strip()

    return pair


def add_bench_flags(parser: FlagParser) -> None:
    count, whole = _number(int, allow_zero=False), _number(int, allow_zero=True)
    rate, seconds = _number(float, allow_zero=False), _number(float, allow_zero=True)
    on: dict[str, Any] = {"action": "store_true"}
    pairs: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}

    flag = parser.group("server")
    flag(
        "--backend",
        "--endpoint-type",
        choices=("openai-audio", "openai-chat", "openai-realtime"),
        help="default: by the endpoint",
    )
    flag("--host", default="127.0.0.1", help="default: 127.0.0.1")
    flag("--port", type=port, default=8000, help="default: 8000")
    flag("--base-url", metavar="URL", help="the server, in place of --host and --port")
    flag("--endpoint", metavar="PATH", help="default: the back end's")
    flag(
        "--header", type=_pair("="), metavar="K=V", **pairs, help="OPENAI_API_KEY is sent as the bearer token"
    )
    flag("--insecure", **on, help="do not check the server's certificate")
    flag("--model", help="default: the first that the server lists")
    flag("--served-model-name", metavar="NAME", help="if requests must call it otherwise")
    flag("--tokenizer", metavar="NAME", help="for counting tokens (default: the model's)")
    flag("--skip-tokenizer-init", **on, help="use only the server's counts")
    flag(
        "--ready-check-timeout-sec",
        type=seconds,
        default=0,
        metavar="S",
        help="wait so long for a first answer",
    )
    flag("--profile", **on, help="have the server profile the run")

    flag = parser.group("data")
    flag("--dataset-name", choices=("hf", "custom_audio", "folder"), help="default: by what the path is")
    flag(
        "--dataset-path",
        required=True,
        metavar="PATH",
        help="a hub data set or its copy, a manifest or a folder",
    )
    flag("--hf-subset", metavar="NAME")
    flag("--hf-split", metavar="NAME", help="default: train")
    flag("--no-stream", **on, help="download a hub data set whole; replies are streamed all the same")
    flag("--num-prompts", type=whole, default=1000, metavar="N", help="default: 1000; 0 sends each clip once")
    flag("--no-oversample", **on, help="do not repeat clips to make up the number")
    flag("--disable-shuffle", **on)
    flag("--seed", type=whole, default=0, help="for the order of the clips and the times of arrival")
    flag("--asr-min-audio-len-sec", type=seconds, default=0, metavar="S")
    flag("--asr-max-audio-len-sec", type=rate, default=math.inf, metavar="S")
    flag("--language", help="default: the manifest's, or en; auto leaves it to the server")
    flag("--audio-format", choices=("wav", "original"), default="wav", help="default: wav, as vLLM sends it")

    flag = parser.group("requests")
    flag(
        *("--output-len", "--hf-output-len", "--custom-output-len"),
        type=count,
        metavar="N",
        help="the most tokens (default: 256 for a manifest, else 1024)",
    )
    for name in SAMPLING_FLAGS:
        flag(f"--{name.replace('_', '-')}", type=int if name == "top_k" else float, metavar="X")
    flag("--ignore-eos", **on, help="for openai-chat")
    flag(
        "--extra-body", type=json_object, default={}, metavar="JSON", help="more fields; a null takes one out"
    )
    flag("--whole-replies", **on, help="do not ask for streams")
    flag("--request-id-prefix", metavar="TEXT")

    flag = parser.group("load")
    flag("--max-concurrency", type=count, metavar="N", help="the most requests at once (default: no limit)")
    flag("--request-rate", type=rate, default=math.inf, metavar="RPS", help="default: all at once")
    flag(
        "--burstiness",
        type=rate,
        default=1.0,
        metavar="X",
        help="1 is Poisson, less is burstier, inf is even",
    )
    flag("--ramp-up-strategy", choices=("linear", "exponential"))
    flag("--ramp-up-start-rps", type=rate, metavar="RPS")
    flag("--ramp-up-end-rps", type=rate, metavar="RPS")
    flag("--num-warmups", type=whole, default=0, metavar="N")

    flag = parser.group("results")
    flag(
        "--percentile-metrics",
        metavar="LIST",
        help="default: ttft,tpot,itl; when live, word_delay,final_delay",
    )
    flag("--metric-percentiles", type=numbers, default=(99,), metavar="LIST")
    flag("--goodput", type=_pair(":"), metavar="METRIC:MS", **pairs, help="limits on ttft, tpot and e2el")
    flag("--save-result", **on, help="write the figures to a JSON file")
    flag("--save-detailed", **on, help="with each request's times, text and error")
    flag("--append-result", **on)
    flag("--result-dir", type=Path, metavar="FOLDER")
    flag("--result-filename", metavar="NAME")
    flag("--metadata", type=_pair("="), metavar="K=V", **pairs, help="saved with the result")
    flag("--label", help="begins the file's name")
    flag("--plot-timeline", **on)
    flag("--timeline-itl-thresholds", type=numbers, default=(25, 50), metavar="MS,MS")
    flag("--plot-dataset-stats", **on)
    flag("--disable-tqdm", **on, help="show no progress")

    flag = parser.group("from vLLM", "accepted with a notice, as they are not needed")
    for name in ("--hf-name", "--tokenizer-mode"):
        flag(name, dest="unused_flags", action=_NoteUnused, default=[], metavar="X")
    for name in ("--trust-remote-code", "--skip-chat-template", "--enable-multimodal-chat"):
        flag(name, dest="unused_flags", action=_NoteUnused, nargs=0)


class _NoteUnused(argparse.Action):
    """Collects the names of the flags that get a notice."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        namespace.unused_flags = [*namespace.unused_flags, option_string]
