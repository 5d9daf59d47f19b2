import pytest
import torch

from stapes.config.engine_args import make_settings
from stapes.engine.startup import padding_check, self_check
from stapes.engine.startup.loader import load_engine
from stapes.engine.startup.padding_check import PaddingVerdict
from stapes.models.files import ModelFiles
from stapes.models.registry import open_family
from stapes.ops.backend import Precision
from stapes.ops.select import make_backend
from tests.random_whisper import save_random_whisper


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts an unknown checkpoint of four layers, for which the check finds `start.divergences` in turn."""
    save_random_whisper(tmp_path / "model", encoder_layers=4)
    monkeypatch.setenv("STAPES_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(self_check, "measure", lambda *_: self_check.Divergences(0, 0, 0))
    monkeypatch.setattr(padding_check, "mean_divergence", lambda _: start.divergences.pop(0))

    def start(**settings):
        return load_engine(make_settings(model=str(tmp_path / "model"), **settings))[1].constant_layers

    start.divergences = []
    return start


@pytest.mark.parametrize(("divergences", "layers"), [([0], 4), ([1, 0.006, 0.004], 2), ([1] * 4, 0)])
def test_the_most_layers_that_pass_are_used_and_remembered(start, divergences, layers):
    start.divergences = [*divergences]
    assert start() == start() == layers
    assert not start.divergences


@pytest.mark.parametrize(
    "settings", [{"fold": "off"}, {"fold": "on", "dtype": "float32"}, {"load_format": "dummy"}]
)
def test_there_is_no_constant_padding_without_folding_or_a_check(start, settings):
    assert start(**settings) == 0


@pytest.mark.parametrize(
    "size", ["tiny", *(pytest.param(s, marks=pytest.mark.slow) for s in ("base", "small"))]
)
def test_the_shipped_layers_are_current(size):
    family = open_family(ModelFiles(size))
    checkpoint, ops = family.checkpoint(), make_backend(Precision(torch.float16, int8=True))
    shipped = self_check.shipped(self_check.verdict_key(checkpoint.fingerprint()), family, PaddingVerdict)
    assert padding_check.measure(family, family.build(checkpoint, ops), ops, torch.int8) == shipped
