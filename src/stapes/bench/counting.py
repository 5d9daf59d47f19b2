"""Token counts as vLLM's client makes them, so that the two clients' figures can stand side by side."""

import logging

from stapes.bench.client import Outcome
from stapes.errors import StapesError
from stapes.models.files import ModelFiles
from stapes.models.text_tokenizer import TextTokenizer

log = logging.getLogger(__name__)

# vLLM counts this as the prompt of a hub data set's clip.
_WHISPER_PROMPT = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"


class TokenCounter:
    """Input is the prompt's text alone. Output is what the server reports, or else the text's tokens."""

    def __init__(self, tokenizer_name: str | None, *, from_hub: bool = False) -> None:
        self._tokenizer = None
        try:
            self._tokenizer = TextTokenizer(ModelFiles(tokenizer_name)) if tokenizer_name else None
        except StapesError as error:
            log.info(
                "There is no tokenizer, so input tokens are the server's count, audio included: %s", error
            )
        is_whisper = (
            self._tokenizer is not None and self._tokenizer.id_of("<|startoftranscript|>") is not None
        )
        self._usual_prompt = _WHISPER_PROMPT * (from_hub and is_whisper)

    def given(self, outcome: Outcome) -> int:
        if self._tokenizer is None:
            return outcome.input_tokens or 0
        return len(self._tokenizer.encode(outcome.sample.clip.prompt or self._usual_prompt))

    def generated(self, outcome: Outcome) -> int:
        if outcome.error:
            return 0
        if outcome.output_tokens:
            return outcome.output_tokens
        return len(self._tokenizer.encode(outcome.text, False) if self._tokenizer else outcome.events)
