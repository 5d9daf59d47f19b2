"""Whisper's decoder prompt and special tokens."""

import logging
import re
from collections.abc import Sequence
from typing import Any

from stapes.errors import InvalidRequestError, StartupError
from stapes.models.files import ModelFiles
from stapes.models.interfaces import PromptContext, Task, Wrapper
from stapes.models.prompt import Audio, Choice, Part, SpanProbe, TokenProbe, Tokens
from stapes.models.tokenizer import ByteTokenizer
from stapes.models.whisper.config import WhisperConfig
from stapes.utils.languages import language_code

log = logging.getLogger(__name__)

_LANGUAGE_TOKEN = re.compile(r"<\|([a-z]{2,3})\|>")
_MULTILINGUAL_VOCAB_SIZE = 51865  # English-only checkpoints have one token fewer.


class WhisperPrompts:
    """Whisper's `SpeechPrompts`: earlier text, then the start, language, task and timestamp tokens."""

    detects_language = True
    reads_hotwords = False  # It would take them for earlier speech, and write them where nobody says them.
    normalises_on_request = False
    wrapper: Wrapper | None = None
    writes_after_no_speech = False

    def __init__(self, files: ModelFiles, config: WhisperConfig) -> None:
        self._model = files.name
        self.max_output_tokens = config.max_positions
        self._has_pruned_decoder = config.decoder_layers < config.encoder_layers
        self._tokenizer = ByteTokenizer(files)
        generation = files.read_json("generation_config.json", optional=True)

        self._end = self._special("endoftext")
        self._start = self._special("startoftranscript")
        self._previous = self._special("startofprev")
        self._no_timestamps = self._special("notimestamps")
        self._no_speech = self._tokenizer.id_of("<|nospeech|>") or self._tokenizer.id_of("<|nocaptions|>")
        self._tasks = {task: self._special(task) for task in ("transcribe", "translate")}
        self._languages = {
            match[1]: token
            for text, token in self._tokenizer.added.items()
            if (match := _LANGUAGE_TOKEN.fullmatch(text))
        }
        self._codes = {token: code for code, token in self._languages.items()}
        multilingual = generation.get("is_multilingual", config.vocab_size >= _MULTILINGUAL_VOCAB_SIZE)
        self._only_language = None if multilingual else "en"
        tuned_language, self._tuned_task = self._fine_tuned_for(generation)
        self.default_language = self._only_language or tuned_language

        self.stop_tokens: tuple[int, ...] = (self._end,)
        self.suppressed = tuple(generation.get("suppress_tokens", config.suppress_tokens) or ())
        self.suppressed_first = tuple(
            generation.get("begin_suppress_tokens", config.begin_suppress_tokens) or ()
        )

    def _fine_tuned_for(self, generation: dict[str, Any]) -> tuple[str | None, str | None]:
        """The language and task that a fine-tune's generation_config.json fixes, as transformers reads them.

        config.json is no guide: there, OpenAI's own multilingual checkpoints force English.
        """
        language, task = generation.get("language"), generation.get("task")
        if language is None and task is None:  # Either one overrides the older forced_decoder_ids.
            try:
                forced = dict(generation.get("forced_decoder_ids") or ())
            except (TypeError, ValueError):
                raise StartupError(
                    f"forced_decoder_ids of {self._model} must be pairs of a position and a token"
                ) from None
            language = next((code for code, token in self._languages.items() if token == forced.get(1)), None)
            task = next((name for name, token in self._tasks.items() if token == forced.get(2)), None)
        if isinstance(language, list) and len(language) == 1:
            [language] = language
        if language is None:
            return None, task
        code = language_code(str(language).strip("<|>"))
        if code not in self._languages:
            log.warning("%s is tuned for %r, for which its tokenizer has no token", self._model, language)
            return None, task
        return code, task

    def _special(self, name: str) -> int:
        token = self._tokenizer.id_of(f"<|{name}|>")
        if token is None:
            raise StartupError(f"the tokenizer of {self._model} has no <|{name}|> token")
        return token

    def check(self, task: Task, languages: Sequence[str]) -> list[str]:
        known = [self._only_language] if self._only_language else sorted(self._languages)
        if unknown := [language for language in languages if language not in known]:
            raise InvalidRequestError(
                f"this model has no language {unknown[0][:40]!r}; it knows {', '.join(known)}",
                param="language",
            )
        if task == "translate" and self._only_language:
            raise InvalidRequestError("this model knows only English and cannot translate", param="task")
        if task == "transcribe" and self._tuned_task == "translate":
            return ["this checkpoint was tuned to translate, so it may transcribe badly; ask it to translate"]
        if task == "translate" and self._has_pruned_decoder and self._tuned_task != "translate":
            return [
                "turbo and distilled checkpoints were not trained to translate; the text may not be English"
            ]
        return []

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(" " + text.strip())

    encode_answer = encode

    def encode_exactly(self, text: str) -> list[int]:
        return self._tokenizer.encode(text)

    def build(self, audio: Audio, task: Task, languages: Sequence[str], context: PromptContext) -> list[Part]:
        previous = context.preceding
        opening: list[Part] = [
            audio,
            Tokens((self._previous, *previous, self._start) if previous else (self._start,)),
        ]
        no_speech_probe = [] if self._no_speech is None else [TokenProbe(self._no_speech)]
        if self._only_language:
            return [*opening, *no_speech_probe, Tokens((self._no_timestamps,))]
        candidates = self._language_tokens(languages)
        language = Tokens(candidates) if len(languages) == 1 else Choice(candidates)
        return [*opening, *no_speech_probe, language, Tokens((self._tasks[task], self._no_timestamps))]

    def language_probe(
        self, languages: Sequence[str], spans: tuple[tuple[int, int], ...]
    ) -> SpanProbe | None:
        if self._only_language:
            return None
        return SpanProbe(self._start, self._language_tokens(languages), spans)

    def _language_tokens(self, languages: Sequence[str]) -> tuple[int, ...]:
        return tuple(self._languages[code] for code in languages or self._languages)

    def language_of(self, chosen: int) -> str:
        return self._codes[chosen]

    def token_bytes(self, token: int) -> bytes:
        return self._tokenizer.token_bytes(token) if token < self._end else b""

    def tidy(self, token_bytes: list[bytes]) -> None:
        pass
