"""Small language models with random weights, made by their upstream classes and saved as published."""

import base64
import json
from functools import partial

import torch
import transformers
import yaml
from safetensors.torch import save_file

from benchmarks.stand_ins import save_tokenizer
from tests.random_parakeet import save_ctc, save_tdt
from tests.random_whisper import favour_text, save_random_whisper

VOCABULARY = 640  # more than the tokenizer has, as in the real models
DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "initializer_range": 0.2,
    "bos_token_id": None,
    "eos_token_id": None,
}
QWEN3 = DECODER | {"head_dim": 48, "tie_word_embeddings": True, "rope_theta": 1e6}
ENCODER = {"d_model": 32, "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 48}


def randomised(build, tokenizer):
    torch.manual_seed(0)
    model = build().eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:  # Biases and norms start as zeros and ones, which would hide mistakes.
            parameter += 0.1 * torch.randn_like(parameter)
        elif "audio" in name or "projector" in name:  # So that the audio sways the text.
            parameter.normal_(0, parameter[0].numel() ** -0.5)
        elif "embed_tokens" in name:  # Or a tied head would only ever repeat the last token.
            parameter.normal_(0, 0.1)
    head = getattr(model, "llm", model).lm_head
    favour_text(head.weight, tokenizer.token_to_id("<|endoftext|>"))
    return model


def save_text(kind, folder, **changes):
    tokenizer = save_tokenizer(folder)
    config = transformers.AutoConfig.for_model(kind, **(QWEN3 if kind == "qwen3" else DECODER) | changes)
    model = randomised(lambda: transformers.AutoModelForCausalLM.from_config(config), tokenizer)
    model.save_pretrained(folder)
    return model


def save_qwen2_audio(folder):
    tokenizer = save_tokenizer(folder)
    marker = tokenizer.token_to_id("<|AUDIO|>")
    config = transformers.Qwen2AudioConfig(
        audio_config=ENCODER, text_config=DECODER | {"model_type": "qwen2"}, audio_token_index=marker
    )
    model = randomised(lambda: transformers.Qwen2AudioForConditionalGeneration(config), tokenizer)
    model.save_pretrained(folder, max_shard_size="500KB")
    return model


def original_qwen3_asr_name(name):
    for new, old in (
        ("model.multi_modal_projector.linear_", "audio_tower.proj"),
        ("model.audio_tower", "audio_tower"),
        ("model.language_model", "model"),
    ):
        name = name.replace(new, old)
    return f"thinker.{name}"


def save_qwen3_asr(folder, *, original):
    tokenizer = save_tokenizer(folder, whole=not original)
    marker = tokenizer.token_to_id("<|audio_pad|>")
    encoder = ENCODER | {
        "downsample_hidden_size": 8,
        "output_dim": 128,
        "n_window": 50,
        "n_window_infer": 800,
    }
    config = transformers.Qwen3ASRConfig(
        audio_config=encoder, text_config=QWEN3 | {"model_type": "qwen3"}, audio_token_id=marker
    )
    model = randomised(lambda: transformers.Qwen3ASRForConditionalGeneration(config), tokenizer)
    if not original:
        model.save_pretrained(folder)
        return model
    text = QWEN3 | {"rope_scaling": {"type": "default", "mrope_section": [8, 8, 8]}}
    nested = {"model_type": "qwen3_asr", "thinker_config": {"audio_config": encoder, "text_config": text}}
    (folder / "config.json").write_text(json.dumps(nested))
    tensors = {original_qwen3_asr_name(name): tensor.clone() for name, tensor in model.state_dict().items()}
    save_file(tensors, folder / "model.safetensors")
    return model


FUN_ASR = {
    "model": "FunASRNano",
    "audio_encoder": "SenseVoiceEncoderSmall",
    "audio_encoder_conf": {
        "output_size": 128,
        "attention_heads": 4,
        "linear_units": 48,
        "num_blocks": 2,
        "tp_blocks": 1,
        "kernel_size": 11,
    },
    "llm_conf": {"llm_dtype": "fp32", "init_param_path": "Qwen3-0.6B"},
    "audio_adaptor": "Transformer",
    "audio_adaptor_conf": {
        "downsample_rate": 1,
        "use_low_frame_rate": True,
        "ffn_dim": 80,
        "llm_dim": 128,
        "n_layer": 2,
    },
    "ctc_decoder": "Transformer",
    "ctc_decoder_conf": {"downsample_rate": 1, "ffn_dim": 48, "llm_dim": 128, "n_layer": 1},
    "ctc_vocab_size": 1935,
    "frontend": "WavFrontend",
    "frontend_conf": {"fs": 16000, "window": "hamming", "n_mels": 80, "lfr_m": 7, "lfr_n": 6, "dither": 0},
    "dataset_conf": {
        "ctc_tokenizer": "SenseVoiceTokenizer",
        "ctc_tokenizer_conf": {"is_multilingual": True, "num_languages": 8749},
    },
}


def build_fun_asr(config, folder):
    from funasr.models.fun_asr_nano.model import FunASRNano

    config = json.loads(json.dumps(config))
    config["llm_conf"] |= {"init_param_path": str(folder / "Qwen3-0.6B"), "llm_dtype": "fp32"}
    config["dataset_conf"]["ctc_tokenizer_conf"]["vocab_path"] = str(folder / "multilingual.tiktoken")
    return FunASRNano(**config, input_size=560)


def save_fun_asr(folder, *, ctc):
    tokenizer = save_tokenizer(folder / "Qwen3-0.6B")
    transformers.Qwen3Config(**QWEN3).save_pretrained(folder / "Qwen3-0.6B")
    (folder / "config.yaml").write_text(yaml.safe_dump(FUN_ASR))
    (folder / "multilingual.tiktoken").write_text(
        "".join(f"{base64.b64encode(bytes([i])).decode()} {i}\n" for i in range(256))
    )
    model = randomised(lambda: build_fun_asr(FUN_ASR, folder), tokenizer)
    state = {
        name: tensor.clone()
        for name, tensor in model.state_dict().items()
        if ctc or not name.startswith("ctc")
    }
    torch.save({"state_dict": state} if ctc else state, folder / "model.pt")
    return model


def save_fun_asr_for_vllm(folder):
    """The weights of "fun-asr", with one config.json and the tokenizer beside them."""
    model = save_fun_asr(folder, ctc=False)
    for path in (folder / "Qwen3-0.6B").iterdir():
        path.rename(folder / path.name)
    config = json.loads((folder / "config.json").read_text()) | {
        "architectures": ["FunASRForConditionalGeneration"],
        "audio_encoder_conf": FUN_ASR["audio_encoder_conf"],
        "audio_adaptor_conf": {"ffn_dim": FUN_ASR["audio_adaptor_conf"]["ffn_dim"]},
    }
    (folder / "config.json").write_text(json.dumps(config))
    save_file(torch.load(folder / "model.pt"), folder / "model.safetensors")
    for name in ("model.pt", "config.yaml", "multilingual.tiktoken"):
        (folder / name).unlink()
    return model


LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SAVERS = {
    "whisper": save_random_whisper,
    "parakeet-tdt": save_tdt,
    "parakeet-ctc": save_ctc,
    "llama": partial(save_text, "llama"),
    "llama3": partial(
        save_text,
        "llama",
        mlp_bias=True,
        attention_bias=True,
        rope_scaling=LLAMA3_ROPE | {"original_max_position_embeddings": 64},
    ),
    "qwen2": partial(save_text, "qwen2"),
    "qwen3": partial(save_text, "qwen3"),
    "qwen2-audio": save_qwen2_audio,
    "qwen3-asr": partial(save_qwen3_asr, original=True),
    "qwen3-asr-hf": partial(save_qwen3_asr, original=False),
    "fun-asr": partial(save_fun_asr, ctc=False),
    "fun-asr-ctc": partial(save_fun_asr, ctc=True),
    "fun-asr-vllm": save_fun_asr_for_vllm,
}
