"""faster-whisper over HTTP."""

import sys
from importlib.metadata import version

import numpy as np
from numpy.typing import NDArray

from benchmarks.wrappers.front_end import create_parser, serve


def main() -> None:
    options = create_parser().parse_args()
    # CTranslate2 imports its converter's dependencies when it finds them. A deployment would not
    # have them, so they are hidden to keep their cost out of start-up time and memory.
    sys.modules.update(dict.fromkeys(("torch", "transformers")))
    from faster_whisper import WhisperModel

    model = WhisperModel(
        options.model,
        device="cpu",
        compute_type="int8",
        cpu_threads=options.threads,
        num_workers=options.replicas,
    )

    def transcribe(samples: NDArray[np.float32], language: str) -> str:
        # A single temperature turns off the retries, which the other peers do not make either.
        segments, _ = model.transcribe(
            samples, language=language, beam_size=1, temperature=0, without_timestamps=True
        )
        return "".join(segment.text for segment in segments)

    versions = {"version": version("faster-whisper"), "ctranslate2": version("ctranslate2")}
    serve([transcribe] * options.replicas, versions, options.port)


if __name__ == "__main__":
    main()
