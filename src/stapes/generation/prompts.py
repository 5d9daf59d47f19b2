"""Building a prompt from text, clips and embeddings. A clip is never cut short to make it fit."""

import asyncio
import io
import os
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np

from stapes.audio.chunking import AudioChunk
from stapes.audio.recording import SAMPLE_RATE, Recording
from stapes.config.engine import EngineSettings
from stapes.config.limits import RequestLimits, Share
from stapes.config.validation import Text, TokenIds, validate
from stapes.engine.client.async_engine import AsyncEngine
from stapes.errors import InvalidRequestError, shown
from stapes.generation.conversation import Conversation
from stapes.generation.media_urls import MediaLoader, MediaUrl
from stapes.generation.messages import ChatOptions, Media, tensor_media
from stapes.models.interfaces import DecoderFamily, DecoderSpec, Family, TextPrompts, is_decoder
from stapes.models.prompt import Audio, Embeddings, Part, Tokens
from stapes.utils.threads import off_loop

# What a prompt takes from the memory budget. Audio and embeddings are held three times: here, on the way
# to the engine, and in it.
MEDIA_COPIES = 3
TOKEN_BYTES = 40  # a Python integer and its place in a list
_FLOAT32_BYTES = 4

ReadAudio = Callable[[Any], Awaitable[Recording]]


@dataclass
class Prompt:
    """A prompt's parts for the engine, and what a reply says about it."""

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


@dataclass(frozen=True)
class Caller:
    """What is known of the request that a prompt comes in."""

    share: Share = field(default_factory=Share)
    size: int = 0  # of its body, in bytes, by which `off_loop` chooses a thread


