"""faster-whisper over HTTP."""

from importlib.metadata import version

import numpy as np
from numpy.typing import NDArray

from benchmarks.wrappers.faster_whisper_model import load_model
from benchmarks.wrappers.front_end import create_parser, serve

MODES: dict[str, dict[str, object]] = {
    # A single temperature turns off the retries, which the other peers do not make either.
    "plain": {"temperature": 0, "without_timestamps": True},
    "sequential": {},
    "vad": {"vad_filter": True},
    "batched": {},
}


def main() -> None:
    parser = create_parser()
    parser.add_argument("--mode", choices=MODES, required=True)
    options = parser.parse_args()
    model = load_model(options.model, options.threads, options.replicas)
    from faster_whisper import BatchedInferencePipeline

    pipeline = BatchedInferencePipeline(model) if options.mode == "batched" else model

    def transcribe(samples: NDArray[np.float32], language: str) -> str:
        segments, _ = pipeline.transcribe(samples, language=language, beam_size=1, **MODES[options.mode])
        return "".join(segment.text for segment in segments)

    versions = {"version": version("faster-whisper"), "ctranslate2": version("ctranslate2")}
    serve([transcribe] * options.replicas, versions, options.port)


if __name__ == "__main__":
    main()
