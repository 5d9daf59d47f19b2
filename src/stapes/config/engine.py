"""The engine's settings, as plain data. `engine_args` checks and describes what a user gives for them."""

import json
import os
import re
from dataclasses import asdict, dataclass, field
from typing import Any, Self

DEFAULT_MODEL = "openai/whisper-small"
DEFAULT_SPEAKER_MODEL = "iic/speech_campplus_sv_zh_en_16k-common_advanced"  # on ModelScope
DEFAULT_GPU_SHARE = 0.92  # of --gpu-memory-utilization
DEFAULT_CLIP_LIMIT = 999  # clips in one prompt; vLLM's default

_SIZE_SUFFIXES = {"": 1, "k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2, "g": 1000**3, "G": 1024**3}
_GPU_DEVICE_FILES = ("/dev/nvidiactl", "/dev/dxg")  # The second is under Windows.


@dataclass(frozen=True)
class CompilationSettings:
    inductor: dict[str, Any] | None = None  # Inductor's options, or None to compile nothing
    graphs: bool = True  # whether to use CUDA graphs


@dataclass(frozen=True)
class ProfilerSettings:
    torch_profiler_dir: str = ""
    torch_profiler_record_shapes: bool = False
    torch_profiler_with_flops: bool = False
    torch_profiler_with_memory: bool = False
    torch_profiler_with_stack: bool = True
    torch_profiler_use_gzip: bool = True
    delay_iterations: int = 0  # steps before recording begins
    max_iterations: int = 0  # 0 for no limit


@dataclass(frozen=True)
class EngineSettings:
    """Checked settings. They reach the engine's process as JSON."""

    model: str = DEFAULT_MODEL
    revision: str | None = None
    spk_model: str = DEFAULT_SPEAKER_MODEL
    dtype: str = "auto"
    quantization: str = "auto"
    fold: str = "auto"
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    kv_cache_memory_bytes: int | None = None
    threads: int | None = None
    load_format: str = "auto"
    seed: int | None = None
    limit_mm_per_prompt: int = DEFAULT_CLIP_LIMIT
    enable_prompt_embeds: bool = False
    enable_mm_embeds: bool = False
    allowed_media_domains: tuple[str, ...] = ()
    allowed_local_media_path: str | None = None  # with its links resolved
    max_num_batched_tokens: int | None = None
    enable_prefix_caching: bool = True
    scheduling_policy: str = "priority"
    generation_config: str = "auto"  # vllm leaves out the checkpoint's sampling defaults
    download_dir: str | None = None
    disable_log_stats: bool = False
    profiler_config: ProfilerSettings | None = None
    device: str = "auto"
    gpu_memory_utilization: float | None = None
    enforce_eager: bool = False
    compilation_config: CompilationSettings = field(default_factory=CompilationSettings)
    tensor_parallel_size: int = 1
    data_parallel_size: int = 1
    # What `revision` stood for when the model was first opened, so that every process reads the same files.
    commit: str | None = None
    snapshot: str | None = None  # that commit's folder in the hub's cache
    # The cores that each process's compute threads are bound to. None leaves the choice to Stapes.
    cores: tuple[tuple[int, ...], ...] | None = None
    # Which of the processes these settings are for.
    replica: int = 0
    rank: int = 0

    @property
    def processes(self) -> int:
        """How many engine processes these settings call for."""
        return self.tensor_parallel_size * self.data_parallel_size

    @property
    def may_use_gpu(self) -> bool:
        """Whether the engine might choose a GPU, as far as can be told without PyTorch."""
        if self.device != "auto":
            return self.device != "cpu"
        is_visible = os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")
        return self.quantization != "int8" and is_visible and any(map(os.path.exists, _GPU_DEVICE_FILES))

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        given = json.loads(text)
        profiler = given.pop("profiler_config")
        given["compilation_config"] = CompilationSettings(**given["compilation_config"])
        return cls(**given, profiler_config=profiler and ProfilerSettings(**profiler))


def parse_size(text: str) -> int:
    """Read a count as vLLM writes it: 1k is 1000 and 1K is 1024. Raises ValueError for other text."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([kKmMgG]?)", text)
    if match is None or ("." in text and not match[2]):
        raise ValueError(text)
    return round(float(match[1]) * _SIZE_SUFFIXES[match[2]])
