"""Fitting hotwords, the prompt and earlier text into the positions that a decoder has for them."""

from collections.abc import Sequence
from dataclasses import replace

from stapes.models.interfaces import PromptContext, SpeechPrompts
from stapes.speech.options import TranscriptionOptions
from stapes.speech.recognizers.base import MAX_CONTEXT_TOKENS, Token
from stapes.speech.recognizers.boosts import Booster
from stapes.speech.terms.lists import Hotword

# No token has more characters, so a huge prompt can be cut to size before it is tokenised.
_MAX_TOKEN_CHARACTERS = 40
# Left for the special tokens that follow the context, such as Whisper's language and task.
_RESERVED_TOKENS = 4


class DecoderPromptBuilder:
    """Makes each window's context within half of `max_length`, which leaves the rest for output.

    Earlier text, if it is used, gets at least a third of that budget. Of the rest, the hotwords and the
    prompt are each guaranteed half, and may use what the other leaves.
    """

    def __init__(
        self, options: TranscriptionOptions, prompts: SpeechPrompts, max_length: int, booster: Booster
    ) -> None:
        self._prompts = prompts
        total = min(max(max_length // 2 - _RESERVED_TOKENS, 0), MAX_CONTEXT_TOKENS)
        self._uses_earlier_text = options.condition_on_previous_text
        boosts, self.warnings = booster.boosts(options.hotwords)
        budget = total * 2 // 3 if self._uses_earlier_text else total

        text = options.prompt.strip()
        prompt = prompts.encode(text[-(budget + 1) * _MAX_TOKEN_CHARACTERS :]) if text else []
        hotword_budget = budget - min(len(prompt), budget // 2)
        listed = options.hotwords if prompts.reads_hotwords else ()
        hotwords, num_hotword_tokens = self._first_hotwords(listed, hotword_budget)
        kept = self._last_tokens(prompt, budget - num_hotword_tokens)
        self._earlier_budget = total - num_hotword_tokens - len(kept)
        if len(kept) < len(prompt):
            self.warnings += (f"the prompt is too long; only its last {len(kept)} tokens were used",)
        self._fixed = PromptContext(hotwords, kept, options.itn, boosts)

    def build(self, earlier: Sequence[Token] = ()) -> PromptContext:
        fixed = self._fixed
        if not self._uses_earlier_text:
            return fixed
        kept = self._last_tokens([token.id for token in earlier], self._earlier_budget)
        return replace(fixed, preceding=fixed.preceding + kept)

    def _first_hotwords(self, hotwords: Sequence[Hotword], budget: int) -> tuple[tuple[str, ...], int]:
        """Return the hotwords that fit, and the count of their tokens. All are boosted in any case."""
        texts, length = [], 0
        for text, _ in hotwords:
            more = len(self._prompts.encode(f"{text},"))
            if length + more > budget:
                break
            texts.append(text)
            length += more
        return tuple(texts), length

    def _last_tokens(self, tokens: list[int], budget: int) -> tuple[int, ...]:
        """Return at most the last `budget` tokens, beginning with a whole character."""
        start = max(len(tokens) - budget, 0)
        while start < len(tokens) and self._continues_character(tokens[start]):
            start += 1
        return tuple(tokens[start:])

    def _continues_character(self, token: int) -> bool:
        return b"\x80" <= self._prompts.token_bytes(token)[:1] < b"\xc0"  # UTF-8's continuation bytes
