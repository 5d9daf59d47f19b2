"""The engines of a comparison, in their default order."""

from benchmarks.engines.engine import Engine
from benchmarks.engines.faster_whisper import FasterWhisper
from benchmarks.engines.openvino import OpenVino
from benchmarks.engines.stapes import Stapes
from benchmarks.engines.vllm import Vllm
from benchmarks.machine import Machine


def create_engines(model: str, machine: Machine) -> dict[str, Engine]:
    engines: list[Engine] = [
        Stapes("stapes", model, machine),
        Stapes("stapes-fold-off", model, machine, flags=("--fold", "off")),
        OpenVino(model, machine),
        Vllm(model, machine),
        FasterWhisper(model, machine),
    ]
    return {engine.name: engine for engine in engines}
