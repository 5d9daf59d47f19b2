"""The transcription prompt that the audio language models share."""

from collections.abc import Collection, Sequence
from typing import ClassVar

from stapes.errors import InvalidRequestError, StartupError
from stapes.models.decoder.family import TextFamily
from stapes.models.interfaces import PromptContext, Task, Wrapper
from stapes.models.prompt import Audio, Part, Tokens
from stapes.utils.languages import language_name


class ChatTranscription:
    """The base class of the audio language models' `SpeechPrompts`. A subclass adds `build`."""

    suppressed: tuple[int, ...] = ()
    suppressed_first: tuple[int, ...] = ()
    default_language: str | None = None
    wrapper: Wrapper | None = None
    writes_after_no_speech = False
    max_output_tokens = 512
    detects_language = False
    reads_hotwords = True
    normalises_on_request = False
    translates: ClassVar[bool] = False
    languages: Collection[str] | None = None  # None stands for any that has a name

    def __init__(self, family: TextFamily) -> None:
        self._model = family.files.name
        self._tokenizer = family.tokenizer
        self.stop_tokens = family.stop_tokens

    def check(self, task: Task, languages: Sequence[str]) -> list[str]:
        if task == "translate" and not self.translates:
            raise InvalidRequestError("this model cannot translate", param="task")
        for language in languages:
            if not language_name(language) or (self.languages and language not in self.languages):
                known = f"; it knows {', '.join(sorted(self.languages))}" if self.languages else ""
                raise InvalidRequestError(f"this model has no language {language[:40]!r}{known}", "language")
        if len(languages) > 1 and not self.detects_language:
            raise InvalidRequestError(
                "this model cannot choose among languages; name one or none", "language"
            )
        return []

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode_plain(" " + text.strip())

    def encode_answer(self, text: str) -> list[int]:
        return self._tokenizer.encode_plain(text)

    def encode_exactly(self, text: str) -> list[int]:
        return self._tokenizer.encode_plain(text)

    def language_probe(self, languages: Sequence[str], spans: tuple[tuple[int, int], ...]) -> None:
        return None

    def language_of(self, chosen: int) -> str | None:
        raise AssertionError("its prompts hold no choice")

    def token_bytes(self, token: int) -> bytes:
        return b"" if self._tokenizer.is_added(token) else self._tokenizer.token_bytes(token)

    def tidy(self, token_bytes: list[bytes]) -> None:
        pass

    def _special(self, text: str) -> int:
        token = self._tokenizer.id_of(text)
        if token is None:
            raise StartupError(f"the tokenizer of {self._model} has no {text} token")
        return token

    def _preceding_text(self, context: PromptContext) -> str:
        return self._tokenizer.decode(context.preceding).strip()

    def _tokens(self, *pieces: str | int) -> Tokens:
        """Join texts and token ids. Text is never read as special tokens, since some of it is the user's."""
        encoded = ([p] if isinstance(p, int) else self._tokenizer.encode_plain(p) for p in pieces)
        return Tokens(tuple(token for tokens in encoded for token in tokens))

    def _conversation(
        self, system: str, before: list[str | int], audio: Audio, after: list[str | int]
    ) -> list[Part]:
        """A ChatML conversation whose user message is `before`, the audio and `after`.

        `before` must begin with a text, if only an empty one, which is tokenised together with the role.
        """
        start, end = self._special("<|im_start|>"), self._special("<|im_end|>")
        opening = self._tokens(
            start, f"system\n{system}", end, "\n", start, f"user\n{before[0]}", *before[1:]
        )
        return [opening, audio, self._tokens(*after, end, "\n", start, "assistant\n")]
