"""Fun-ASR-Nano's config, in FunASR's layout and in vLLM's, and its prompts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from stapes.models.chat import ChatML
from stapes.models.config import check_heads, read_config
from stapes.models.decoder.config import DecoderConfig
from stapes.models.decoder.family import TextFamily
from stapes.models.decoder.speech import ChatTranscription
from stapes.models.files import ModelFiles
from stapes.models.interfaces import PromptContext, Task
from stapes.models.prompt import Audio, Part
from stapes.utils.languages import CHINESE_NAMES, language_name

if TYPE_CHECKING:
    from stapes.models.checkpoint import Checkpoint, StoredCheckpoint
    from stapes.models.model import Model
    from stapes.ops.backend import Backend

FRAME_SAMPLES, HOP_SAMPLES = 400, 160
BINS, STACKED_FRAMES, FRAMES_PER_ROW = 80, 7, 6
_FRONT_END = {"fs": 16000, "window": "hamming", "n_mels": BINS, "frame_length": 25, "frame_shift": 10}
_FRONT_END |= {"lfr_m": STACKED_FRAMES, "lfr_n": FRAMES_PER_ROW, "cmvn_file": None}
_DECODER_FOLDER = "Qwen3-0.6B"
# A config in vLLM's layout need not give these, since they are the same in every published checkpoint.
_PUBLISHED: dict[str, dict[str, Any]] = {
    "audio_encoder_conf": {
        "output_size": 512,
        "attention_heads": 4,
        "linear_units": 2048,
        "num_blocks": 50,
        "tp_blocks": 20,
    },
    "audio_adaptor_conf": {"use_low_frame_rate": True},
}

# The wording that the model was trained on.
_SYSTEM = "You are a helpful assistant."
_CONTEXT = (
    "请结合上下文信息，更加准确地完成语音转写任务。如果没有相关信息，我们会留空。\n\n\n**上下文信息：**\n\n\n"  # noqa: RUF001
)
_HISTORY, _HOTWORDS = "历史转写结果：{}\n", "热词列表：[{}]\n"  # noqa: RUF001
_TRANSCRIBE, _INTO, _VERBATIM, _COLON = "语音转写", "成", "，不进行文本规整", "："  # noqa: RUF001
# The multilingual (MLT) checkpoint knows all of CHINESE_NAMES, and the other only these.
_FIRST_LANGUAGES = ("zh", "en", "ja", "yue")
_SILENCE = b"/sil"


@dataclass(frozen=True)
class EncoderConfig:
    output_size: int
    attention_heads: int
    linear_units: int
    num_blocks: int
    tp_blocks: int
    kernel_size: int = 11


@dataclass(frozen=True)
class AdaptorConfig:
    ffn_dim: int = 2048
    n_layer: int = 2
    attention_heads: int = 8
    use_low_frame_rate: bool = False

    def kept(self, rows: int) -> int:
        """The adaptor learned to gather a clip into its first rows; nothing is pooled."""
        return -(-rows // 8) if self.use_low_frame_rate else rows


def encoder_rows(samples: int) -> int:
    return -(-(1 + max(samples - FRAME_SAMPLES, 0) // HOP_SAMPLES) // FRAMES_PER_ROW)


class FunAsrFamily(TextFamily):
    audio_marker = "<|AUDIO|>"
    window_samples = 30 * 16000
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
        config = files.read_json("config.json")
        sections = {name: usual | dict(config.get(name) or {}) for name, usual in _PUBLISHED.items()}
        return cls(files, files, sections)

    def __init__(self, files: ModelFiles, text_files: ModelFiles, config: dict[str, Any]) -> None:
        super().__init__(files, DecoderConfig.from_json(text_files.read_json("config.json")))
        self.text_files = text_files
        self.encoder = read_config(EncoderConfig, config.get("audio_encoder_conf"))
        self.adaptor = read_config(AdaptorConfig, config.get("audio_adaptor_conf"))
        self.configs += (self.encoder, self.adaptor)
        self.ctc = (
            read_config(AdaptorConfig, config.get("ctc_decoder_conf")) if config.get("ctc_decoder") else None
        )
        self.ctc_classes: int = config.get("ctc_vocab_size", 60515)
        check_heads(self.encoder.output_size, self.encoder.attention_heads, "output_size")
        check_heads(self.hidden_size, self.adaptor.attention_heads, "hidden_size")
        _expect(config, "frontend_conf", _FRONT_END)
        _expect(config, "audio_encoder_conf", {"sanm_shfit": 0, "normalize_before": True})
        _expect(config, "audio_adaptor_conf", {"downsample_rate": 1})
        _expect(config, "llm_conf", {"use_lora": False})

    def audio_rows(self, samples: int, fold: bool) -> int:
        return self.adaptor.kept(encoder_rows(samples))

    def chat_format(self) -> ChatML:
        return ChatML(_SYSTEM, "{place}", _TRANSCRIBE + _COLON)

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
        from stapes.models.fun_asr.encoder import FunAsrEncoder

        encoder = FunAsrEncoder(self, checkpoint, ops)
        return Decoder(self.decoder, checkpoint, ops, "llm.model.", "llm.lm_head.", encoder)


def _expect(config: dict[str, Any], section: str, wanted: dict[str, Any]) -> None:
    for name, value in wanted.items():
        if (found := (config.get(section) or {}).get(name, value)) != value:
            raise ValueError(f"{section}.{name} is {found!r}, and only {value!r} is supported")


class FunAsrPrompts(ChatTranscription):
    normalises_on_request = True

    def __init__(self, family: FunAsrFamily) -> None:
        super().__init__(family)
        # Only its name tells the two checkpoints apart. One that was renamed may be either.
        title = family.files.title
        self._knows_few_languages = "fun-asr-nano" in title.replace("_", "-") and "mlt" not in title

    def check(self, task: Task, languages: Sequence[str]) -> list[str]:
        warnings = super().check(task, languages)
        for code in languages:
            name = language_name(code)
            if code not in CHINESE_NAMES:
                warnings.append(f"no published Fun-ASR-Nano checkpoint was trained on {name}")
            elif self._knows_few_languages and code not in _FIRST_LANGUAGES:
                warnings.append(f"only the multilingual (MLT) checkpoint was trained on {name}")
        return warnings

    def build(self, audio: Audio, task: Task, languages: Sequence[str], hints: PromptContext) -> list[Part]:
        instruction = _CONTEXT if hints.preceding or hints.terms else ""
        if hints.preceding:
            instruction += _HISTORY.format(self._preceding_text(hints))
        if hints.terms:
            instruction += _HOTWORDS.format(", ".join(hints.terms))
        instruction += _TRANSCRIBE
        if languages:
            code = languages[0]
            instruction += _INTO + (CHINESE_NAMES.get(code) or language_name(code) or code)
        if not hints.itn:
            instruction += _VERBATIM
        return self._conversation(_SYSTEM, [instruction + _COLON], audio, [])

    def tidy(self, token_bytes: list[bytes]) -> None:
        """Its mark for a pause becomes a space."""
        for count in range(1, min(len(_SILENCE), len(token_bytes)) + 1):
            if (tail := b"".join(token_bytes[-count:])).endswith(_SILENCE):
                token_bytes[-count:] = [tail.removesuffix(_SILENCE).rstrip() + b" ", *[b""] * (count - 1)]
                return
