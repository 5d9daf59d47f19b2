"""Small Whispers with random weights, saved by transformers in the published layout."""

import json

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import WhisperConfig, WhisperForConditionalGeneration

SPECIALS = [
    *("endoftext", "startoftranscript", "en", "de", "zh"),
    *("translate", "transcribe", "startofprev", "nospeech", "notimestamps"),
]
ID = {name: 256 + i for i, name in enumerate(SPECIALS)}


def favour_text(embeddings, first_special):
    """Shrinks the rows of the tokens that give no text, stop tokens among them.

    Whatever the weights, greedy decoding then writes text until its limit, so no test needs luck for that.
    """
    embeddings[first_special:] *= 0.25


def save_random_whisper(folder, *, multilingual=True, shard="1GB", dtype=torch.float32, **shape):
    sizes = {
        "vocab_size": 300,
        "d_model": 64,
        "encoder_layers": 2,
        "decoder_layers": 2,
        "encoder_attention_heads": 2,
        "decoder_attention_heads": 2,
        "encoder_ffn_dim": 96,
        "decoder_ffn_dim": 160,
        "init_std": 0.1,
    }
    ends = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], ID["endoftext"])
    config = WhisperConfig(**sizes | shape, **ends, decoder_start_token_id=257, begin_suppress_tokens=None)
    torch.manual_seed(0)
    model = WhisperForConditionalGeneration(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # Biases and norms start as zeros and ones, which would hide mistakes.
            parameter += 0.1 * torch.randn_like(parameter)
    favour_text(model.proj_out.weight, ID["endoftext"])
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    (folder / "generation_config.json").write_text(json.dumps({"is_multilingual": multilingual}))

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    tokenizer.add_special_tokens([f"<|{name}|>" for name in SPECIALS])
    tokenizer.save(str(folder / "tokenizer.json"))
    return model.float()
