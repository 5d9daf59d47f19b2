"""The flags that several commands share."""

import argparse
import json
import os
import re
from contextlib import suppress
from typing import Any

from stapes.config import vllm_compat
from stapes.config.engine import CHOICES, DEFAULT_MODEL, SETTING_NAMES, size
from stapes.config.limits import LIMITS, flag_of, make_limits
from stapes.config.server import Cors, ServerOptions
from stapes.errors import StartupError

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
    for name in vllm_compat.NAMES:
        kind: dict[str, Any] = {"type": int} if name.endswith("parallel_size") else {}
        if name in vllm_compat.SWITCHES or name == "enable_lora":
            kind = switch
        elif name in _JSON:
            kind = {"type": json.loads, "metavar": "JSON"}
        parser.add_argument(*filter(None, [_SHORT.get(name), flag_of(name)]), **kind, help=argparse.SUPPRESS)


def engine_choices(arguments: argparse.Namespace) -> dict[str, Any]:
    given = {name: getattr(arguments, name, None) for name in SETTING_NAMES}
    return {name: value for name, value in given.items() if value is not None}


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


_TLS = ("ssl_certfile", "ssl_keyfile", "ssl_ca_certs", "ssl_cert_reqs", "ssl_ciphers")
_KEY_VARIABLES = ("STAPES_API_KEY", "VLLM_API_KEY")  # The first that is set counts.
_HOST = r"([a-z0-9_.*-]+|\[[0-9a-f:.]+])(:[0-9]+)?"


def port(text: str) -> int:
    if not 0 <= int(text) <= 65535:
        raise ValueError(text)
    return int(text)


def amount(text: str) -> float:
    return size(text) if text[-1:] in "kKmMgG" else float(text)


def names(text: str) -> list[str]:
    """A JSON list, as vLLM takes it, or names with commas between."""
    listed = json.loads(text) if text.lstrip().startswith("[") else text.split(",")
    if not all(isinstance(name, str) for name in listed):
        raise ValueError(text)
    return [name.strip() for name in listed if name.strip()]


