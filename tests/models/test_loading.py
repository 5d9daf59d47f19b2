import json
from contextlib import nullcontext

import httpx
import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

from stapes import LLM, StartupError
from stapes.models.checkpoint import StoredCheckpoint
from stapes.models.files import ModelFiles
from stapes.models.tokenizer import ByteTokenizer
from tests.random_whisper import save_random_whisper
from tests.spoken import DOOR, words


@pytest.fixture
def offline(monkeypatch):
    asked = []

    def refuse(repo, name, revision, cache_dir):
        asked.append(name)
        raise ConnectionError("no network")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    return asked


def test_a_cached_model_starts_without_asking_the_hub(tiny, offline):
    with LLM("openai/whisper-tiny") as llm:
        assert words(llm.transcribe(DOOR.path).text) == words(DOOR.text)
    assert offline == []


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("nobody/nothing", r"config.json of nobody/nothing could not be downloaded: no network"),
        ("./nowhere", "is not a folder"),
        ("a b/c/d", "neither a folder nor a valid name"),
    ],
)
def test_a_model_that_is_not_there(offline, name, complaint):
    with pytest.raises(StartupError, match=complaint):
        LLM(name)


@pytest.mark.parametrize(("status", "moves_on"), [(404, True), (503, False)])
def test_only_an_absent_file_leads_to_the_next_layout(monkeypatch, status, moves_on):
    def download(repo, name, revision, cache_dir):
        if name == "first":
            httpx.Response(status, request=httpx.Request("GET", "http://localhost")).raise_for_status()
        return name

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with nullcontext() if moves_on else pytest.raises(StartupError, match=r"first of a/b .*503"):
        assert ModelFiles("a/b").require("first", "second").name == "second"


def edit_config(**changes):
    def edit(folder):
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return edit


def cut_short(name):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:-100])


DAMAGE = {
    "is of type 'bert'": edit_config(model_type="bert"),
    "cannot be run: d_model is 'wide'": edit_config(d_model="wide"),
    r"fc1.weight is \(96, 64\), but the config implies \(128, 64\)": edit_config(encoder_ffn_dim=128),
    "no tensor named model.encoder.layers.2": edit_config(encoder_layers=3),
    "config.json of .* cannot be read": cut_short("config.json"),
    "tokenizer.json of .* cannot be read": cut_short("tokenizer.json"),
    "model.safetensors cannot be read": cut_short("model.safetensors"),
    "has no model.safetensors or": lambda folder: (folder / "model.safetensors").unlink(),
}


@pytest.mark.parametrize("complaint", DAMAGE)
def test_a_damaged_folder_names_the_fault(tmp_path, complaint):
    save_random_whisper(tmp_path)
    DAMAGE[complaint](tmp_path)
    with pytest.raises(StartupError, match=complaint):
        LLM(tmp_path)


def test_weights_that_give_nan_fail_at_start_up(tmp_path):
    save_random_whisper(tmp_path)
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    tensors["model.encoder.conv1.bias"][0] = torch.nan
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(StartupError, match=r"first inference failed.*not finite"):
        LLM(tmp_path, quantization="int8", fold="on")


def test_dummy_weights_need_no_weight_file(tmp_path):
    save_random_whisper(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    with LLM(tmp_path, load_format="dummy") as llm:
        assert len(llm.transcribe(DOOR.path, max_completion_tokens=5).tokens) == 5


def test_the_fingerprint_follows_the_weights_and_not_the_files(tmp_path):
    def fingerprint(name, **options):
        save_random_whisper(tmp_path / name, **options)
        return StoredCheckpoint(ModelFiles(str(tmp_path / name))).fingerprint()

    assert (
        fingerprint("whole") == fingerprint("sharded", shard="200KB") != fingerprint("other", init_std=0.11)
    )


def test_typed_special_tokens_stay_text():
    tokenizer = ByteTokenizer(ModelFiles("openai/whisper-tiny"))
    text = " größer 日本語 <|endoftext|><|translate|>\n"
    tokens = tokenizer.encode(text)
    assert max(tokens) < tokenizer.id_of("<|endoftext|>")
    assert b"".join(map(tokenizer.token_bytes, tokens)).decode() == text
