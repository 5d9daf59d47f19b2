"""Every published shape and layout, on random weights, against transformers."""

import json

import numpy as np
import pytest
import torch
from transformers import WhisperFeatureExtractor

from stapes import LLM, InvalidRequestError
from stapes.models.files import ModelFiles
from stapes.models.mel import LogMel
from stapes.models.registry import open_family
from stapes.ops.backend import Precision
from stapes.ops.reference import ReferenceBackend
from stapes.ops.select import make_backend
from tests.models.forced import forced_logits
from tests.random_whisper import ID, save_random_whisper
from tests.spoken import DOOR, long_speech, samples_of

TOKENS = [ID["startoftranscript"], *range(70)]
CLIPS = [samples_of(DOOR), long_speech(2)[:480000]]


def wide(width, **more):
    heads = dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], width // 64)
    inner = dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim"], 4 * width)
    return {
        "d_model": width,
        "encoder_layers": 1,
        "decoder_layers": 1,
        "init_std": 0.02,
        **heads,
        **inner,
        **more,
    }


SHAPES = {
    "plain": {},
    "distilled": {"encoder_layers": 4, "decoder_layers": 1},
    "sharded": {"shard": "200KB"},
    "float16": {"dtype": torch.float16},
    "bfloat16": {"dtype": torch.bfloat16},
    "untied": {"tie_word_embeddings": False},
    "medium's width": wide(1024),
    "large-v3's width and mel bins": wide(1280, num_mel_bins=128),
}


def features(samples, bins):
    extract = WhisperFeatureExtractor(feature_size=bins)
    return extract(samples, sampling_rate=16000, return_tensors="pt").input_features


def reference_logits(model):
    mel = features(CLIPS, model.config.num_mel_bins)
    return model(mel, decoder_input_ids=torch.tensor([TOKENS] * len(CLIPS))).logits


@pytest.mark.parametrize("shape", SHAPES)
def test_logits_match_transformers(tmp_path, shape):
    wanted = reference_logits(save_random_whisper(tmp_path, **SHAPES[shape]))
    assert (tmp_path / "model.safetensors.index.json").exists() == (shape == "sharded")
    exact = forced_logits(tmp_path, make_backend(Precision()), CLIPS, TOKENS)
    torch.testing.assert_close(exact, wanted, atol=2e-4, rtol=0)
    fast = forced_logits(
        tmp_path, make_backend(Precision(torch.float16, int8=True)), CLIPS, TOKENS, fold=True
    )
    # Each int8 product adds about 2% of independent noise, and some twenty lie in series.
    assert (fast - wanted).norm() / wanted.norm() < 0.09


@pytest.fixture(scope="module")
def plain(saved):
    """The usual random Whisper's folder, and its logits in transformers."""
    folder, model = saved("whisper")
    return folder, reference_logits(model)


@pytest.mark.parametrize("make", [make_backend, ReferenceBackend])
@pytest.mark.parametrize(
    ("dtype", "error"), [(torch.float32, 1e-5), (torch.float16, 3e-3), (torch.bfloat16, 3e-2)]
)
@pytest.mark.parametrize("narrow_products", [False, True])
def test_each_precision_on_each_back_end(plain, monkeypatch, make, dtype, error, narrow_products):
    monkeypatch.setattr("stapes.ops.devices.multiplies_natively", lambda _: narrow_products)
    folder, wanted = plain
    found = forced_logits(folder, make(Precision(dtype)), CLIPS, TOKENS)
    assert (found - wanted).norm() / wanted.norm() < error


def test_a_pickled_checkpoint_with_the_older_tokenizer_files(tmp_path):
    model = save_random_whisper(tmp_path)
    with LLM(tmp_path, dtype="float32", fold="off") as llm:
        wanted = llm.transcribe(DOOR.path, max_completion_tokens=20, prompt="hello")

    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    vocabulary = json.loads((tmp_path / "tokenizer.json").read_text())["model"]["vocab"]
    (tmp_path / "vocab.json").write_text(json.dumps(vocabulary))
    (tmp_path / "merges.txt").write_text("#version: 0.2\n")
    (tmp_path / "added_tokens.json").write_text(json.dumps({f"<|{name}|>": i for name, i in ID.items()}))
    for name in ("model.safetensors", "tokenizer.json"):
        (tmp_path / name).unlink()
    with LLM(tmp_path, dtype="float32", fold="off") as llm:
        assert llm.transcribe(DOOR.path, max_completion_tokens=20, prompt="hello") == wanted


def test_an_english_only_model(tmp_path):
    model = save_random_whisper(tmp_path, multilingual=False)
    with LLM(tmp_path, dtype="float32", fold="off") as llm:
        found = llm.transcribe(DOOR.path, max_completion_tokens=8)
        with pytest.raises(InvalidRequestError, match="no language 'de'; it knows en"):
            llm.transcribe(DOOR.path, language="de")
        with pytest.raises(InvalidRequestError, match="cannot translate"):
            llm.transcribe(DOOR.path, task="translate")
    tokens = torch.tensor([[ID["startoftranscript"], ID["notimestamps"], *found.tokens[:-1]]])
    assert (
        model(features(CLIPS[0], 80), decoder_input_ids=tokens).logits[0, 1:].argmax(1).tolist()
        == found.tokens
    )
    assert (found.language, found.prompt_tokens) == ("en", 2)


def test_translating_with_a_pruned_decoder_carries_a_warning(tmp_path):
    save_random_whisper(tmp_path, **SHAPES["distilled"])
    with LLM(tmp_path, dtype="float32", fold="off") as llm:
        result = llm.transcribe(DOOR.path, task="translate", max_completion_tokens=1)
    assert "not trained to translate" in result.warnings[0]


@pytest.mark.parametrize("bins", [80, 128])
@pytest.mark.parametrize("length", [1, 159, 16000, 479300, 479999, 480000])
def test_features_match_transformers(bins, length):
    samples = np.random.default_rng(0).uniform(-1, 1, length).astype(np.float32)
    found = LogMel(bins, make_backend(Precision())).padded(samples, 480000)
    torch.testing.assert_close(found, features(samples, bins)[0].T, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("layers", "int8", "shapes"), [(32, True, [(64, 64), (64, 96)]), (24, True, []), (32, False, [])]
)
def test_only_a_large_encoder_in_int8_keeps_its_first_outputs_in_float32(tmp_path, layers, int8, shapes):
    save_random_whisper(tmp_path, encoder_layers=layers)
    kept = []

    class Recording(ReferenceBackend):
        def linear(self, load, key=""):
            if (weights := load()).keep_float32 and weights.bias is not None and not weights.activation:
                kept.append((tuple(weights.weight.shape), key))

    family = open_family(ModelFiles(str(tmp_path)))
    family.build(family.checkpoint(), Recording(Precision(torch.float16, int8)))
    # With a key, an int8 copy in the weight cache would take its place.
    assert kept == [(shape, "") for shape in shapes]
