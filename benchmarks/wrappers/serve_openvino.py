"""OpenVINO GenAI's Whisper pipeline over HTTP."""

import json
from importlib.metadata import version

import numpy as np
import openvino_genai
from numpy.typing import NDArray

from benchmarks.wrappers.front_end import Transcriber, create_parser, serve


def load_transcriber(model: str, properties: dict[str, object]) -> Transcriber:
    pipeline = openvino_genai.WhisperPipeline(model, "CPU", **properties)
    multilingual = pipeline.get_generation_config().is_multilingual

    def transcribe(samples: NDArray[np.float32], language: str) -> str:
        # English-only checkpoints refuse a language or a task.
        prompt = {"language": f"<|{language}|>", "task": "transcribe"} if multilingual else {}
        # The binding converts element by element, which is quicker from a list than from an array.
        return pipeline.generate(samples.tolist(), num_beams=1, return_timestamps=False, **prompt).texts[0]

    return transcribe


def main() -> None:
    parser = create_parser()
    parser.add_argument("--properties", type=json.loads, default={}, help="CPU plug-in properties as JSON")
    options = parser.parse_args()
    properties = options.properties | {"INFERENCE_NUM_THREADS": options.threads}
    if options.replicas > 1:
        properties["ENABLE_CPU_PINNING"] = False  # or every pipeline may pin itself to the same core
    transcribers = [load_transcriber(options.model, properties) for _ in range(options.replicas)]
    serve(transcribers, {"version": version("openvino-genai")}, options.port)


if __name__ == "__main__":
    main()
