"""Fun-ASR-Nano's entry in the registry, for FunASR's layout and vLLM's, and its transcription prompt."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

from stapes.models.chat import ChatML
from stapes.models.decoder.config import DecoderConfig
from stapes.models.decoder.family import TextFamily
from stapes.models.decoder.speech import ChatTranscription
from stapes.models.files import ModelFiles
from stapes.models.fun_asr.config import FunAsrConfig, encoder_rows, sections_of_vllm_config
from stapes.models.interfaces import PromptContext, Task
from stapes.models.prompt import Audio, Part, Pauses
from stapes.utils.languages import CHINESE_NAMES, language_name

if TYPE_CHECKING:
    from stapes.models.checkpoint import Checkpoint, StoredCheckpoint
    from stapes.models.model import Model
    from stapes.ops.backend import Backend

_DECODER_FOLDER = "Qwen3-0.6B"
# 30 s. Longer windows give the model more context, and cost more in the encoder's attention.
_WINDOW_SAMPLES = 30 * 16000

# The wording that the model was trained on.
_SYSTEM = "You are a helpful assistant."
_CONTEXT = (
    "请结合上下文信息，更加准确地完成语音转写任务。如果没有相关信息，我们会留空。\n\n\n**上下文信息：**\n\n\n"  # noqa: RUF001
)
_HISTORY, _HOTWORDS = "历史转写结果：{}\n", "热词列表：[{}]\n"  # noqa: RUF001
_TRANSCRIBE, _INTO, _VERBATIM, _COLON = "语音转写", "成", "，不进行文本规整", "："  # noqa: RUF001
# The multilingual (MLT) checkpoint knows all of CHINESE_NAMES, and the other only these.
_BASE_LANGUAGES = ("zh", "en", "ja", "yue")
_PAUSE_MARK = b"/sil"


class FunAsrFamily(TextFamily):
    """Fun-ASR-Nano and its multilingual variant. Open one with either of the `from_` methods."""

    audio_marker = "<|AUDIO|>"
    window_samples = _WINDOW_SAMPLES
    overflows_float16 = True

    @classmethod
    def from_funasr_layout(cls, files: ModelFiles) -> Self:
        config = files.read_yaml("config.yaml")
        if config.get("model") != "FunASRNano":
            raise ValueError(f"its config.yaml describes {config.get('model')!r}, not FunASRNano")
        return cls(files, files.subfolder(_DECODER_FOLDER), config)

    @classmethod
    def from_vllm_layout(cls, files: ModelFiles) -> Self:
        """One config.json describes both decoder and encoder. The tensors have FunASR's names."""
        return cls(files, files, sections_of_vllm_config(files.read_json("config.json")))

    def __init__(self, files: ModelFiles, text_files: ModelFiles, config: dict[str, Any]) -> None:
        super().__init__(files, DecoderConfig.from_json(text_files.read_json("config.json")))
        self.text_files = text_files
        self._audio = FunAsrConfig.from_sections(config, self.hidden_size)
        self.configs += (self._audio.encoder, self._audio.adaptor)

    def audio_rows(self, samples: int, fold: bool, pauses: Pauses | None = None) -> int:
        return self._audio.adaptor.output_rows(encoder_rows(samples))

    def chat_format(self) -> ChatML:
        return ChatML(_SYSTEM, "{placeholder}", _TRANSCRIBE + _COLON)

    def sampling_defaults(self) -> dict[str, Any]:
        return {"temperature": 0}  # The settings in its decoder's folder are those of the text model.

    def prompts(self) -> "FunAsrPrompts":
        return FunAsrPrompts(self)

    def checkpoint(self) -> "StoredCheckpoint":
        from stapes.models.checkpoint import SAFETENSORS, StoredCheckpoint  # This imports PyTorch.

        if self.text_files is self.files:  # vLLM's layout
            return StoredCheckpoint(self.files)
        return StoredCheckpoint(self.files, ("model.pt", *SAFETENSORS))

    def build(self, checkpoint: "Checkpoint", ops: "Backend") -> "Model":
        from stapes.models.decoder.model import Decoder
        from stapes.models.fun_asr.ctc import CtcTokenizers, CtcVocabulary
        from stapes.models.fun_asr.encoder import FunAsrEncoder

        tokenizers = None
        # Some copies of the checkpoint declare the CTC head and lack it.
        if self._audio.ctc is not None and checkpoint.has("ctc.ctc_lo.weight"):
            vocabulary = CtcVocabulary(self.files.require("multilingual.tiktoken"))
            tokenizers = CtcTokenizers(vocabulary, self.prompts().token_bytes)
        encoder = FunAsrEncoder(self._audio, checkpoint, ops, tokenizers)
        return Decoder(self.decoder, checkpoint, ops, "llm.model.", "llm.lm_head.", encoder)


class FunAsrPrompts(ChatTranscription):
    """The transcription instruction, in the Chinese wording that the model was trained on."""

    normalises_on_request = True

    def __init__(self, family: FunAsrFamily) -> None:
        super().__init__(family)
        # Only its name tells the two checkpoints apart. One that was renamed may be either.
        title = family.files.title
        self._is_base_checkpoint = "fun-asr-nano" in title.replace("_", "-") and "mlt" not in title

    def check(self, task: Task, languages: Sequence[str]) -> list[str]:
        warnings = super().check(task, languages)
        for code in languages:
            name = language_name(code)
            if code not in CHINESE_NAMES:
                warnings.append(f"no published Fun-ASR-Nano checkpoint was trained on {name}")
            elif self._is_base_checkpoint and code not in _BASE_LANGUAGES:
                warnings.append(f"only the multilingual (MLT) checkpoint was trained on {name}")
        return warnings

    def build(self, audio: Audio, task: Task, languages: Sequence[str], context: PromptContext) -> list[Part]:
        instruction = _CONTEXT if context.preceding or context.hotwords else ""
        if context.preceding:
            instruction += _HISTORY.format(self._preceding_text(context))
        if context.hotwords:
            instruction += _HOTWORDS.format(", ".join(context.hotwords))
        instruction += _TRANSCRIBE
        if languages:
            code = languages[0]
            instruction += _INTO + (CHINESE_NAMES.get(code) or language_name(code) or code)
        if not context.itn:
            instruction += _VERBATIM
        return self._conversation(_SYSTEM, [instruction + _COLON], audio, [])

    def tidy(self, token_bytes: list[bytes]) -> None:
        """Replace the model's mark for a pause, `/sil`, with a space. It may span several tokens."""
        for count in range(1, min(len(_PAUSE_MARK), len(token_bytes)) + 1):
            if (tail := b"".join(token_bytes[-count:])).endswith(_PAUSE_MARK):
                token_bytes[-count:] = [tail.removesuffix(_PAUSE_MARK).rstrip() + b" ", *[b""] * (count - 1)]
                return
