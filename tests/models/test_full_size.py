"""The published configs ask for the published tensors, by name and shape. No weights are made."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
import yaml

from stapes.models.files import ModelFiles
from stapes.models.registry import open_family
from stapes.ops.backend import Precision
from stapes.ops.group import SINGLE_RANK
from tests.random_llms import build_fun_asr, original_qwen3_asr_name
from tests.shared_speech import SPEECH

LAYOUTS = SPEECH.parent / "reference" / "model-layouts"
pytestmark = pytest.mark.skipif(not LAYOUTS.is_dir(), reason="needs the published configs in ../shared")


class Recorder:
    """A checkpoint that notes what is asked of it, and a back end that only asks."""

    device, group, precision = torch.device("meta"), SINGLE_RANK, Precision()

    def __init__(self):
        self.asked = {}

    def get(self, name, *shape):
        self.asked[name] = shape
        return torch.empty(shape, device="meta")

    def has(self, name):
        return True

    def linear(self, load, key=""):
        load()

    embedding = linear


def tensors_asked_for(folder):
    recorder = Recorder()
    open_family(ModelFiles(str(folder))).build(recorder, recorder)
    return recorder.asked


def shapes(build, rename=lambda name: name):
    with torch.device("meta"):
        return {rename(name): tuple(tensor.shape) for name, tensor in build().state_dict().items()}


def published(path: Path, folder):
    shutil.copy(path, folder / "config.json")
    return json.loads(path.read_text())


def test_qwen2_audio(tmp_path):
    def rename(name):
        name = name.removeprefix("model.").replace("language_model.", "language_model.model.")
        return name.replace("lm_head", "language_model.lm_head")

    config = transformers.Qwen2AudioConfig(
        **published(LAYOUTS / "qwen2-audio" / "config.reconstructed.json", tmp_path)
    )
    assert tensors_asked_for(tmp_path) == shapes(
        lambda: transformers.Qwen2AudioForConditionalGeneration(config), rename
    )


@pytest.mark.parametrize(("size", "count"), [("0.6B", 612), ("1.7B", 708), ("1.7B-hf", 708)])
def test_qwen3_asr(tmp_path, size, count):
    content = published(LAYOUTS / "qwen3-asr" / f"config.{size}.reconstructed.json", tmp_path)
    sections = content.get("thinker_config", content)
    del sections["audio_config"]["model_type"]
    config = transformers.Qwen3ASRConfig(
        audio_config=sections["audio_config"], text_config=sections["text_config"]
    )
    rename = str if size.endswith("hf") else original_qwen3_asr_name
    wanted = shapes(lambda: transformers.Qwen3ASRForConditionalGeneration(config), rename)
    assert len(wanted) == count
    del wanted[rename("lm_head.weight")]  # a copy of the embeddings
    assert tensors_asked_for(tmp_path) == wanted


def test_fun_asr(saved, tmp_path):
    folder = shutil.copytree(saved("fun-asr")[0], tmp_path / "model")
    shutil.copy(LAYOUTS / "fun-asr-nano" / "config.reconstructed.yaml", folder / "config.yaml")
    decoder = json.loads((LAYOUTS / "qwen3-asr" / "config.0.6B.reconstructed.json").read_text())[
        "thinker_config"
    ]["text_config"]
    (folder / "Qwen3-0.6B" / "config.json").write_text(json.dumps(decoder | {"rope_scaling": None}))
    wanted = shapes(lambda: build_fun_asr(yaml.safe_load((folder / "config.yaml").read_text()), folder))
    assert len(wanted) == 914 + 36 + 311 + 84 + 2
    del wanted["llm.lm_head.weight"]  # a copy of the embeddings
    assert tensors_asked_for(folder) == wanted
