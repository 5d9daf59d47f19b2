"""Turning tokens into text as they come, and finding stop texts in it."""

from collections.abc import Sequence
from functools import lru_cache

from stapes.generation.params import SamplingParams
from stapes.models.text_tokenizer import TextTokenizer

# A character can straddle tokens, but not this many. Beyond them, the bytes are taken to be invalid.
_MAX_PENDING_TOKENS = 64


@lru_cache(maxsize=16)  # The samples of a request share one set.
def _prefixes_of(stops: tuple[str, ...]) -> frozenset[str]:
    return frozenset(stop[:length] for stop in stops for length in range(1, len(stop)))


class Detokenizer:
    """Gives only text that is final: it holds back half a character, and what may begin a stop text."""

    def __init__(self, tokenizer: TextTokenizer, params: SamplingParams, before: Sequence[int] = ()) -> None:
        """The text goes on from the tokens `before`, so a space at its beginning is kept."""
        self._tokenizer = tokenizer
        self._params = params
        self._stops = tuple(params.stop or ())
        self._stop_prefixes = _prefixes_of(self._stops)
        # A token's text can depend on the one before it, so those last decoded are decoded along with it.
        self._context = list(before)
        self._pending: list[int] = []
        self._held_text = ""  # what may be the beginning of a stop text
        self.stopped_at: str | None = None

    def add(self, token: int, *, may_stop: bool) -> str:
        """Return the text that this token makes final. If it completes a stop text, set `stopped_at`."""
        self._pending.append(token)
        new_text = self._decode_pending()
        if new_text.endswith("\ufffd") and len(self._pending) <= _MAX_PENDING_TOKENS:
            return ""
        if new_text:
            self._context = self._pending
        self._pending = []
        text = self._held_text + new_text
        if may_stop and (found := self._find_stop(text)):
            start, self.stopped_at = found
            self._held_text = ""
            end = start + len(self.stopped_at) if self._params.include_stop_str_in_output else start
            return text[:end]
        cut = next((start for start in range(len(text)) if text[start:] in self._stop_prefixes), len(text))
        self._held_text = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        """Return all that is still held back, once generation has ended."""
        return self._held_text + self._decode_pending()

    def _find_stop(self, text: str) -> tuple[int, str] | None:
        """The earliest stop text that ends after the held text, with its position."""
        searched = len(self._held_text)
        found = [(text.find(stop, max(searched - len(stop) + 1, 0)), stop) for stop in self._stops]
        return min(((start, stop) for start, stop in found if start >= 0), default=None)

    def _decode_pending(self) -> str:
        skip = self._params.skip_special_tokens
        context = self._tokenizer.decode(self._context, skip)
        return self._tokenizer.decode(self._context + self._pending, skip)[len(context) :]
