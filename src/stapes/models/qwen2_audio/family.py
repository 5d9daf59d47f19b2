"""Qwen2-Audio's entry in the registry, and the transcription prompts of its two variants."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from stapes.models.chat import ChatML
from stapes.models.config import check_heads, read_config
from stapes.models.decoder.config import DecoderConfig
from stapes.models.decoder.family import TextFamily
from stapes.models.decoder.speech import ChatTranscription
from stapes.models.files import ModelFiles
from stapes.models.interfaces import PromptContext, Task, Wrapper
from stapes.models.prompt import Audio, Part, Pauses, Tokens
from stapes.models.qwen2_audio.config import ROW_SAMPLES, EncoderConfig, encoder_rows
from stapes.models.qwen2_audio.wrapper import LanguageTag, LeadIn
from stapes.utils.languages import language_name

if TYPE_CHECKING:
    from stapes.models.checkpoint import Checkpoint
    from stapes.models.model import Model
    from stapes.ops.backend import Backend

_SYSTEM = "You are a helpful assistant."


class Qwen2AudioFamily(TextFamily):
    """The base and Instruct models, which differ only in their weights and prompts."""

    audio_marker = "<|AUDIO|>"

    def __init__(self, files: ModelFiles) -> None:
        config = files.read_json("config.json")
        super().__init__(files, DecoderConfig.from_json(config.get("text_config"), "qwen2"))
        self._encoder = read_config(EncoderConfig, config.get("audio_config"))
        self.configs += (self._encoder,)
        check_heads(self._encoder.d_model, self._encoder.encoder_attention_heads)
        self.window_samples = self._encoder.max_source_positions * ROW_SAMPLES

    def audio_rows(self, samples: int, fold: bool, pauses: Pauses | None = None) -> int:
        return encoder_rows(samples) // 2

    def chat_format(self) -> ChatML:
        return ChatML(_SYSTEM, "Audio {number}: <|audio_bos|>{placeholder}<|audio_eos|>\n")

    def prompts(self) -> "InstructPrompts | BasePrompts":
        return InstructPrompts(self) if self._follows_instructions() else BasePrompts(self)

    def prompt_key(self) -> list[Any]:
        return [*super().prompt_key(), self._follows_instructions()]

    def _follows_instructions(self) -> bool:
        """Whether this is the Instruct model. Both variants have one architecture, so the name decides."""
        title = self.files.title
        if "instruct" in title:
            return True
        if title == "qwen2-audio-7b":
            return False
        if self._generation.get("chat_format") == "chatml":
            return True
        if (ends := self._generation.get("eos_token_id")) is not None:
            return self.tokenizer.id_of("<|im_end|>") in (ends if isinstance(ends, list) else [ends])
        if self.tokenizer.config.get("chat_template"):
            return True
        return self.files.find("chat_template.jinja", "chat_template.json") is not None

    def build(self, checkpoint: "Checkpoint", ops: "Backend") -> "Model":
        # These import PyTorch.
        from stapes.models.decoder.model import Decoder
        from stapes.models.qwen2_audio.encoder import Qwen2AudioEncoder

        encoder = Qwen2AudioEncoder(self._encoder, self.hidden_size, checkpoint, ops)
        return Decoder(
            self.decoder, checkpoint, ops, "language_model.model.", "language_model.lm_head.", encoder
        )


class InstructPrompts(ChatTranscription):
    """The Instruct model's prompt. It has no transcription mode, so it is asked in words."""

    translates = True
    wrapper: Wrapper | None = LeadIn()

    def build(self, audio: Audio, task: Task, languages: Sequence[str], context: PromptContext) -> list[Part]:
        speech = f"{language_name(languages[0])} speech" if languages else "speech"
        sentences = []
        if context.hotwords:
            sentences.append(f"These terms may occur: {', '.join(context.hotwords)}.")
        if context.preceding:
            sentences.append(f"The text before it is: {self._preceding_text(context)}\n")
        if task == "translate":
            sentences.append(f"Translate the {speech} into English. Reply with the translation only.")
        else:
            sentences.append(f"Transcribe the {speech} word for word. Reply with the transcript only.")
        opening, closing = self._special("<|audio_bos|>"), self._special("<|audio_eos|>")
        return self._conversation(
            _SYSTEM, ["Audio 1: ", opening], audio, [closing, "\n" + " ".join(sentences)]
        )


class BasePrompts(ChatTranscription):
    """The base model's prompt. It has no chat form, so it gets those with which its authors evaluate it."""

    translates = True
    wrapper: Wrapper | None = LanguageTag()

    def build(self, audio: Audio, task: Task, languages: Sequence[str], context: PromptContext) -> list[Part]:
        # Those prompts have no place for context, so it goes before them and leaves them as they are.
        lines = [", ".join(context.hotwords), self._preceding_text(context)]
        preamble = "".join(f"{line}\n" for line in lines if line)
        action = "translate the speech into English" if task == "translate" else "recognize the speech"
        instruction = f"<|audio_eos|>Detect the language and {action}:"
        if languages:  # Otherwise the model writes the tag itself.
            instruction += f" <|{languages[0]}|>"
        return [
            self._tokens(preamble, self._special("<|audio_bos|>")),
            audio,
            Tokens(tuple(self._tokenizer.encode(instruction, add_special_tokens=False))),
        ]
