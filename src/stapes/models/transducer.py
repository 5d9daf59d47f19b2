"""What the engine needs of a model that gives tokens frame by frame. `model.py` is the same for decoders."""

from collections.abc import Generator, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from torch import Tensor

from stapes.models.prompt import Audio


class Encoded(NamedTuple):
    """The encoder's output for some clips, end to end."""

    rows: Tensor
    # For each row, how many rows later its sound lies. None if the model cannot tell.
    shifts: Tensor | None = None


class CtcModel(Protocol):
    """A model that scores every token, and the blank, at each row of its encoder."""

    blank: int

    def encode_in_layers(self, clips: Sequence[Audio]) -> Generator[None, None, Encoded]:
        """Pause after each layer. Each row of the result is the logits."""

    def encode(self, clips: Sequence[Audio]) -> Encoded:
        """The same without pauses."""


@runtime_checkable
class TdtModel(Protocol):
    """A token-and-duration transducer. It chooses a token or the blank, and how many rows to move on.

    A prediction network keeps a state for the tokens so far, which is a row of `state_size` values.
    """

    blank: int
    vocab_size: int
    durations: tuple[int, ...]
    max_symbols: int  # the most tokens on one row
    row_size: int
    state_size: int

    def encode_in_layers(self, clips: Sequence[Audio]) -> Generator[None, None, Encoded]:
        """Pause after each layer. Each row of the result has `row_size` values."""

    def encode(self, clips: Sequence[Audio]) -> Encoded:
        """The same without pauses."""

    def predict(self, tokens: Tensor, states: Tensor) -> Tensor:
        """The states after one more token each. A text begins with the blank, on a state of zeros."""

    def join(self, rows: Tensor, states: Tensor) -> Tensor:
        """For each pair, the logits of the vocabulary and then those of the `durations`."""
