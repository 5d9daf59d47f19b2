"""Taking a model's own words off a transcript while it is written.

The tokens leave the passage, so they reach no text, word, probability or later prompt.
"""

from stapes.models.interfaces import SpeechPrompts
from stapes.speech.recognizers.base import Hypothesis


class Unwrapper:
    """For one request to a model that has a `wrapper`. `passage` begins with the `delivered` tokens."""

    def __init__(self, prompts: SpeechPrompts, passage: Hypothesis, delivered: Hypothesis | None) -> None:
        assert prompts.wrapper is not None
        self._prompts = prompts
        self._wrapper = prompts.wrapper
        self._passage = passage
        self._delivered = len(passage.tokens)
        # Delivered text is final, so what was decided about its beginning stands.
        self._is_decided = delivered is not None and self._delivered > 0
        if delivered and self._is_decided:
            passage.opening_tokens, passage.closing = delivered.opening_tokens, delivered.closing
            passage.token_bytes[0] = delivered.token_bytes[0]

    def update(self) -> bool:
        """Call after each report. False while the passage may still hold some of the wrapper."""
        passage = self._passage
        if not self._is_decided:
            opening = self._wrapper.opening(b"".join(passage.token_bytes), ended=passage.finish is not None)
            if opening is None:
                return False
            self._is_decided, passage.closing = True, opening.closing
            self._drop_first(opening.length)
        if passage.closing is None:
            return True
        text = b"".join(passage.token_bytes[self._delivered :]).decode(errors="ignore")
        closing = passage.closing.search(text)
        if closing and passage.finish:
            self._drop_last(len(closing[0].encode()))
            return True
        return closing is None

    def _drop_first(self, length: int) -> None:
        passage, count = self._passage, 0
        while length and len(passage.token_bytes[count]) <= length:
            length -= len(passage.token_bytes[count])
            count += 1
        if length:  # One token holds both the quotation mark and the first letters.
            passage.token_bytes[count] = passage.token_bytes[count][length:]
        passage.opening_tokens = tuple(passage.tokens[:count])
        self._delete(0, count)

    def _drop_last(self, length: int) -> None:
        passage = self._passage
        index = len(passage.tokens)
        while length:
            index -= 1
            data = passage.token_bytes[index]
            if len(data) > length:  # One token holds both the last punctuation and the quotation mark.
                kept = passage.token_bytes[index] = data[:-length]
                respelled = self._prompts.encode_answer(kept.decode(errors="replace"))
                if len(respelled) == 1 and self._prompts.token_bytes(respelled[0]) == kept:
                    passage.tokens[index] = respelled[0]
                return
            if data:  # The stop token stays.
                length -= len(data)
                self._delete(index, index + 1)

    def _delete(self, start: int, stop: int) -> None:
        passage = self._passage
        del passage.tokens[start:stop], passage.token_bytes[start:stop], passage.logprobs[start:stop]
        del passage.times[start:stop]
