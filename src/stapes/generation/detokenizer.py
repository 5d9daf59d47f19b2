"""Tokens into text that is final, up to any stop text."""

from collections.abc import Sequence
from functools import lru_cache

from stapes.generation.params import SamplingParams
from stapes.models.text_tokenizer import TextTokenizer

# Tokens can straddle characters, but not for this long.
_MOST_HELD_TOKENS = 64


@lru_cache(maxsize=16)
def _openings(stops: tuple[str, ...]) -> frozenset[str]:
    return frozenset(stop[:length] for stop in stops for length in range(1, len(stop)))


class Detokenizer:
    def __init__(self, tokenizer: TextTokenizer, params: SamplingParams, before: Sequence[int] = ()) -> None:
        """The text goes on from the tokens `before`, so a space at its beginning is kept."""
        self._tokenizer = tokenizer
        self._params = params
        self._stops = tuple(params.stop or ())
        self._openings = _openings(self._stops)
        # A token's text can depend on the one before it, so those last read are decoded along with it.
        self._read = list(before)
        self._unread: list[int] = []
        self._held = ""  # what may be the beginning of a stop text
        self.stopped_at: str | None = None

    def add(self, token: int, *, may_stop: bool) -> str:
        self._unread.append(token)
        fresh = self._fresh()
        if fresh.endswith("\ufffd") and len(self._unread) <= _MOST_HELD_TOKENS:
            return ""
        self._read, self._unread = self._unread if fresh else self._read, []
        text, searched = self._held + fresh, len(self._held)
        found = [
            (at, stop)
            for stop in self._stops
            if (at := text.find(stop, max(searched - len(stop) + 1, 0))) >= 0
        ]
        if found and may_stop:
            (at, self.stopped_at), self._held = min(found), ""
            return text[: at + len(self.stopped_at) * self._params.include_stop_str_in_output]
        cut = next((at for at in range(len(text)) if text[at:] in self._openings), len(text))
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        return self._held + self._fresh()

    def _fresh(self) -> str:
        skip = self._params.skip_special_tokens
        known = self._tokenizer.decode(self._read, skip)
        return self._tokenizer.decode(self._read + self._unread, skip)[len(known) :]
