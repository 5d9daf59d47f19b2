"""Reading a decoder's answer while it is written: its tokens, without the model's own words around them.

Qwen2-Audio, for one, answers `The original content of this audio is: '...'`. Those tokens are taken out
here, so that they reach no text, word, probability or later prompt.
"""

from stapes.engine.messages import EngineOutput
from stapes.models.interfaces import SpeechPrompts, Wrapper
from stapes.speech.recognizers.base import Preamble, Token


class Answer:
    """The tokens of one request, which begin with its `prefix`."""

    def __init__(self, prompts: SpeechPrompts, prefix: tuple[Token, ...], preamble: Preamble) -> None:
        self._prompts = prompts
        self._tokens: list[Token] = []
        # Kept apart from the tokens, since later ones can change the text of earlier ones.
        self._texts: list[bytes] = []
        self._prefix_length = len(prefix)
        self.preamble = preamble
        # A prefix is final, so what was decided about its beginning stands.
        self._preamble_is_known = bool(prefix) or prompts.wrapper is None
        self._may_be_closing = False
        for token in prefix:
            self._append(token.id, token.logprob)
        if prefix and prompts.wrapper:
            self._texts[0] = prefix[0].bytes

    @property
    def can_show(self) -> bool:
        """False while the tokens may still hold some of the model's own words."""
        return self._preamble_is_known and not self._may_be_closing

    def tokens(self) -> list[Token]:
        return [
            token if text == token.bytes else token._replace(bytes=text)
            for token, text in zip(self._tokens, self._texts, strict=True)
        ]

    def add(self, output: EngineOutput) -> None:
        """Take the output's new tokens. The last output brings the spans of all tokens, if there are any."""
        for token_id, logprob in zip(output.tokens, output.logprobs, strict=True):
            self._append(token_id, logprob)
        if output.spans:
            spans = output.spans[len(self.preamble.token_ids) :]
            self._tokens = [
                token._replace(span=span) for token, span in zip(self._tokens, spans, strict=True)
            ]
        if self._prompts.wrapper:
            self._unwrap(self._prompts.wrapper, ended=output.finish_reason is not None)

    def _append(self, token_id: int, logprob: float) -> None:
        text = self._prompts.token_bytes(token_id)
        self._tokens.append(Token(token_id, text, logprob, special=not text))
        self._texts.append(text)
        self._prompts.tidy(self._texts)

    def _unwrap(self, wrapper: Wrapper, *, ended: bool) -> None:
        """Drop the model's opening words once they are known, and their closing mark at the end."""
        if not self._preamble_is_known:
            opening = wrapper.opening(b"".join(self._texts), ended=ended)
            if opening is None:
                return
            self.preamble = Preamble(self._drop_first(opening.length), opening.closing)
            self._preamble_is_known = True
        if self.preamble.closing is None:
            return
        closing = self.preamble.closing.search(
            b"".join(self._texts[self._prefix_length :]).decode(errors="ignore")
        )
        self._may_be_closing = closing is not None
        if closing and ended:
            self._drop_last(len(closing[0].encode()))

    def _drop_first(self, num_bytes: int) -> tuple[int, ...]:
        """Take bytes off the beginning, and return the ids of the tokens that went with them."""
        count = 0
        while num_bytes and len(self._texts[count]) <= num_bytes:
            num_bytes -= len(self._texts[count])
            count += 1
        if num_bytes:  # One token holds both the quotation mark and the first letters.
            self._texts[count] = self._texts[count][num_bytes:]
        dropped = tuple(token.id for token in self._tokens[:count])
        del self._tokens[:count], self._texts[:count]
        return dropped

    def _drop_last(self, num_bytes: int) -> None:
        """Take bytes off the end. The stop token has none, and stays."""
        index = len(self._tokens)
        while num_bytes:
            index -= 1
            text = self._texts[index]
            if len(text) > num_bytes:  # One token holds both the last punctuation and the quotation mark.
                self._respell(index, text[:-num_bytes])
                return
            if text:
                num_bytes -= len(text)
                del self._tokens[index], self._texts[index]

    def _respell(self, index: int, text: bytes) -> None:
        """Give a token new text, and the id of that text if the vocabulary has one."""
        self._texts[index] = text
        ids = self._prompts.encode_answer(text.decode(errors="replace"))
        if len(ids) == 1 and self._prompts.token_bytes(ids[0]) == text:
            self._tokens[index] = self._tokens[index]._replace(id=ids[0])
