"""How one request's tokens are drawn."""

from dataclasses import dataclass

from stapes.errors import InvalidRequestError
from stapes.utils.checks import is_number, shown

# name: (lowest, highest, whether the lowest itself is allowed)
_RANGES = {
    "temperature": (0, 2, True),
    "top_p": (0, 1, False),
    "min_p": (0, 1, True),
    "repetition_penalty": (0, 100, False),
    "frequency_penalty": (-2, 2, True),
    "presence_penalty": (-2, 2, True),
    "top_k": (-1, 2**31, True),
    "seed": (-(2**63), 2**63 - 1, True),
}


@dataclass
class Sampling:
    """Penalties apply to the tokens generated so far."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0  # 0 and -1 keep all
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    seed: int = 0

    def __post_init__(self) -> None:
        for name, (low, high, closed) in _RANGES.items():
            value = getattr(self, name)
            whole = name in ("top_k", "seed")
            if not (
                is_number(value, int if whole else float)
                and low <= value <= high
                and (closed or value != low)
            ):
                kind = "a whole number" if whole else "a number"
                span = f"from {low} to {high}" if closed else f"above {low} and at most {high}"
                raise InvalidRequestError(f"{name} must be {kind} {span}, not {shown(value)}", param=name)
            setattr(self, name, int(value) if whole else float(value))

    @property
    def penalises(self) -> bool:
        return self.repetition_penalty != 1 or self.frequency_penalty != 0 or self.presence_penalty != 0
