"""Loading faster-whisper as a deployment would."""

import sys
from typing import Any


def load_model(folder: str, threads: int, replicas: int = 1) -> Any:
    # CTranslate2 imports its converters' dependencies when it finds them, which costs time and memory.
    sys.modules.update(dict.fromkeys(("torch", "transformers")))
    from faster_whisper import WhisperModel

    return WhisperModel(folder, device="cpu", compute_type="int8", cpu_threads=threads, num_workers=replicas)
