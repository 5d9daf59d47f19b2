"""The engines that can be compared."""

from benchmarks.engines.engine import Engine
from benchmarks.engines.faster_whisper import FasterWhisper
from benchmarks.engines.onnx_runtime import OnnxRuntime
from benchmarks.engines.openvino import OpenVino
from benchmarks.engines.stapes import Stapes
from benchmarks.engines.vllm import Vllm
from benchmarks.machine import Machine

DEFAULT_ENGINES = ("stapes", "stapes-fold-off", "openvino", "vllm", "faster-whisper")
_WORD_TIMES = {"response_format": "verbose_json", "timestamp_granularities[]": "word"}


def create_engines(model: str, machine: Machine) -> dict[str, Engine]:
    engines: list[Engine] = [
        Stapes("stapes", model, machine),
        Stapes("stapes-fold-off", model, machine, flags=("--fold", "off")),
        Stapes("stapes-bfloat16", model, machine, flags=("--dtype", "bfloat16")),
        Stapes("stapes-exact", model, machine, flags=("--dtype", "float32", "--fold", "off")),
        Stapes("stapes-2-ranks", model, machine, flags=("--tensor-parallel-size", "2")),
        Stapes("stapes-2-replicas", model, machine, flags=("--data-parallel-size", "2")),
        Stapes("stapes-word-times", model, machine, fields=_WORD_TIMES),
        OpenVino(model, machine),
        Vllm(model, machine),
        OnnxRuntime(model, machine, "per-channel"),
        OnnxRuntime(model, machine, "dynamic"),
        *(FasterWhisper(model, machine, mode) for mode in ("plain", "sequential", "vad", "batched", "live")),
    ]
    return {engine.name: engine for engine in engines}
