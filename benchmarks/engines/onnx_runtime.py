"""Parakeet's encoder alone in ONNX Runtime, on which onnx-asr and sherpa-onnx are built."""

from typing import Literal

from benchmarks.engines.engine import Launch
from benchmarks.engines.environment import REPOSITORY, WRAPPER_PACKAGES, WRAPPER_VARIABLES, PeerEnvironment
from benchmarks.engines.replicas import divide_cores
from benchmarks.machine import Machine

PACKAGES = ("onnxruntime==1.32.0", "onnx==1.24.0", "transformers==5.27.1", *WRAPPER_PACKAGES)
_SCHEMES = {"per-channel": "int8 products with a scale for each channel", "dynamic": "the usual dynamic int8"}


class OnnxRuntime:
    """It computes no features and decodes no text, which flatters it."""

    is_peer = True

    def __init__(self, model: str, machine: Machine, scheme: Literal["per-channel", "dynamic"]) -> None:
        self.name = f"onnx-{scheme}"
        self._model, self._machine, self._scheme = model, machine, scheme
        self._environment = PeerEnvironment("onnxruntime")

    def prepare(self) -> None:
        self._environment.install(PACKAGES)
        export = [self._environment.program("python"), str(REPOSITORY / "benchmarks/wrappers/export_onnx.py")]
        self._environment.convert(self._model, lambda checkpoint, output: [*export, checkpoint, output])

    def launch(self, clients: int) -> Launch:
        replicas, threads = divide_cores(clients, self._machine)
        command = [
            *(self._environment.program("python"), "-m", "benchmarks.wrappers.serve_onnx"),
            str(self._environment.converted_model(self._model) / f"{self._scheme}.onnx"),
            *("--replicas", str(replicas), "--threads", str(threads)),
        ]
        settings = (
            f"the encoder alone, {_SCHEMES[self._scheme]}, runs at once {replicas}, threads each {threads}"
        )
        return Launch(command, settings, WRAPPER_VARIABLES, replicas, gives_text=False)
