"""How one request's tokens are drawn."""

from dataclasses import dataclass

Candidate = tuple[int, float]  # a token and its log probability


@dataclass(frozen=True)
class Sampling:
    """Checked values of `config.sampling.SamplingFields`, which has their bounds and meanings.

    Penalties apply to the tokens generated so far.
    """

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0  # 0 and -1 keep all
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    seed: int = 0

    @property
    def penalises(self) -> bool:
        return self.repetition_penalty != 1 or self.frequency_penalty != 0 or self.presence_penalty != 0
