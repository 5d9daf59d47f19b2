"""The engine's arguments, which are both flags and keywords of `LLM`. They yield an `EngineSettings`."""

import json
import logging
import os
import re
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator

from stapes.config import vllm_compat
from stapes.config.engine import DEFAULT_CLIP_LIMIT, CompilationSettings, EngineSettings, parse_size
from stapes.config.env import core_lists_from_env, engine_args_from_env, report_unused_variables
from stapes.config.profiler_args import ProfilerArgs
from stapes.config.validation import Range, Schema, is_integer, must_be
from stapes.errors import InvalidRequestError, StartupError, shown, suggestion

log = logging.getLogger(__name__)

_DTYPE_ALIASES = {
    "float": "float32",
    "fp32": "float32",
    "bf16": "bfloat16",
    "half": "float16",
    "fp16": "float16",
}
_HOST = r"[\w.-]+|\[?[\da-fA-F]*(:[\da-fA-F.]*){2,}]?"  # a name, or an IPv4 or IPv6 address
_MODES_THAT_ARE_OFF = ("0", "NONE")


def _name_or_path(value: object) -> str:
    name = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not (isinstance(name, str) and name):
        raise must_be("a name", value)
    return name


def _as_spelled(value: object) -> str:
    """A choice may be any object that prints as one, such as `torch.float16`."""
    return str(value).removeprefix("torch.")


def _expand_size(value: object) -> object:
    if isinstance(value, str):
        with suppress(ValueError):  # `Range` then refuses the text.
            return parse_size(value)
    return value


def _none_if_auto(value: object) -> object:
    return None if str(value) in ("-1", "auto") else value


def _clip_limit(value: Any) -> int:
    """Read vLLM's spellings: {"audio": 1}, {"audio": {"count": 1}} or audio=1."""
    limits = value
    with suppress(ValueError, KeyError, AttributeError):
        if isinstance(value, str) and "{" in value:
            limits = json.loads(value)
        elif isinstance(value, str):
            limits = {kind: int(count) for kind, count in (pair.split("=") for pair in value.split(","))}
        limit = limits.get("audio", DEFAULT_CLIP_LIMIT)
        if isinstance(limit, dict):
            limit = limit["count"]
        if is_integer(limit) and limit >= 0:
            return int(limit)
    raise must_be('like {"audio": 1}', value)


def _host_names(value: object) -> tuple[str, ...]:
    hosts = [value] if isinstance(value, str) else value
    if not (
        isinstance(hosts, list | tuple)
        and all(isinstance(host, str) and re.fullmatch(_HOST, host) for host in hosts)
    ):
        raise must_be("host names, without scheme, port or wildcard", value)
    return tuple(host.lower().strip("[]") for host in hosts)


def _resolved_folder(value: object) -> str | None:
    if not value:
        return None
    if not (isinstance(value, str | os.PathLike) and os.path.isdir(value)):
        raise must_be("a folder", value)
    return os.path.realpath(value)


def _device(value: object) -> str:
    name = str(value).lower()
    if not re.fullmatch(r"auto|cpu|(cuda|xpu)(:[0-9]{1,3})?", name):
        raise must_be("auto, cpu, cuda, xpu, or the first to use as in cuda:1", value)
    return name


def _json_object(value: Any) -> dict[str, Any]:
    """A flag gives the object as text, and Python as a mapping."""
    try:
        return dict(json.loads(value) if isinstance(value, str) else value)
    except (ValueError, TypeError):
        raise must_be("a JSON object", value) from None


def _compilation_object(value: Any) -> Any:
    """As in vLLM, a bare number is the mode. The object must suit JSON, in which the engine gets it."""
    try:
        given = json.loads(value) if isinstance(value, str) else value
        return {"mode": given} if is_integer(given) else json.loads(json.dumps(dict(given)))
    except (ValueError, TypeError):
        raise must_be("a JSON object", value) from None


