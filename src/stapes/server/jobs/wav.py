"""Decoded audio as a WAV file, which every browser plays."""

import struct

import numpy as np

from stapes.audio.recording import SAMPLE_RATE, Samples

SAMPLE_BYTES = 2
_MAX_DATA_BYTES = (1 << 32) - 38  # Past 37 hours, readers go by the file's own length.


def wav_header(num_samples: int) -> bytes:
    """For one channel of 16 bits. It comes first, so a stream can be sent, or a file go on growing."""
    size = min(num_samples * SAMPLE_BYTES, _MAX_DATA_BYTES)
    shape = struct.pack("<IHHIIHH", 16, 1, 1, SAMPLE_RATE, SAMPLE_RATE * SAMPLE_BYTES, SAMPLE_BYTES, 16)
    return b"RIFF" + struct.pack("<I", 36 + size) + b"WAVEfmt " + shape + b"data" + struct.pack("<I", size)


def wav_data(samples: Samples) -> bytes:
    return np.clip(np.round(samples * 32768), -32768, 32767).astype("<i2").tobytes()
