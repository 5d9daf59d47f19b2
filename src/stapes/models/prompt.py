"""A prompt is a list of typed parts. Only `Tokens` and a filled `Choice` have token ids."""

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray


class Tokens(Struct, frozen=True, tag=True):
    ids: tuple[int, ...]


class Choice(Struct, frozen=True, tag=True):
    """One position that the model fills with the likeliest candidate. Whisper detects language so."""

    candidates: tuple[int, ...]


class Audio(Struct, frozen=True, tag=True):
    pcm: bytes  # 16 kHz mono float32
    fold: bool = False

    @property
    def samples(self) -> NDArray[np.float32]:
        return np.frombuffer(self.pcm, np.float32)


class Embeddings(Struct, frozen=True, tag=True):
    data: bytes  # float32 [positions, width]
    width: int

    @property
    def rows(self) -> NDArray[np.float32]:
        return np.frombuffer(self.data, np.float32).reshape(-1, self.width)


Part = Tokens | Choice | Audio | Embeddings
