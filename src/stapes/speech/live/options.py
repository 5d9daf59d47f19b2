"""The options of a live session: the fields that a caller gives, and the plain value made of them."""

from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import Field

from stapes.audio.chunking import SpeechFilter
from stapes.config.validation import Range
from stapes.errors import InvalidRequestError
from stapes.speech.options import Milliseconds, TranscriptionFields, TranscriptionOptions

# A shorter chunk shows text sooner, and costs more passes of the model.
_DEFAULT_CHUNK_MS = 300
# A shorter pause makes text final sooner, and splits more sentences.
_DEFAULT_SILENCE_MS = 600
# A session holds this much audio while it waits for speech.
_MAX_PADDING_MS = 5000


@dataclass(frozen=True)
class LiveOptions:
    """Checked options, as a live session reads them. `make_live_options` builds them."""

    speech: TranscriptionOptions
    endpoints: SpeechFilter  # finds the pauses that end utterances
    chunk_ms: int  # the least new audio between two passes of the model
    # On unless it was turned off. `speech` says only what was asked for, which a model may have to refuse.
    use_earlier_text: bool

    @property
    def decoding(self) -> TranscriptionOptions:
        """The options with which each utterance is decoded."""
        return replace(self.speech, condition_on_previous_text=self.use_earlier_text)


class LiveFields(TranscriptionFields):
    """The fields of a file's transcription, with the defaults of live audio, and `chunk_ms`."""

    condition_on_previous_text: bool = Field(
        False, description="give each utterance the text before it (default: on, if the model takes prompts)"
    )
    vad_padding_ms: Annotated[int, Range(0, _MAX_PADDING_MS)] = Field(
        SpeechFilter().padding_ms, description="audio kept around speech"
    )
    vad_silence_ms: Milliseconds = Field(_DEFAULT_SILENCE_MS, description="the pause that ends an utterance")
    chunk_ms: Annotated[int, Range(100, 10_000)] = Field(
        _DEFAULT_CHUNK_MS, description="the least new audio between two updates of the text"
    )

    def to_live_options(self, default_seed: int | None = None) -> LiveOptions:
        """Check the rules between fields, and build the options.

        A session whose options may be sent again passes a `default_seed`. Otherwise each update would
        draw a new seed, and so count as a change.
        """
        if self.channels == "separate":
            raise InvalidRequestError("a live session cannot honour channels", "channels")
        for name in ("max_completion_tokens", "audio_track"):
            if getattr(self, name) is not None:
                raise InvalidRequestError(f"a live session cannot honour {name}", name)
        # These three fields set the endpoints, since utterances end at pauses even when nothing is skipped.
        endpoints = SpeechFilter(
            threshold=self.vad_threshold, padding_ms=self.vad_padding_ms, silence_ms=self.vad_silence_ms
        )
        needs_seed = self.temperature > 0 and self.seed is None
        seeded = self.model_copy(update={"seed": default_seed}) if needs_seed else self
        use_earlier_text = self.given().get("condition_on_previous_text", True)
        return LiveOptions(seeded.to_options(), endpoints, self.chunk_ms, use_earlier_text)

    def _speech_filter(self) -> SpeechFilter | None:
        return SpeechFilter() if self.vad_filter else None


def make_live_options(default_seed: int | None = None, /, **fields: Any) -> LiveOptions:
    """Check flat fields and build a live session's options. None stands for the default."""
    given = {name: value for name, value in fields.items() if value is not None}
    return LiveFields.parse(given).to_live_options(default_seed)
