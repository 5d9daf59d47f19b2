"""OpenVINO GenAI with int8 weights, behind our HTTP wrapper."""

import json

from benchmarks.engines.engine import Launch
from benchmarks.engines.environment import WRAPPER_PACKAGES, WRAPPER_VARIABLES, PeerEnvironment
from benchmarks.engines.replicas import divide_cores
from benchmarks.machine import Machine

PACKAGES = (
    "openvino==2026.4.1",
    "openvino-genai==2026.4.1.0",
    "openvino-tokenizers==2026.4.1.0",
    "optimum-intel==2.2.0",
    "nncf==3.4.0",
    "transformers==5.5.4",
    *WRAPPER_PACKAGES,
)
# A little faster than the defaults with VNNI, and no different with AVX2 alone.
TUNED_PROPERTIES = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 128}


class OpenVino:
    name = "openvino"
    is_peer = True

    def __init__(self, model: str, machine: Machine) -> None:
        self._model = model
        self._machine = machine
        self._environment = PeerEnvironment(self.name)

    def prepare(self) -> None:
        self._environment.install(PACKAGES, finish=self._remove_torchvision)
        self._environment.convert(self._model, self._export_command)

    def launch(self, clients: int) -> Launch:
        replicas, threads = divide_cores(clients, self._machine)
        # AMX multiplies bf16, which is then OpenVINO's default; asking for f32 would leave it idle.
        properties = {} if self._machine.has_amx else TUNED_PROPERTIES
        command = [
            *(self._environment.program("python"), "-m", "benchmarks.wrappers.serve_openvino"),
            str(self._environment.converted_model(self._model)),
            *("--replicas", str(replicas), "--threads", str(threads), "--properties", json.dumps(properties)),
        ]
        tuning = ", ".join(f"{key}={value}" for key, value in properties.items()) or "default properties"
        settings = f"int8 weights, {tuning}, pipelines {replicas}, threads each {threads}"
        return Launch(command, settings, WRAPPER_VARIABLES, replicas)

    def _remove_torchvision(self) -> None:
        # Whisper's export does not use it, and its CUDA wheel cannot be imported beside a CPU PyTorch.
        self._environment.pip("uninstall", "--yes", "torchvision")

    def _export_command(self, checkpoint: str, output: str) -> list[str]:
        return [
            *(self._environment.program("optimum-cli"), "export", "openvino", "--model", checkpoint),
            *("--task", "automatic-speech-recognition-with-past", "--weight-format", "int8", output),
        ]
