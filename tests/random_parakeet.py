"""Small Parakeets with random weights, made by transformers, and what transformers decodes with any."""

from itertools import groupby, product

import torch
import transformers
from tokenizers import Tokenizer, decoders, models

PIECES = ["<unk>", *("".join(parts) for parts in product(["\u2581", ""], "bdfklmnpst", "aeiou"))]
BLANK = len(PIECES)
ENCODER = {
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 96,
    "subsampling_conv_channels": 32,
}
ROW_SAMPLES = 1280


def save_tdt(folder):
    """With the settings of parakeet-tdt-0.6b-v3."""
    plain = {"attention_bias": False, "convolution_bias": False, "scale_input": False}
    config = transformers.ParakeetTDTConfig(
        encoder_config=ENCODER | plain | {"num_mel_bins": 128},
        vocab_size=BLANK + 1,
        blank_token_id=BLANK,
        decoder_hidden_size=48,
    )
    model = _randomised(transformers.ParakeetForTDT, config)
    model.joint.head.weight -= model.joint.head.weight.mean(1, keepdim=True)  # Its inputs are all positive.
    model.joint.head.bias[BLANK] = 1
    model.joint.head.bias[BLANK + 1] = -1.5  # Or transformers would stay on one row for ever.
    model.generation_config.update(
        decoder_start_token_id=BLANK, suppress_tokens=[*range(BLANK + 1, BLANK + 6)]
    )
    return _saved(model, folder)


def save_ctc(folder):
    """With the settings of parakeet-ctc-1.1b, which are transformers' defaults."""
    config = transformers.ParakeetCTCConfig(encoder_config=ENCODER, vocab_size=BLANK + 1, pad_token_id=BLANK)
    model = _randomised(transformers.ParakeetForCTC, config)
    model.encoder.layers[-1].norm_out.bias.zero_()
    model.encoder.subsampling.linear.weight -= model.encoder.subsampling.linear.weight.mean(1, keepdim=True)
    model.ctc_head.bias[BLANK] = 1.5
    return _saved(model, folder)


def _randomised(kind, config):
    torch.manual_seed(0)
    model = kind(config).eval().requires_grad_(False)
    for name, values in model.state_dict().items():
        if name.endswith("running_var"):
            values.uniform_(0.5, 2)
        elif values.ndim == 1:  # Biases and norms start as zeros and ones, which would hide mistakes.
            values += 0.1 * torch.randn_like(values)
        elif values.ndim:
            values.normal_(0, (2 if "subsampling" in name else 1) * values[0].numel() ** -0.5)
    return model


def _saved(model, folder):
    model.save_pretrained(folder)
    tokenizer = Tokenizer(models.WordLevel({piece: id for id, piece in enumerate(PIECES)}, "<unk>"))
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.save(str(folder / "tokenizer.json"))
    return model


@torch.inference_mode()
def upstream_tokens(model, samples):
    """Each token with the samples at which it starts and ends."""
    extractor = transformers.ParakeetFeatureExtractor(feature_size=model.config.encoder_config.num_mel_bins)
    inputs = extractor(samples, sampling_rate=16000, return_tensors="pt", return_attention_mask=True)
    num_rows = -(-(len(samples) // 160) // 8)
    if isinstance(model, transformers.ParakeetForCTC):
        best = model(**inputs).logits[0, :num_rows].argmax(1).tolist()
        steps, blank = [(token, len([*run])) for token, run in groupby(best)], model.config.pad_token_id
    else:
        output, blank = model.generate(**inputs), model.config.blank_token_id
        steps = zip(output.sequences[0].tolist(), output.durations[0].tolist(), strict=True)
    tokens, row = [], 0
    for token, duration in steps:
        span = (min(min(at, num_rows) * ROW_SAMPLES, len(samples)) for at in (row, row + duration))
        if token != blank:
            tokens.append((token, tuple(span)))
        row += duration
    return tokens
