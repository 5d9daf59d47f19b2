import json
import shutil

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

from stapes import LLM, InvalidRequestError, StartupError
from stapes.config.engine_args import make_settings
from stapes.models.checkpoint import StoredCheckpoint
from stapes.models.files import ModelFiles
from stapes.models.registry import open_model
from stapes.models.tokenizer import ByteTokenizer
from tests.models.folders import edit_json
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
    with LLM("tiny") as llm:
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


def edit_config(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


def cut_short(name):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:-100])


DAMAGE = {
    "is of type 'bert'": edit_config(model_type="bert"),
    "is a FireRedASR2ForConditionalGeneration": edit_config(
        model_type="qwen2", architectures=["FireRedASR2ForConditionalGeneration"]
    ),
    "cannot be run: encoder_layers is True": edit_config(encoder_layers=True),
    "cannot be run: d_model is 'wide'": edit_config(d_model="wide"),
    r"fc1.weight is \(96, 64\), but the config implies \(128, 64\)": edit_config(encoder_ffn_dim=128),
    "no tensor named model.encoder.layers.2": edit_config(encoder_layers=3),
    "config.json of .* cannot be read": cut_short("config.json"),
    "tokenizer.json of .* cannot be read": cut_short("tokenizer.json"),
    "model.safetensors cannot be read": cut_short("model.safetensors"),
    "has no model.safetensors or": lambda folder: (folder / "model.safetensors").unlink(),
}


@pytest.fixture
def folder(saved, tmp_path):
    """A copy of the random Whisper, to be changed."""
    return shutil.copytree(saved("whisper")[0], tmp_path / "model")


@pytest.mark.parametrize("complaint", DAMAGE)
def test_a_damaged_folder_names_the_fault(folder, complaint):
    DAMAGE[complaint](folder)
    with pytest.raises(StartupError, match=complaint):
        LLM(folder)


def test_weights_that_give_nan_fail_at_start_up(folder):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors["model.encoder.conv1.bias"][0] = torch.nan
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(StartupError, match=r"first inference failed.*not finite"):
        LLM(folder, quantization="int8", fold="on")


def test_dummy_weights_need_no_weight_file(folder):
    (folder / "model.safetensors").unlink()
    with LLM(folder, load_format="dummy") as llm:
        assert len(llm.transcribe(DOOR.path, max_completion_tokens=5).tokens) == 5


@pytest.fixture
def no_unpickling(monkeypatch):
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("a pickle was loaded"))


@pytest.fixture
def pickled(folder):
    """A Whisper that has only pytorch_model.bin."""
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    return folder


def test_load_format_safetensors_loads_no_pickled_weights(saved, pickled, no_unpickling):
    for folder in (pickled, saved("fun-asr")[0]):
        with pytest.raises(StartupError, match="--load-format safetensors allows no other"):
            LLM(folder, load_format="safetensors")
    index = {"weight_map": {"any": "pytorch_model.bin"}}
    (pickled / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(StartupError, match=r"pytorch_model\.bin cannot be read"):
        LLM(pickled, load_format="safetensors")


def test_load_format_safetensors_loads_no_pickled_voice_model(saved, no_unpickling):
    with (
        LLM(saved("whisper")[0], load_format="safetensors", dtype="float32", fold="off") as llm,
        pytest.raises(InvalidRequestError, match=r"voice model .* --load-format safetensors"),
    ):
        llm.transcribe(DOOR.path, spk=True)


def test_the_load_format_chooses_between_two_kinds_of_weights(saved, pickled):
    def chosen(load_format, folder=pickled):
        _, family = open_model(make_settings(model=folder, load_format=load_format))
        return family.checkpoint().states[0].path.name

    assert chosen("auto") == chosen("hf") == "pytorch_model.bin"
    shutil.copy(saved("whisper")[0] / "model.safetensors", pickled)
    assert chosen("auto") == chosen("hf") == chosen("safetensors") == "model.safetensors"
    assert chosen("pt") == "pytorch_model.bin"
    with pytest.raises(StartupError, match="--load-format pt allows no other"):
        chosen("pt", saved("whisper")[0])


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
