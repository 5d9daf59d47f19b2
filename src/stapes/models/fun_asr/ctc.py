"""Token times for Fun-ASR-Nano, by forced alignment of the text with the checkpoint's CTC head."""

import base64
import codecs
from collections.abc import Callable
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from tokenizers.pre_tokenizers import ByteLevel
from torch import Tensor

from stapes.errors import StartupError
from stapes.models.fun_asr.config import FRAMES_PER_ROW, HOP_SAMPLES
from stapes.models.layers import LayerReader
from stapes.models.tokenizer import BYTE_OF

_ROW_SAMPLES = FRAMES_PER_ROW * HOP_SAMPLES


class CtcVocabulary:
    """A tiktoken file: each line is a token in base64 and its rank, which is also its class."""

    def __init__(self, path: Path) -> None:
        try:
            lines = [line.split() for line in path.read_text(encoding="ascii").splitlines() if line]
            self.ranks = {base64.b64decode(token): int(rank) for token, rank in lines}
        except (OSError, ValueError) as error:
            raise StartupError(f"{path} cannot be read: {error}") from None
        self._splitter = ByteLevel(add_prefix_space=False)

    def pieces(self, text: str) -> list[bytes]:
        """Split text into the head's tokens by byte-pair encoding, as tiktoken would."""
        found = []
        for word, _ in self._splitter.pre_tokenize_str(text):
            parts = [bytes([BYTE_OF[character]]) for character in word]
            while merges := [
                (self.ranks[a + b], i) for i, (a, b) in enumerate(pairwise(parts)) if a + b in self.ranks
            ]:
                _, at = min(merges)
                parts[at : at + 2] = [parts[at] + parts[at + 1]]
            found += parts
        return found


class CtcTokenizers(NamedTuple):
    """What the aligner needs to get from the decoder's tokens to the CTC head's."""

    vocabulary: CtcVocabulary  # the head's
    token_bytes: Callable[[int], bytes]  # the text of one of the decoder's tokens


class CtcAligner:
    """Finds token times with the CTC head.

    The decoder and the head have different vocabularies, so their tokens are matched by byte offset.
    """

    def __init__(self, read: LayerReader, classes: int, tokenizers: CtcTokenizers) -> None:
        self._weights = read.embedding("ctc_lo", classes)
        self._bias = read.on_device(read.get("ctc_lo.bias", classes))
        self._blank = classes - 1
        self._vocabulary, self._token_bytes = tokenizers

    def align(self, hidden: Tensor, samples: int, tokens: list[int]) -> list[int]:
        """The sample at which each token begins, then where the last ends.

        The list is empty if the clip is too short for the text.
        """
        decoder = codecs.getincrementaldecoder("utf-8")("ignore")
        texts = [decoder.decode(self._token_bytes(token)) for token in tokens]
        pieces = self._vocabulary.pieces("".join(texts))
        labels = [self._vocabulary.ranks[piece] for piece in pieces]
        # Every path takes one class from each row, so the rows need no softmax, and only the text's own
        # classes need scores.
        classes = torch.tensor([self._blank, *labels]).to(hidden.device)
        spans = force_align((hidden @ self._weights(classes).T + self._bias[classes]).cpu().numpy(), labels)
        if not spans:
            return []
        rows = [*(first for first, _ in spans), spans[-1][1]]
        offsets = list(accumulate((len(text.encode()) for text in texts), initial=0))
        piece_indices = np.searchsorted(list(accumulate(map(len, pieces))), offsets, "right")
        return [min(rows[index] * _ROW_SAMPLES, samples) for index in piece_indices]


def force_align(scores: NDArray[np.float32], labels: list[int]) -> list[tuple[int, int]]:
    """Find each label's (start, stop) rows on the best CTC path, by the Viterbi algorithm.

    The columns of `scores` are the blank, then each label. The result is empty if no path fits the rows.
    """
    # Even states are blanks, which may be skipped between two labels that differ.
    columns = np.zeros(2 * len(labels) + 1, np.int64)
    columns[1::2] = np.arange(1, len(labels) + 1)
    skips = np.full(len(columns), -np.inf)
    skips[3::2] = [0 if a != b else -np.inf for a, b in pairwise(labels)]
    totals = np.full(len(columns), -np.inf)
    totals[0], steps = 0, []
    for row in scores[:, columns]:
        before = np.concatenate([[-np.inf] * 2, totals])
        options = np.stack([totals, before[1:-1], before[:-2] + skips])
        steps.append(options.argmax(0))
        totals = options.max(0) + row
    if not labels or totals[-2:].max() == -np.inf:
        return []
    state = len(columns) - 2 + int(totals[-2:].argmax())
    path = []
    for step in reversed(steps):
        path.append(state)
        state -= int(step[state])
    odd = np.arange(1, len(columns), 2)
    starts, stops = (np.searchsorted(path[::-1], states).tolist() for states in (odd, odd + 1))
    return list(zip(starts, stops, strict=True))
