"""From hotwords to the token sequences that the engine boosts, and the bonus of each."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from stapes.errors import shown
from stapes.models.prompt import BEGINS_WITH_LETTER, ENDS_WITH_LETTER, Boosts
from stapes.speech.terms.lists import MAX_TERMS, Hotword
from stapes.speech.words import is_spaced_letter


@dataclass(frozen=True, kw_only=True)
class BonusPolicy:
    """What a whole hotword adds to a text's log probability. A rarer word has more tokens, and needs more."""

    base: float
    per_token: float
    max_tokens: int = 5  # A longer phrase is no less likely to be heard by mistake than its rarest word.
    # Each term of a longer list is less likely to be spoken. So it loses this, times the log of the ratio.
    usual_terms: int = 40
    per_log_terms: float = 2.0
    # A weight adds this, times its logarithm. A multiple of the bonus would put the word where none was said.
    per_log_weight: float = 4.0
    minimum: float = 0.1

    def bonus(self, num_tokens: int, weight: float, num_terms: int) -> float:
        dilution = self.per_log_terms * math.log(max(num_terms / self.usual_terms, 1))
        usual = max(self.base + self.per_token * min(num_tokens, self.max_tokens) - dilution, 1)
        return max(usual + self.per_log_weight * math.log(weight), self.minimum)


DECODER_BONUS = BonusPolicy(base=6, per_token=2)
TRANSDUCER_BONUS = BonusPolicy(base=8, per_token=2)
_CACHED_LISTS = 8
_CACHED_CHARS = 24  # of a term whose tokens are kept


class Booster:
    """Makes `Boosts` for one model. `encode` must take text as it is, with or without a space before it."""

    def __init__(
        self,
        encode: Callable[[str], Sequence[int]],
        token_bytes: Callable[[int], bytes],
        vocab_size: int,
        policy: BonusPolicy,
    ) -> None:
        self._encode, self._token_bytes = encode, token_bytes
        self._vocab_size, self._policy = vocab_size, policy
        # Clients send much the same list with every request, and tokenising it takes longer than a clip does.
        self.boosts = lru_cache(_CACHED_LISTS)(self._boosts)
        self._spellings_of = lru_cache(2 * MAX_TERMS)(self._all_spellings)

    @cached_property
    def _edges(self) -> bytes:
        # Part of a character is no letter. In the scripts with spaces, that is rare.
        texts = (
            self._token_bytes(token).decode(errors="replace") or " " for token in range(self._vocab_size)
        )
        return bytes(
            BEGINS_WITH_LETTER * is_spaced_letter(text[0]) + ENDS_WITH_LETTER * is_spaced_letter(text[-1])
            for text in texts
        )

    def _boosts(self, hotwords: tuple[Hotword, ...]) -> tuple[Boosts | None, tuple[str, ...]]:
        """Return the boosts, and a warning if there are terms that the model cannot write."""
        bonuses: dict[tuple[int, ...], tuple[float, int]] = {}  # each with the index of its term
        unwritable = []
        for index, (text, weight) in enumerate(hotwords):
            spellings = (self._spellings_of if len(text) <= _CACHED_CHARS else self._all_spellings)(text)
            if not spellings:
                unwritable.append(text)
                continue
            bonus = self._policy.bonus(min(map(len, spellings)), weight, len(hotwords))
            bonuses |= {tokens: max((bonus, index), bonuses.get(tokens, (0, 0))) for tokens in spellings}
        warnings: tuple[str, ...] = ()
        if unwritable:
            others = f" and {len(unwritable) - 1} more" if unwritable[1:] else ""
            warnings = (f"this model has no tokens for the hotword {shown(unwritable[0])}{others}",)
        if not bonuses:
            return None, warnings
        tokens = np.array([token for spelling in bonuses for token in spelling], np.int32)
        lengths = np.array([*map(len, bonuses)], np.int32)
        values = np.array([bonus for bonus, _ in bonuses.values()], np.float32)
        terms = np.array([index for _, index in bonuses.values()], np.int32)
        return Boosts(
            tokens.tobytes(), lengths.tobytes(), values.tobytes(), terms.tobytes(), self._edges
        ), warnings

    def _all_spellings(self, text: str) -> list[tuple[int, ...]]:
        # Some models have only one case.
        return self._spellings(_cases(text)) or self._spellings([text.lower(), text.upper()])

    def _spellings(self, texts: Iterable[str]) -> list[tuple[int, ...]]:
        """Encode each text after a space, and as it follows a bracket or a script without spaces."""
        encoded = ((text, tuple(self._encode(space + text))) for text in texts for space in (" ", ""))
        return [
            tokens
            for text, tokens in encoded
            if all(0 <= token < self._vocab_size for token in tokens)
            and b"".join(map(self._token_bytes, tokens)).strip() == text.encode()
        ]


def _cases(text: str) -> Iterable[str]:
    """Capitals are the caller's spelling. A term without any may be a name, or may begin a sentence."""
    if text != text.lower():
        return [text]
    return dict.fromkeys([text, text.capitalize(), " ".join(word.capitalize() for word in text.split())])
