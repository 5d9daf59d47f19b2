"""A prompt is a list of typed parts. Only `Tokens` and a filled `Choice` have token ids."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

# The samples at which each stretch of a clip without speech starts and stops. The last may pass the clip's
# end.
Pauses = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Tokens:
    ids: tuple[int, ...]


@dataclass(frozen=True)
class Choice:
    """One position that the model fills with the likeliest candidate. Whisper detects languages this way."""

    candidates: tuple[int, ...]
    # If given, the tokens that follow each candidate. Only the last part of a prompt may have them.
    endings: tuple[tuple[int, ...], ...] = ()


@dataclass(frozen=True)
class TokenProbe:
    """Asks how likely `token` is to come next, such as Whisper's no-speech token. It takes no position."""

    token: int


@dataclass(frozen=True)
class SpanProbe:
    """Asks, for each span of the clip, which candidate would follow `token` if only that span were heard.

    Whisper tells the language of each stretch of speech this way, from a single pass of its encoder. The
    answer does not depend on the rest of the prompt. It takes no position, and needs cross-attention.
    """

    token: int
    candidates: tuple[int, ...]
    spans: tuple[tuple[int, int], ...]  # in samples


@dataclass(frozen=True)
class Audio:
    pcm: bytes  # 16 kHz mono float32
    fold: bool = False  # whether the encoder may merge the rows of its padding, which saves work
    # Only for an engine with constant padding, which then merges the rows of these too, and keeps fewer of
    # the padding's.
    pauses: Pauses | None = None

    @property
    def samples(self) -> NDArray[np.float32]:
        return np.frombuffer(self.pcm, np.float32)


@dataclass(frozen=True)
class Embeddings:
    data: bytes  # float32 [positions, width]
    width: int

    @property
    def rows(self) -> NDArray[np.float32]:
        return np.frombuffer(self.data, np.float32).reshape(-1, self.width)


Part = Tokens | Choice | TokenProbe | SpanProbe | Audio | Embeddings


BEGINS_WITH_LETTER, ENDS_WITH_LETTER = 1, 2


@dataclass(frozen=True)
class Boosts:
    """Token sequences that decoding should favour. They are packed, as thousands go with every request."""

    tokens: bytes  # int32: all sequences, end to end
    lengths: bytes  # int32
    bonuses: bytes  # float32: what each adds to a text's log probability
    terms: bytes  # int32: which hotword each is a spelling of
    edges: bytes  # for each token of the vocabulary, the two flags above, which show where words end
