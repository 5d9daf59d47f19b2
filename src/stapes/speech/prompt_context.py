"""What the model is told before a window: hotwords, the prompt and earlier text, within one budget."""

from dataclasses import replace

from stapes.models.interfaces import PromptContext, SpeechPrompts
from stapes.speech.options import TranscriptionOptions

# No token is longer, so text beyond this many characters per token of room need not be tokenised.
_LONGEST_TOKEN = 40
_MOST_TOKENS = 2048


class Context:
    """It may take half of the model's length, which leaves the rest for output."""

    def __init__(self, options: TranscriptionOptions, prompts: SpeechPrompts, max_length: int) -> None:
        self._prompts = prompts
        self._room = min(max(max_length // 2 - 4, 0), _MOST_TOKENS)
        self.warnings: list[str] = []
        self._conditions = options.condition_on_previous_text
        room = self._room * 2 // 3 if options.condition_on_previous_text else self._room

        text = options.prompt.strip()
        prompt = prompts.encode(text[-(room + 1) * _LONGEST_TOKEN :]) if text else []
        terms, hotwords = self._first_terms(options.hotwords, room - min(len(prompt), room // 2))
        kept = self._last(prompt, room - len(hotwords))
        if len(kept) < len(prompt):
            self.warnings.append(f"the prompt is too long; only its last {len(kept)} tokens were used")
        self._fixed = PromptContext(terms, hotwords, kept, options.itn)

    def hints(self, earlier: list[int]) -> PromptContext:
        fixed = self._fixed
        room = self._room - len(fixed.hotword_tokens) - len(fixed.preceding)
        return replace(fixed, preceding=fixed.preceding + self._last(earlier, room * self._conditions))

    def take_warnings(self) -> list[str]:
        warnings, self.warnings = self.warnings, []
        return warnings

    def _first_terms(self, terms: tuple[str, ...], room: int) -> tuple[tuple[str, ...], list[int]]:
        """As many as fit, and their tokens as a sentence. A first term that is too long is cut."""
        if not terms:
            return (), []
        tokens: list[int] = []
        used = 0
        for index, term in enumerate(terms):
            more = self._prompts.encode(
                term[: (room + 1) * _LONGEST_TOKEN] + ("," if index + 1 < len(terms) else ".")
            )
            if len(tokens) + len(more) > room:
                break
            tokens += more
            used += 1
        else:
            return terms, tokens
        if used:
            self.warnings.append(
                f"the hotwords are too long; only the first {used} of {len(terms)} were used"
            )
            return terms[:used], tokens
        while room and self._continues_character(more[room]):
            room -= 1
        self.warnings.append(f"the hotwords are too long; only their first {room} tokens were used")
        text = b"".join(map(self._prompts.token_bytes, more[:room])).decode(errors="ignore").strip()
        return (text,) * bool(text), more[:room]

    def _last(self, tokens: list[int], room: int) -> list[int]:
        start = max(len(tokens) - room, 0)
        while start < len(tokens) and self._continues_character(tokens[start]):
            start += 1
        return tokens[start:]

    def _continues_character(self, token: int) -> bool:
        return b"\x80" <= self._prompts.token_bytes(token)[:1] < b"\xc0"
