"""The flags of `stapes bench serve`, which are those of `vllm bench serve`."""

import argparse
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stapes.cli.args import port

SAMPLING = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
)


def _number(kind: Callable[[str], Any], *, zero: bool) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not ((value := kind(text)) > 0 or (zero and value == 0)):
            raise argparse.ArgumentTypeError(f"must be {'at least' if zero else 'above'} 0, not {text}")
        return value

    return number


def numbers(text: str) -> tuple[float, ...]:
    return tuple(map(float, text.split(",")))


def json_object(text: str) -> dict[str, Any]:
    if not isinstance(value := json.loads(text), dict):
        raise ValueError(text)
    return value


def _pair(separator: str) -> Callable[[str], tuple[str, str]]:
    def pair(text: str) -> tuple[str, str]:
        key, found, value = text.partition(separator)
        if not (found and key.strip()):
            raise argparse.ArgumentTypeError(f"must be like KEY{separator}VALUE")
        return key.strip(), value.strip()

    return pair


def add_bench_flags(parser: argparse.ArgumentParser) -> None:
    count, whole = _number(int, zero=False), _number(int, zero=True)
    rate, seconds = _number(float, zero=False), _number(float, zero=True)
    on: dict[str, Any] = {"action": "store_true"}
    pairs: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}

    flag = parser.add_argument_group("server").add_argument
    flag(
        "--backend",
        "--endpoint-type",
        choices=("openai-audio", "openai-chat", "openai-realtime"),
        help="default: by the endpoint",
    )
    flag("--host", default="127.0.0.1")
    flag("--port", type=port, default=8000)
    flag("--base-url", metavar="URL", help="in place of --host and --port")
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

    flag = parser.add_argument_group("data").add_argument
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

    flag = parser.add_argument_group("requests").add_argument
    flag(
        *("--output-len", "--hf-output-len", "--custom-output-len"),
        type=count,
        metavar="N",
        help="the most tokens (default: 256 for a manifest, else 1024)",
    )
    for name in SAMPLING:
        flag(f"--{name.replace('_', '-')}", type=int if name == "top_k" else float, metavar="X")
    flag("--ignore-eos", **on, help="for openai-chat")
    flag(
        "--extra-body", type=json_object, default={}, metavar="JSON", help="more fields; a null takes one out"
    )
    flag("--whole-replies", **on, help="do not ask for streams")
    flag("--request-id-prefix", metavar="TEXT")

    flag = parser.add_argument_group("load").add_argument
    flag("--max-concurrency", type=count, metavar="N")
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

    flag = parser.add_argument_group("results").add_argument
    flag(
        "--percentile-metrics",
        metavar="LIST",
        help="default: ttft,tpot,itl; when live, word_delay,final_delay",
    )
    flag("--metric-percentiles", type=numbers, default=(99,), metavar="LIST")
    flag("--goodput", type=_pair(":"), metavar="METRIC:MS", **pairs, help="limits on ttft, tpot and e2el")
    flag("--save-result", **on)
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

    flag = parser.add_argument_group(
        "from vLLM", "accepted with a notice, as they are not needed"
    ).add_argument
    for name in ("--hf-name", "--tokenizer-mode"):
        flag(name, dest="needless", action=_Needless, default=[], metavar="X")
    for name in ("--trust-remote-code", "--skip-chat-template", "--enable-multimodal-chat"):
        flag(name, dest="needless", action=_Needless, nargs=0)


class _Needless(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        namespace.needless = [*namespace.needless, option_string]