def _not_a_switch(value: object) -> object:
    if isinstance(value, bool):  # False would be read as a mode that is on.
        raise must_be("a number or a name", value)
    return value


_Name = Annotated[str, PlainValidator(_name_or_path)]
_Count = Annotated[int, Range(1, 2**31), BeforeValidator(_expand_size)]
_Bytes = Annotated[int, Range(1, 2**62), BeforeValidator(_expand_size)]
_Parallelism = Annotated[int, Range(1, 1024), BeforeValidator(_expand_size)]
_Mode = Annotated[Any, AfterValidator(_not_a_switch)]
_Spelled = BeforeValidator(_as_spelled)


class CompilationArgs(Schema):
    """The keys of vLLM's `--compilation-config` that have a meaning here."""

    none_is_default: ClassVar[bool] = False

    mode: _Mode = Field(None, description="0 or NONE compiles nothing; any other mode compiles")
    level: _Mode = Field(None, description="vLLM's older name for mode")
    cudagraph_mode: _Mode = Field("FULL", description="0 or NONE turns CUDA graphs off")
    inductor_compile_config: Annotated[dict[str, Any] | None, Field(description="Inductor's options")] = None

    @classmethod
    def handle_unknown(cls, name: str, value: object) -> None:
        log.info("compilation_config's %s has no effect%s", name, suggestion(name, cls.model_fields))

    def to_settings(self) -> CompilationSettings:
        """Without a mode, giving Inductor's options is what turns compilation on."""
        options, mode = self.inductor_compile_config, self.given().get("mode", self.level)
        compiles = options is not None if mode is None else str(mode).upper() not in _MODES_THAT_ARE_OFF
        return CompilationSettings(
            inductor=(options or {}) if compiles else None,
            graphs=str(self.cudagraph_mode).upper() not in _MODES_THAT_ARE_OFF,
        )


class ModelArgs(Schema):
    """Which model runs, in what precision, and how much it takes on at once."""

    model: _Name = Field(
        EngineSettings.model, description="a folder, a Hugging Face name, or a short one such as turbo"
    )
    revision: _Name | None = Field(None, description="the branch, tag or commit on the hub")
    spk_model: _Name = Field(
        EngineSettings.spk_model, description="the voice model: CAM++ in a folder or on a hub, or resemblyzer"
    )
    dtype: Annotated[
        Literal["auto", "float32", "float", "fp32", "bfloat16", "bf16", "float16", "half", "fp16"],
        _Spelled,
        AfterValidator(lambda name: _DTYPE_ALIASES.get(name, name)),
    ] = Field("auto", description="auto (int8; 16 bits on a GPU), float32, bfloat16 or float16")
    quantization: Annotated[Literal["auto", "int8", "none"], _Spelled] = Field(
        "auto", description="auto means int8 unless --dtype is given"
    )
    fold: Annotated[Literal["auto", "on", "off"], _Spelled] = Field(
        "auto", description="fold the padding after short clips"
    )
    max_model_len: Annotated[_Count | None, BeforeValidator(_none_if_auto)] = Field(
        None, description="prompt and output tokens per window (default: the model's)"
    )
    max_num_seqs: _Count | None = Field(
        None, description="windows decoded together (default: 64, or 256 on a GPU)"
    )
    kv_cache_memory_bytes: _Bytes | None = Field(None, description="the size of the cache, such as 2G")
    # As in vLLM, hf is the same as auto.
    load_format: Annotated[Literal["auto", "dummy", "safetensors", "pt", "hf"], _Spelled] = Field(
        "auto",
        description="safetensors reads no pickle, and pt only pickles; dummy has random weights, for timing",
    )
    limit_mm_per_prompt: Annotated[int, PlainValidator(_clip_limit)] = Field(
        DEFAULT_CLIP_LIMIT, description='the most clips in a prompt, as {"audio": 1}'
    )
    enable_prompt_embeds: bool = Field(False, description="accept embeddings in place of a prompt")
    enable_mm_embeds: bool = Field(False, description="accept embeddings in place of a clip")
    max_num_batched_tokens: _Count | None = Field(
        None, description="positions in one step (default: 512, or 8192 on a GPU)"
    )
    enable_prefix_caching: bool = Field(True, description="share the pages of prompts that begin alike")
    generation_config: Annotated[Literal["auto", "vllm"], _Spelled] = Field(
        "auto", description="vllm leaves out the checkpoint's sampling defaults"
    )
    download_dir: _Name | None = Field(None, description="in place of the hub's usual cache")


