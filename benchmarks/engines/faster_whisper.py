"""faster-whisper (CTranslate2) in int8, behind our HTTP wrapper."""

from benchmarks.engines.engine import Launch
from benchmarks.engines.environment import WRAPPER_PACKAGES, WRAPPER_VARIABLES, PeerEnvironment
from benchmarks.engines.replicas import divide_cores
from benchmarks.machine import Machine

PACKAGES = (
    "faster-whisper==1.2.1",
    "ctranslate2==4.9.4",
    "transformers==5.27.1",
    "websockets",
    *WRAPPER_PACKAGES,
)


class FasterWhisper:
    is_peer = True

    def __init__(self, model: str, machine: Machine, mode: str = "plain") -> None:
        self.name = "faster-whisper" if mode == "plain" else f"faster-whisper-{mode}"
        self._mode = mode
        self._model = model
        self._machine = machine
        self._environment = PeerEnvironment("faster-whisper")

    def prepare(self) -> None:
        self._environment.install(PACKAGES)
        self._environment.convert(self._model, self._convert_command)

    def launch(self, clients: int) -> Launch:
        replicas, threads = divide_cores(clients, self._machine)
        wrapper, mode = ("live", ()) if self._mode == "live" else ("serve", ("--mode", self._mode))
        command = [
            *(self._environment.program("python"), "-m", f"benchmarks.wrappers.{wrapper}_faster_whisper"),
            str(self._environment.converted_model(self._model)),
            *("--replicas", str(replicas), "--threads", str(threads), *mode),
        ]
        settings = f"int8, {self._mode}, workers {replicas}, threads each {threads}"
        return Launch(command, settings, WRAPPER_VARIABLES, replicas)

    def script(self, clip: str) -> list[str]:
        """A command that loads the model, prints one clip's text and ends."""
        return [
            *(self._environment.program("python"), "-m", "benchmarks.wrappers.one_shot_faster_whisper"),
            *(str(self._environment.converted_model(self._model)), str(len(self._machine.cores)), clip),
        ]

    def _convert_command(self, checkpoint: str, output: str) -> list[str]:
        return [
            self._environment.program("ct2-transformers-converter"),
            *("--model", checkpoint, "--output_dir", output, "--quantization", "int8"),
            *("--copy_files", "tokenizer.json", "preprocessor_config.json"),
        ]