class PromptBuilder:
    """Builds prompts from messages, text, token ids or embeddings, and loads their clips."""

    def __init__(
        self,
        engine: AsyncEngine,
        family: Family,
        settings: EngineSettings,
        limits: RequestLimits,
        read_audio: ReadAudio,
    ) -> None:
        self._engine = engine
        self._family = family
        self._settings = settings
        self._limits = limits
        self._media_loader = MediaLoader(settings, limits)
        self._read_audio = read_audio
        self.audio_seconds = 0.0  # in all prompts

    @property
    def _decoder(self) -> DecoderFamily:
        if not is_decoder(self._family):
            raise InvalidRequestError("this model takes no prompt, so it can only transcribe", param="model")
        return self._family

    @cached_property
    def spec(self) -> DecoderSpec:
        return self._decoder.spec

    @cached_property
    def model(self) -> TextPrompts:
        return self._decoder.text_prompts()

    async def from_messages(
        self, messages: Any, options: ChatOptions, caller: Caller, *, add_special_tokens: bool = False
    ) -> Prompt:
        """Build the prompt of a conversation, with the model's chat template."""

        def write() -> tuple[Conversation, list[list[int]]]:
            conversation = Conversation(messages, self.model, options)
            return conversation, conversation.token_runs(add_special_tokens)

        conversation, runs = await off_loop(caller.size, write)
        prompt = Prompt(conversation.text, warnings=conversation.warnings)
        return await self._assemble(prompt, runs, conversation.media, "messages", caller)

    async def from_input(self, given: Any, caller: Caller, *, add_special_tokens: bool = True) -> Prompt:
        """Build a prompt from any of the inputs that vLLM's `generate` takes."""
        text, runs, media = await off_loop(caller.size, partial(self._read_input, given, add_special_tokens))
        param = "prompt_embeds" if media and media[0].kind == "prompt_embeds" else "prompt"
        return await self._assemble(Prompt(text), runs, media, param, caller)

    def _read_input(
        self, given: Any, add_special_tokens: bool
    ) -> tuple[str | None, list[list[int]], list[Media]]:
        """Return the prompt's text if it has one, its token runs, and the media between them."""
        fields = _fields_of(given)
        if "prompt_embeds" in fields:
            embeddings = tensor_media("prompt_embeds", fields["prompt_embeds"], "prompt_embeds")
            return None, [[], []], [embeddings]
        media = _clips_of(fields.get("multi_modal_data") or {})
        marker = self.model.audio_marker
        if "prompt_token_ids" in fields:
            token_ids = validate(TokenIds, "prompt", fields["prompt_token_ids"])
            text, runs = None, self._split_ids(token_ids, marker, has_clips=bool(media))
        else:
            text = validate(Text, "prompt", fields.get("prompt"))
            if self.spec.cross_attention:  # Whisper's tokenizer would add a whole prompt of its own.
                add_special_tokens = False
            runs = self._encode(text.split(marker) if marker else [text], add_special_tokens)
        if self.spec.cross_attention:
            if len(media) != 1:
                raise InvalidRequestError(
                    "this model needs exactly one clip with a prompt; over HTTP, ask for a transcription",
                    param="prompt",
                )
            runs.insert(0, [])
        elif marker and len(runs) != len(media) + 1:
            message = f"the prompt has {marker} {len(runs) - 1} times, but there are {len(media)} clips"
            raise InvalidRequestError(message, param="prompt")
        return text, runs, media

    def check_fits(self, prompt: Prompt, param: str) -> None:
        """Refuse a prompt that leaves no room for one token of reply."""
        limit = self._engine.info.max_model_len
        if prompt.positions >= limit:
            audio = f", {prompt.audio_positions} of them audio," if prompt.audio_positions else ""
            raise InvalidRequestError(
                f"the prompt takes {prompt.positions} tokens{audio} and leaves no room for a reply within "
                f"the model's length of {limit}; shorten it or raise --max-model-len",
                param=param,
            )

    def _encode(self, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
        return [
            self.model.tokenizer.encode(text, add_special_tokens and i == 0) for i, text in enumerate(texts)
        ]

    def _split_ids(self, ids: list[int], marker: str | None, has_clips: bool) -> list[list[int]]:
        """Split token ids at the audio markers."""
        check_ids(ids, self.spec.vocab_size, "prompt")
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

    async def _assemble(
        self, prompt: Prompt, runs: list[list[int]], media: list[Media], param: str, caller: Caller
    ) -> Prompt:
        """Fill the prompt's parts. `runs` are the tokens before each medium and after the last."""
        self._check_allowed(media, param)
        prompt.positions = sum(map(len, runs))
        caller.share.take(TOKEN_BYTES * prompt.positions)
        for number, (ids, medium) in enumerate(zip(runs, [*media, None], strict=True), start=1):
            if ids:
                prompt.parts.append(Tokens(tuple(ids)))
            prompt.token_ids += ids
            try:
                if medium is not None:
                    await self._add_medium(medium, prompt, param, caller.share)
            except InvalidRequestError as error:
                which = f"at clip or tensor {number} of {len(media)}: " if len(media) > 1 else ""
                raise InvalidRequestError(f"{which}{error}", param) from None
        if not prompt.positions:
            raise InvalidRequestError("the prompt is empty", param=param)
        return prompt

    def _check_allowed(self, media: list[Media], param: str) -> None:
        settings, kinds = self._settings, [medium.kind for medium in media]
        limit = settings.limit_mm_per_prompt
        clips = len(kinds) - kinds.count("prompt_embeds")
        if clips and not self.spec.window_samples:
            raise InvalidRequestError("this model takes no audio", param)
        if clips > limit:
            message = f"the prompt has {clips} clips, and --limit-mm-per-prompt allows {limit}"
            raise InvalidRequestError(message, param)
        if "prompt_embeds" in kinds and not settings.enable_prompt_embeds:
            raise InvalidRequestError("prompt_embeds needs --enable-prompt-embeds", param)
        if "audio_embeds" in kinds and not settings.enable_mm_embeds:
            raise InvalidRequestError("audio_embeds needs --enable-mm-embeds", param)
        if self.spec.cross_attention and kinds != ["audio"]:
            raise InvalidRequestError("this model takes audio, not embeddings", param)

    async def _add_medium(self, medium: Media, prompt: Prompt, param: str, share: Share) -> None:
        if medium.kind != "audio":
            prompt.parts.append(embeddings := await self._embeddings(medium.content))
            share.take(MEDIA_COPIES * len(embeddings.data))
            self._count_rows(prompt, len(embeddings.rows), is_audio=medium.kind == "audio_embeds")
            self.check_fits(prompt, param)
            return
        with await self._recording(medium.content) as recording:
            clip = AudioChunk.whole(recording)  # A long gap between timestamps takes no room in the prompt.
            window, length = self.spec.window_samples, clip.num_samples
            starts = range(0, length, window)
            if not self.spec.cross_attention:
                rows = sum(self.spec.audio_rows(min(window, length - start), False) for start in starts)
                self._count_rows(prompt, rows, is_audio=True)
                self.check_fits(prompt, param)  # Before hours of samples are read into memory.
            elif length > window:
                raise InvalidRequestError(
                    f"this model hears {window / SAMPLE_RATE:g} s at once, not {clip.seconds:g}; "
                    "use transcribe"
                )
            share.take(MEDIA_COPIES * _FLOAT32_BYTES * length)
            fold = self._engine.info.fold
            prompt.parts += await asyncio.to_thread(
                lambda: [Audio(clip.part(a, a + window).samples().tobytes(), fold) for a in starts]
            )
            prompt.warnings += recording.warnings
            self.audio_seconds += recording.duration

    async def _recording(self, content: Any) -> Recording:
        if isinstance(content, MediaUrl):
            async with self._media_loader.open(content) as file:
                return await self._recording(file)
        if isinstance(content, io.IOBase) and content.seekable():
            what = "the clip is larger than the limit of {} bytes"
            self._limits.check("max_upload_bytes", content.seek(0, os.SEEK_END), what)
        return await self._read_audio(content)

    def _count_rows(self, prompt: Prompt, rows: int, *, is_audio: bool) -> None:
        prompt.positions += rows
        if is_audio:
            prompt.audio_positions += rows
            marker = self.model.tokenizer.id_of(self.model.audio_marker or "")
            if marker is not None:
                prompt.token_ids += [marker] * rows

    async def _embeddings(self, content: Any) -> Embeddings:
        if isinstance(content, bytes):
            self._limits.check(
                "max_tensor_bytes", len(content), "the tensor is larger than the limit of {} bytes"
            )
            max_values = self._engine.info.max_model_len * self.spec.hidden_size
            rows = await self._engine.load_tensor(
                content, min(max_values, self._limits.max_tensor_bytes / _FLOAT32_BYTES)
            )
        else:
            # This imports PyTorch, which a caller who holds a tensor has loaded already.
            from stapes.engine.steppers.tensors import embedding_rows

            rows = embedding_rows(content)
        embeddings = Embeddings(rows.tobytes(), rows.shape[1])
        if embeddings.width != self.spec.hidden_size:
            raise InvalidRequestError(
                f"the embeddings have rows of {embeddings.width} values, not {self.spec.hidden_size}"
            )
        if not np.isfinite(embeddings.rows).all():
            raise InvalidRequestError("the embeddings hold NaN or infinity")
        return embeddings


def check_size(prompts: list[Prompt], samples: int, param: str, limits: RequestLimits) -> None:
    """Refuse a request whose samples hold too much media. Each takes its own copy to the engine."""
    size = samples * sum(prompt.media_bytes for prompt in prompts)
    if samples > 1 or len(prompts) > 1:
        what = (
            f"this request's samples would hold {size} bytes of audio and embeddings, and the limit is {{}}"
        )
        limits.check("max_choice_bytes", size, what, "n" if samples > 1 else param)


def check_ids(ids: Sequence[int], vocab_size: int, param: str) -> None:
    """Refuse token ids outside the vocabulary."""
    if ids and max(ids) >= vocab_size:
        raise InvalidRequestError(f"token {max(ids)} is outside the vocabulary of {vocab_size}", param=param)


def _fields_of(given: Any) -> dict[str, Any]:
    """Bring any form of prompt into that of a dictionary in `stapes.inputs`."""
    if isinstance(given, str):
        return {"prompt": given}
    if isinstance(given, list):
        return {"prompt_token_ids": given}
    if not isinstance(given, dict):
        raise InvalidRequestError(
            f"prompt must be text, token ids or a dictionary, not {shown(given)}", "prompt"
        )
    if given.keys() == {"encoder_prompt", "decoder_prompt"}:
        clips = _fields_of(given["encoder_prompt"]).get("multi_modal_data")
        return _fields_of(given["decoder_prompt"]) | {"multi_modal_data": clips}
    known = (
        {"prompt_embeds"} if "prompt_embeds" in given else {"prompt", "prompt_token_ids", "multi_modal_data"}
    )
    if unknown := [key for key in given if key not in known]:
        raise InvalidRequestError(f"this prompt cannot also have {shown(unknown[0])}", param="prompt")
    return given


def _clips_of(data: Any) -> list[Media]:
    """Read a prompt's `multi_modal_data`."""
    if not isinstance(data, dict) or data.keys() - {"audio"}:
        raise InvalidRequestError("multi_modal_data takes only audio", param="multi_modal_data")
    audio = data.get("audio", [])
    # A tensor of two axes or more is a clip's embeddings, as in vLLM; samples come as NumPy arrays or pairs.
    return [
        Media("audio_embeds" if hasattr(clip, "is_floating_point") and clip.ndim > 1 else "audio", clip)
        for clip in (audio if isinstance(audio, list) else [audio])
    ]