class HardwareArgs(Schema):
    """Where the model runs."""

    device: Annotated[str, PlainValidator(_device)] = Field(
        "auto", description="auto (a GPU if there is one), cpu, cuda or xpu"
    )
    threads: _Parallelism | None = Field(
        None, description="compute threads of each rank (default: its share of the usable cores)"
    )
    tensor_parallel_size: _Parallelism = Field(1, description="ranks that share the model's layers")
    data_parallel_size: _Parallelism = Field(1, description="whole copies of the model")
    gpu_memory_utilization: Annotated[float, Range(0, 1, exclusive=True)] | None = Field(
        None, description="the share of a GPU to fill (default: 0.92)"
    )
    enforce_eager: bool = Field(False, description="no CUDA graphs and no compilation")
    compilation_config: Annotated[CompilationArgs, BeforeValidator(_compilation_object)] | None = Field(
        None,
        description='compile unquantised layers, as with {"inductor_compile_config": {"max_autotune": true}}',
    )


class ServingArgs(Schema):
    """Arguments for which only `stapes serve` has flags."""

    seed: Annotated[int, Range()] | None = Field(
        None, description="seeds the chat and completion requests that bring no seed"
    )
    allowed_media_domains: Annotated[tuple[str, ...], PlainValidator(_host_names)] = Field(
        (), description="where audio_url may be fetched from"
    )
    allowed_local_media_path: Annotated[str | None, PlainValidator(_resolved_folder)] = Field(
        None, description="where file addresses may lead"
    )
    profiler_config: Annotated[ProfilerArgs, BeforeValidator(_json_object)] | None = Field(
        None, description='such as {"profiler": "torch", "torch_profiler_dir": "traces"}'
    )
    scheduling_policy: Literal["priority", "fcfs"] = Field(
        "priority",
        description="priority serves live audio first and long recordings last; fcfs treats all alike",
    )
    disable_log_stats: bool = Field(False, description="do not log the throughput every ten seconds")


class EngineArgs(ServingArgs, HardwareArgs, ModelArgs):
    """All of the engine's arguments. Each has a field of the same name in `EngineSettings`."""

    def to_settings(self) -> EngineSettings:
        values = dict(self)
        values["profiler_config"] = self.profiler_config.to_settings() if self.profiler_config else None
        values["compilation_config"] = (
            self.compilation_config.to_settings() if self.compilation_config else CompilationSettings()
        )
        cores = core_lists_from_env(self.tensor_parallel_size * self.data_parallel_size)
        return EngineSettings(**values, cores=cores)


SETTING_NAMES = (*EngineArgs.model_fields, *vllm_compat.NAMES)


def make_settings(**args: Any) -> EngineSettings:
    """Check the engine's arguments, which win over vLLM's variables. None stands for the default."""
    for name in args:
        if name not in SETTING_NAMES:
            raise StartupError(f"unknown setting {shown(name)}{suggestion(name, SETTING_NAMES)}")
    report_unused_variables()
    given = engine_args_from_env() | {name: value for name, value in args.items() if value is not None}
    try:
        return EngineArgs.parse(vllm_compat.drop_unused(given)).to_settings()
    except InvalidRequestError as error:
        raise StartupError(str(error)) from None