def add_server_flags(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument
    flag("--host", default="127.0.0.1", help="default: 127.0.0.1; 0.0.0.0 opens it to the network")
    flag("--port", type=port, default=8000, help="default: 8000; 0 picks a free one")
    flag("--served-model-name", nargs="+", metavar="NAME", help="what requests call the model")
    flag("--language", help="of requests that name none, such as de or German (default: detect it)")
    flag("--root-path", default="", metavar="PATH", help="the prefix that a proxy takes off")

    flag = parser.add_argument_group("monitoring").add_argument
    switch = argparse.BooleanOptionalAction
    flag(
        "--profiler-config",
        metavar="JSON",
        help='such as {"profiler": "torch", "torch_profiler_dir": "traces"}',
    )
    flag("--enable-log-requests", action=switch, default=False, help="log each request's id, status and time")
    flag("--disable-log-stats", action=switch, help="do not log the throughput every ten seconds")

    flag = parser.add_argument_group("access").add_argument
    flag("--api-key", nargs="+", action="extend", metavar="KEY", help="or STAPES_API_KEY, or VLLM_API_KEY")
    flag("--allowed-media-domains", nargs="+", metavar="HOST", help="where audio_url may be fetched from")
    flag("--allowed-local-media-path", metavar="FOLDER", help="where file addresses may lead")
    flag(
        "--allowed-hosts",
        type=names,
        nargs="+",
        action="extend",
        metavar="NAME",
        help="the names under which a proxy offers the server",
    )
    flag(
        "--allowed-origins",
        type=names,
        default=[],
        metavar="LIST",
        help="the web pages that may use the server, such as http://localhost:3000; default: only its own",
    )
    for part in ("methods", "headers"):
        flag(f"--allowed-{part}", type=names, default=["*"], metavar="LIST", help="for CORS; default: all")
    flag("--allow-credentials", action=switch, default=False, help="for CORS")
    flag("--ssl-certfile", metavar="FILE", help="serve HTTPS with this certificate")
    flag("--ssl-keyfile", metavar="FILE", help="its key, unless it holds that too")
    flag("--ssl-ca-certs", metavar="FILE", help="who may sign clients' certificates")
    flag(
        "--ssl-cert-reqs", type=int, choices=(0, 1, 2), help="clients' certificates: none, optional, required"
    )
    flag("--ssl-ciphers", metavar="LIST")

    flag = parser.add_argument_group("limits", "numbers may end in K, M or G, or be inf").add_argument
    for name, limit in LIMITS.items():
        flag(
            flag_of(name),
            type=amount,
            metavar="N",
            help=f"{limit.metadata['meaning']} (default: {limit.default})",
        )


def server_options(arguments: argparse.Namespace) -> ServerOptions:
    tls = {name: value for name in _TLS if (value := getattr(arguments, name)) is not None}
    for name, value in tls.items():
        if value == "":  # Most likely an unset variable in a script, which must not turn off TLS.
            raise StartupError(f"{flag_of(name)} cannot be empty")
    if any(tls.values()) and "ssl_certfile" not in tls:
        raise StartupError(f"{flag_of(next(iter(tls)))} needs --ssl-certfile")
    cors = Cors(
        origins=[_origin(text) for text in arguments.allowed_origins],
        methods=arguments.allowed_methods,
        headers=arguments.allowed_headers,
        credentials=arguments.allow_credentials,
    )
    return ServerOptions(
        host=arguments.host,
        port=arguments.port,
        names=tuple(arguments.served_model_name or ()),
        language=arguments.language or None,
        root_path=arguments.root_path.rstrip("/"),
        keys=_keys(arguments.api_key),
        cors=cors if cors.origins else None,
        allowed_hosts=tuple(_host(text) for listed in arguments.allowed_hosts or () for text in listed),
        tls=tls,
        logs_requests=arguments.enable_log_requests,
        log_interval=_log_interval(),
        limits=make_limits(**{name: getattr(arguments, name) for name in LIMITS}),
    )


def _keys(flags: list[str] | None) -> tuple[str, ...]:
    source, given = "--api-key", flags or []
    if not flags and (variable := next((name for name in _KEY_VARIABLES if name in os.environ), None)):
        source, given = variable, [os.environ[variable]]
    keys = tuple(key.strip() for key in given)
    # Most likely an unset variable in a script, which must not leave the server open.
    if not all(keys):
        raise StartupError(f"{source} cannot be empty; give it a key, or remove it to serve without one")
    return keys


def _origin(text: str) -> str:
    """As a browser writes it, or it would never match."""
    origin = re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", re.sub(r"(?<!/)/$", "", text.lower()))
    if origin not in ("*", "null") and not re.fullmatch(r"[a-z][a-z0-9+.-]*://[^/*@?#\s]*", origin):
        raise StartupError(
            f"--allowed-origins takes a scheme and a host, as in https://app.example.com:8443, not {text!r}"
        )
    return origin


def _host(text: str) -> str:
    if not re.fullmatch(_HOST, text.lower()):
        raise StartupError(f"--allowed-hosts takes names like speech.example.com, not {text!r}")
    return text.lower()


def _log_interval() -> float:
    text = os.environ.get("VLLM_LOG_STATS_INTERVAL") or str(ServerOptions.log_interval)
    with suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise StartupError(f"VLLM_LOG_STATS_INTERVAL must be a number of seconds above 0, not {text!r}")


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def add_ray_flags(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("Ray")
    flag = group.add_argument
    flag("--ray-address", metavar="ADDRESS", help="or RAY_ADDRESS; default: start Ray on this machine")
    flag("--cpus-per-worker", type=count, metavar="N", help="default: a node's, up to 16")
    flag("--max-workers", type=count, metavar="N", help="default: as many as the cluster has room for")
    return group
