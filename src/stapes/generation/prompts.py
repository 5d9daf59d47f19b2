"""Text, clips and embeddings into one prompt, with all of its audio."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from stapes import checks
from stapes.audio.recording import SAMPLE_RATE, Recording
from stapes.engine.client import EngineClient
from stapes.engine.messages import TensorRequest
from stapes.errors import InvalidRequestError
from stapes.generation.messages import ChatOptions, Media, tensor_media, write_conversation
from stapes.models.family import Family, TextPrompts
from stapes.models.prompt import Audio, Embeddings, Part, Tokens
from stapes.settings import EngineSettings

_MOST_MEDIA_BYTES = 1 << 28

ReadAudio = Callable[[Any], Awaitable[Recording]]


@dataclass
class Prompt:
    text: str | None = None
    parts: list[Part] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)  # to show the caller; clips appear as their marker
    positions: int = 0
    audio_positions: int = 0
    warnings: list[str] = field(default_factory=list)

    @property
    def media_bytes(self) -> int:
        return sum(
            len(p.pcm) if isinstance(p, Audio) else len(p.data)
            for p in self.parts
            if isinstance(p, Audio | Embeddings)
        )


class PromptBuilder:
    def __init__(
        self, engine: EngineClient, family: Family, settings: EngineSettings, read_audio: ReadAudio
    ) -> None:
        self._engine = engine
        self._family = family
        self._spec = family.spec
        self._settings = settings
        self._read_audio = read_audio

    @cached_property
    def model(self) -> TextPrompts:
        return self._family.text_prompts()

    async def from_messages(
        self, messages: Any, options: ChatOptions, *, add_special_tokens: bool = False
    ) -> Prompt:
        texts, media = write_conversation(messages, self.model, options)
        prompt = await self._assemble(self._encode(texts, add_special_tokens), media, "messages")
        prompt.text = (self.model.audio_marker or "").join(texts)
        return prompt

    async def from_input(self, given: Any, *, add_special_tokens: bool = True) -> Prompt:
        """From any of the prompts that vLLM's `generate` takes."""
        fields = _fields_of(given)
        if "prompt_embeds" in fields:
            embeddings = tensor_media("prompt_embeds", fields["prompt_embeds"], "prompt_embeds")
            return await self._assemble([[], []], [embeddings], "prompt_embeds")
        media = _clips_of(fields.get("multi_modal_data") or {})
        marker = self.model.audio_marker
        if "prompt_token_ids" in fields:
            text, runs = (
                None,
                self._split_ids(checks.token_ids("prompt", fields["prompt_token_ids"]), marker, bool(media)),
            )
        else:
            text = checks.text("prompt", fields.get("prompt"))
            # Whisper's tokenizer would add a whole prompt of its own.
            add_special_tokens &= not self._spec.cross_attention
            runs = self._encode(text.split(marker) if marker else [text], add_special_tokens)
        if self._spec.cross_attention:
            if len(media) != 1:
                raise InvalidRequestError("this model needs exactly one clip with a prompt", param="prompt")
            runs.insert(0, [])
        elif marker and len(runs) != len(media) + 1:
            message = f"the prompt has {marker} {len(runs) - 1} times, but there are {len(media)} clips"
            raise InvalidRequestError(message, param="prompt")
        prompt = await self._assemble(runs, media, "prompt")
        prompt.text = text
        return prompt

    def check_fits(self, prompt: Prompt, param: str) -> None:
        limit = self._engine.info.max_model_len
        if prompt.positions >= limit:
            audio = f", {prompt.audio_positions} of them audio," * bool(prompt.audio_positions)
            raise InvalidRequestError(
                f"the prompt takes {prompt.positions} tokens{audio} and leaves no room for a reply within "
                f"the model's length of {limit}; shorten it or raise --max-model-len",
                param=param,
            )

    def _encode(self, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
        return [
            self.model.tokenizer.encode(text, add_special_tokens and not i) for i, text in enumerate(texts)
        ]

    def _split_ids(self, ids: list[int], marker: str | None, has_clips: bool) -> list[list[int]]:
        check_ids(ids, self._spec.vocab_size, "prompt")
        marker_id = self.model.tokenizer.id_of(marker) if marker else None
        if has_clips and marker and marker_id is None:
            raise InvalidRequestError(
                f"this model has no token for {marker}; give the prompt as text", "prompt"
            )
        runs: list[list[int]] = [[]]
        for token in ids:
            if token != marker_id:
                runs[-1].append(token)
            elif runs[-1] or len(runs) == 1:  # A run of markers, as processors write it, is one clip.
                runs.append([])
        return runs

    async def _assemble(self, runs: list[list[int]], media: list[Media], param: str) -> Prompt:
        """`runs` are the tokens before each medium and after the last."""
        self._check_allowed(media, param)
        prompt = Prompt(positions=sum(map(len, runs)))
        for ids, medium in zip(runs, [*media, None], strict=True):
            prompt.parts += [Tokens(tuple(ids))] * bool(ids)
            prompt.token_ids += ids
            try:
                if medium is not None:
                    await self._add(medium, prompt, param)
            except InvalidRequestError as error:
                error.param = param
                raise
        if not prompt.positions:
            raise InvalidRequestError("the prompt is empty", param=param)
        return prompt

    def _check_allowed(self, media: list[Media], param: str) -> None:
        settings, kinds = self._settings, [medium.kind for medium in media]
        limit = settings.limit_mm_per_prompt
        clips = len(kinds) - kinds.count("prompt_embeds")
        for refused, message in (
            (clips and not self._spec.window_samples, "this model takes no audio"),
            (
                limit is not None and clips > limit,
                f"the prompt has {clips} clips, and --limit-mm-per-prompt allows {limit}",
            ),
            (
                "prompt_embeds" in kinds and not settings.enable_prompt_embeds,
                "prompt_embeds needs --enable-prompt-embeds",
            ),
            (
                "audio_embeds" in kinds and not settings.enable_mm_embeds,
                "audio_embeds needs --enable-mm-embeds",
            ),
            (self._spec.cross_attention and kinds != ["audio"], "this model takes audio, not embeddings"),
        ):
            if refused:
                raise InvalidRequestError(message, param=param)

    async def _add(self, medium: Media, prompt: Prompt, param: str) -> None:
        if medium.kind != "audio":
            prompt.parts.append(embeddings := await self._embeddings(medium.content))
            self._count(prompt, len(embeddings.rows), is_audio=medium.kind == "audio_embeds")
            self.check_fits(prompt, param)
            return
        with await self._read_audio(medium.content) as recording:
            window, length = self._spec.window_samples, recording.num_samples
            starts = range(0, length, window)
            if not self._spec.cross_attention:
                rows = sum(self._spec.audio_rows(min(window, length - start), False) for start in starts)
                self._count(prompt, rows, is_audio=True)
                self.check_fits(prompt, param)  # Before hours of samples are read into memory.
            elif length > window:
                raise InvalidRequestError(
                    f"this model hears {window / SAMPLE_RATE:g} s at once, not {recording.duration:g}; "
                    "use transcribe"
                )
            prompt.parts += [
                Audio(recording.read(a, a + window).tobytes(), self._engine.info.fold) for a in starts
            ]
            prompt.warnings += recording.warnings

    def _count(self, prompt: Prompt, rows: int, *, is_audio: bool) -> None:
        prompt.positions += rows
        if is_audio:
            prompt.audio_positions += rows
            marker = self.model.tokenizer.id_of(self.model.audio_marker or "")
            prompt.token_ids += [] if marker is None else [marker] * rows

    async def _embeddings(self, content: Any) -> Embeddings:
        if isinstance(content, bytes):
            loaded = await self._engine.run_errand(TensorRequest(content))
            embeddings = Embeddings(loaded.data, loaded.width)
        else:
            from stapes.engine.errands import embedding_rows  # A caller who has a tensor has PyTorch.

            rows = embedding_rows(content)
            embeddings = Embeddings(rows.tobytes(), rows.shape[1])
        if embeddings.width != self._spec.hidden_size:
            raise InvalidRequestError(
                f"the embeddings have rows of {embeddings.width} values, not {self._spec.hidden_size}"
            )
        if not np.isfinite(embeddings.rows).all():
            raise InvalidRequestError("the embeddings hold NaN or infinity")
        return embeddings


def check_size(prompts: list[Prompt], samples: int, param: str) -> None:
    """Each sample takes its own copy of a prompt's audio and embeddings to the engine."""
    size = samples * sum(prompt.media_bytes for prompt in prompts)
    if size > _MOST_MEDIA_BYTES and (samples > 1 or len(prompts) > 1):
        raise InvalidRequestError(
            f"the samples of this request would hold {size >> 20} MB of audio and embeddings, and the "
            f"limit is {_MOST_MEDIA_BYTES >> 20}; send several requests",
            param="n" if samples > 1 else param,
        )


def check_ids(ids: Sequence[int], vocab_size: int, param: str) -> None:
    if ids and max(ids) >= vocab_size:
        raise InvalidRequestError(f"token {max(ids)} is outside the vocabulary of {vocab_size}", param=param)


def _fields_of(given: Any) -> dict[str, Any]:
    if isinstance(given, str | list):
        return {"prompt" if isinstance(given, str) else "prompt_token_ids": given}
    if not isinstance(given, dict):
        raise checks.refusal("prompt", "text, token ids or a dictionary", given)
    if given.keys() == {"encoder_prompt", "decoder_prompt"}:
        clips = _fields_of(given["encoder_prompt"]).get("multi_modal_data")
        return _fields_of(given["decoder_prompt"]) | {"multi_modal_data": clips}
    known = (
        {"prompt_embeds"} if "prompt_embeds" in given else {"prompt", "prompt_token_ids", "multi_modal_data"}
    )
    for key in given.keys() - known:
        raise InvalidRequestError(f"this prompt cannot also have {key!r}", param="prompt")
    return given


def _clips_of(data: Any) -> list[Media]:
    if not isinstance(data, dict) or data.keys() - {"audio"}:
        raise InvalidRequestError("multi_modal_data takes only audio", param="multi_modal_data")
    audio = data.get("audio", [])
    # A tensor of two axes or more is a clip's embeddings, as in vLLM; samples come as NumPy arrays or pairs.
    return [
        Media("audio_embeds" if hasattr(clip, "is_floating_point") and clip.ndim > 1 else "audio", clip)
        for clip in (audio if isinstance(audio, list) else [audio])
    ]
