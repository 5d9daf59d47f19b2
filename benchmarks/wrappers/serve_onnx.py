"""Parakeet's encoder in ONNX Runtime over HTTP. It runs on noise of the clip's length, and gives no text."""

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from benchmarks.wrappers.front_end import create_parser, serve

HOP_SAMPLES, MAX_FRAMES = 160, 6000


def main() -> None:
    options = create_parser().parse_args()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = options.threads
    # A session takes several runs at once, and with one thread each runs on its caller's.
    session = onnxruntime.InferenceSession(options.model, settings, providers=["CPUExecutionProvider"])
    bins = session.get_inputs()[0].shape[2]
    features = np.random.default_rng(0).standard_normal((1, MAX_FRAMES, bins), np.float32)

    def encode(samples: NDArray[np.float32], language: str) -> str:
        session.run(None, {"features": features[:, : len(samples) // HOP_SAMPLES]})
        return ""

    serve([encode] * options.replicas, {"version": onnxruntime.__version__}, options.port)


if __name__ == "__main__":
    main()
