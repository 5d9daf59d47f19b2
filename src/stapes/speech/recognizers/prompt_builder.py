"""Fitting hotwords, the prompt and earlier text into the positions that a decoder has for them."""

from collections.abc import Sequence
from dataclasses import replace

from stapes.models.interfaces import PromptContext, SpeechPrompts
from stapes.speech.options import TranscriptionOptions
from stapes.speech.recognizers.base import MAX_CONTEXT_TOKENS, Token

# No token has more characters, so a huge prompt can be cut to size before it is tokenised.
_MAX_TOKEN_CHARACTERS = 40
# Left for the special tokens that follow the context, such as Whisper's language and task.
_RESERVED_TOKENS = 4


class DecoderPromptBuilder:
    """Makes each window's context within half of `max_length`, which leaves the rest for output.

    Earlier text, if it is used, gets at least a third of that budget. Of the rest, the hotwords and the
    prompt are each guaranteed half, and may use what the other leaves.
    """

    def __init__(self, options: TranscriptionOptions, prompts: SpeechPrompts, max_length: int) -> None:
        self._prompts = prompts
        self._budget = min(max(max_length // 2 - _RESERVED_TOKENS, 0), MAX_CONTEXT_TOKENS)
        self._uses_earlier_text = options.condition_on_previous_text
        self.warnings: tuple[str, ...] = ()
        budget = self._budget * 2 // 3 if self._uses_earlier_text else self._budget

        text = options.prompt.strip()
        prompt = prompts.encode(text[-(budget + 1) * _MAX_TOKEN_CHARACTERS :]) if text else []
        hotword_budget = budget - min(len(prompt), budget // 2)
        hotwords, hotword_tokens = self._first_hotwords(options.hotwords, hotword_budget)
        kept = self._last_tokens(prompt, budget - len(hotword_tokens))
        if len(kept) < len(prompt):
            self.warnings += (f"the prompt is too long; only its last {len(kept)} tokens were used",)
        self._fixed = PromptContext(hotwords, tuple(hotword_tokens), kept, options.itn)

    def build(self, earlier: Sequence[Token] = ()) -> PromptContext:
        fixed = self._fixed
        if not self._uses_earlier_text:
            return fixed
        budget = self._budget - len(fixed.hotword_tokens) - len(fixed.preceding)
        kept = self._last_tokens([token.id for token in earlier], budget)
        return replace(fixed, preceding=fixed.preceding + kept)

    def _first_hotwords(self, hotwords: tuple[str, ...], budget: int) -> tuple[tuple[str, ...], list[int]]:
        """Return as many hotwords as fit, and their tokens as a sentence."""
        tokens: list[int] = []
        for index, hotword in enumerate(hotwords):
            punctuation = "," if index + 1 < len(hotwords) else "."
            more = self._prompts.encode(hotword[: (budget + 1) * _MAX_TOKEN_CHARACTERS] + punctuation)
            if len(tokens) + len(more) <= budget:
                tokens += more
            elif index == 0:
                return self._cut_hotword(more, budget)
            else:
                self.warnings += (
                    f"the hotwords are too long; only the first {index} of {len(hotwords)} were used",
                )
                return hotwords[:index], tokens
        return hotwords, tokens

    def _cut_hotword(self, tokens: list[int], budget: int) -> tuple[tuple[str, ...], list[int]]:
        """Keep the beginning of a first hotword that is too long by itself."""
        while budget and self._continues_character(tokens[budget]):
            budget -= 1
        self.warnings += (f"the hotwords are too long; only their first {budget} tokens were used",)
        text = b"".join(map(self._prompts.token_bytes, tokens[:budget])).decode(errors="ignore").strip()
        return (text,) if text else (), tokens[:budget]

    def _last_tokens(self, tokens: list[int], budget: int) -> tuple[int, ...]:
        """Return at most the last `budget` tokens, beginning with a whole character."""
        start = max(len(tokens) - budget, 0)
        while start < len(tokens) and self._continues_character(tokens[start]):
            start += 1
        return tuple(tokens[start:])

    def _continues_character(self, token: int) -> bool:
        return b"\x80" <= self._prompts.token_bytes(token)[:1] < b"\xc0"  # UTF-8's continuation bytes
