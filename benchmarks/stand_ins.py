"""Folders with the configs of the audio language models at full size, a small tokenizer and no weights."""

import json
from pathlib import Path

import yaml
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from stapes.models.qwen3_asr.config import LANGUAGES
from stapes.models.text_tokenizer import QWEN_PIECES

_SPECIALS = (
    "endoftext",
    "im_start",
    "im_end",
    "AUDIO",
    "audio_bos",
    "audio_eos",
    "audio_start",
    "audio_end",
    "audio_pad",
)
_CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{{ opening }}{% endif %}"
)
_CHAT = "<|im_start|>system\n{}<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
PROMPTS = {
    "qwen3-asr": _CHAT.format("", "<|audio_start|><|audio_pad|><|audio_end|>"),
    "fun-asr": _CHAT.format("You are a helpful assistant.", "语音转写\uff1a<|AUDIO|>"),
}
_QWEN3 = {
    "model_type": "qwen3",
    "architectures": ["Qwen3ForCausalLM"],
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "rope_theta": 1000000,
    "tie_word_embeddings": True,
}
_QWEN3_ASR_ENCODER = {
    "d_model": 896,
    "encoder_layers": 18,
    "encoder_attention_heads": 14,
    "encoder_ffn_dim": 3584,
    "n_window": 50,
    "n_window_infer": 800,
    "output_dim": 1024,
}
_FUN_ASR = {
    "model": "FunASRNano",
    "audio_encoder": "SenseVoiceEncoderSmall",
    "audio_encoder_conf": {
        "output_size": 512,
        "attention_heads": 4,
        "linear_units": 2048,
        "num_blocks": 50,
        "tp_blocks": 20,
    },
    "audio_adaptor": "Transformer",
    "audio_adaptor_conf": {"downsample_rate": 1, "use_low_frame_rate": True, "ffn_dim": 2048, "n_layer": 2},
    "frontend_conf": {"lfr_m": 7, "lfr_n": 6, "dither": 0},
}


def save_tokenizer(folder: Path, *, whole: bool = True) -> Tokenizer:
    """Like Qwen's, it has a token for each word of a prompt. Without `whole` there is no tokenizer.json."""
    tokenizer = Tokenizer(models.BPE())
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(QWEN_PIECES), "isolated"), to_bytes]
    )
    tokenizer.decoder = decoders.ByteLevel()
    texts = [
        " None " + " ".join(LANGUAGES),
        "system",
        "user",
        "assistant",
        "You are a helpful assistant.",
        "语音",
        "转",
        "写",
    ]
    trainer = trainers.BpeTrainer(vocab_size=600, initial_alphabet=to_bytes.alphabet(), show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.model.save(str(folder))
    tokenizer.add_special_tokens([f"<|{name}|>" for name in _SPECIALS])
    tokenizer.add_tokens(["<asr_text>"])
    if whole:
        tokenizer.save(str(folder / "tokenizer.json"))
    added = tokenizer.get_added_tokens_decoder().items()
    config = {
        "tokenizer_class": "Qwen2Tokenizer",
        "added_tokens_decoder": {
            id: {"content": token.content, "special": token.special} for id, token in added
        },
        "eos_token": "<|im_end|>",
        "audio_token": "<|audio_pad|>",
        "audio_bos_token": "<|audio_start|>",
        "audio_eos_token": "<|audio_end|>",
        "chat_template": _CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return tokenizer


def save_stand_in(model: str, folder: Path) -> None:
    if model == "fun-asr":
        save_tokenizer(folder / "Qwen3-0.6B")
        (folder / "Qwen3-0.6B" / "config.json").write_text(json.dumps(_QWEN3))
        (folder / "config.yaml").write_text(yaml.safe_dump(_FUN_ASR))
        return
    config = {
        "model_type": "qwen3_asr",
        "architectures": ["Qwen3ASRForConditionalGeneration"],
        "audio_token_id": save_tokenizer(folder).token_to_id("<|audio_pad|>"),
        "audio_config": _QWEN3_ASR_ENCODER,
        "text_config": _QWEN3,
    }
    (folder / "config.json").write_text(json.dumps(config))
    features = {"feature_extractor_type": "Qwen3ASRFeatureExtractor", "processor_class": "Qwen3ASRProcessor"}
    (folder / "preprocessor_config.json").write_text(json.dumps(features))
