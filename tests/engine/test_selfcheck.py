import itertools
import logging

import pytest
import torch

from stapes import LLM
from stapes.engine import selfcheck, verdicts
from stapes.engine.loader import load_engine
from stapes.engine.selfcheck import Divergences
from stapes.models.checkpoint import StoredCheckpoint
from stapes.models.files import ModelFiles
from stapes.models.registry import open_family
from stapes.models.whisper.folding import plan_rows
from stapes.ops.backend import Precision
from stapes.ops.select import make_backend
from stapes.settings import make_settings
from tests.random_whisper import save_random_whisper


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts an engine on an unknown checkpoint, whose check gives `start.finds` and is counted."""
    save_random_whisper(tmp_path / "model")
    monkeypatch.setenv("STAPES_CACHE", str(tmp_path / "cache"))

    def measure(*_):
        start.checks += 1
        return start.finds

    def start(**settings):
        _, ready = load_engine(make_settings(model=str(tmp_path / "model"), **settings))
        return "int8" if ready.quantization == "int8" else ready.dtype, ready.fold

    start.checks, start.finds = 0, Divergences(0, 0, 0)
    monkeypatch.setattr(selfcheck, "measure", measure)
    return start


@pytest.mark.parametrize(
    ("finds", "settings", "chosen"),
    [
        ((0, 0, 0), {}, ("int8", True)),
        ((1, 1, 0), {}, ("float32", True)),
        ((1, 0, 1), {}, ("int8", False)),
        ((1, 1, 1), {}, ("float32", False)),
        ((1, 1, 1), {"fold": "on"}, ("float32", True)),
        ((1, 1, 1), {"quantization": "int8"}, ("int8", False)),
        ((0, 0, 0), {"quantization": "none"}, ("float32", True)),
        ((0, 0, 1), {"dtype": "bfloat16"}, ("bfloat16", False)),
    ],
)
def test_only_automatic_settings_fall_back(start, finds, settings, chosen):
    start.finds = Divergences(*finds)
    assert start(**settings) == chosen


def test_explicit_settings_and_dummy_weights_skip_the_check(start):
    assert start(quantization="int8", fold="on") == start(load_format="dummy") == ("int8", True)
    assert start(dtype="float32", fold="off") == ("float32", False)
    assert start.checks == 0


def test_the_verdict_is_logged_and_cached_by_version(start, tmp_path, monkeypatch, caplog):
    start.finds = Divergences(1, 0, 1)
    assert start() == start() == ("int8", False)
    assert start.checks == 1
    assert "runs without folding (--fold on forces it)" in caplog.text
    next(tmp_path.glob("cache/verdicts/*.json")).write_text("{damaged")
    start()
    assert start.checks == 2
    monkeypatch.setattr(verdicts, "NUMERICS_VERSION", verdicts.NUMERICS_VERSION + 1)
    start()
    assert start.checks == 3


def test_a_cache_that_cannot_be_written_is_no_error(start, tmp_path):
    (tmp_path / "cache").write_text("a file, where the folder should be")
    assert start() == start() == ("int8", True)
    assert start.checks == 2


def measure(name, **options):
    files = ModelFiles(name)
    family, checkpoint = open_family(files), StoredCheckpoint(files)
    quantised = family.build(checkpoint, make_backend(Precision(torch.float16, int8=True)))
    return selfcheck.measure(family, checkpoint, quantised, **options), checkpoint


@pytest.mark.parametrize(
    "size", ["tiny", *(pytest.param(s, marks=pytest.mark.slow) for s in ("base", "small"))]
)
def test_the_shipped_verdicts_are_current(size):
    found, checkpoint = measure(f"openai/whisper-{size}", clock=lambda: 0)
    shipped = verdicts.recall(verdicts.verdict_key(checkpoint.fingerprint()))
    assert found.folded == pytest.approx(shipped.folded, abs=1e-4)
    # Rounding to int8 falls differently on each instruction set.
    assert max(found.int8_folded, shipped.int8_folded) < selfcheck.TOLERANCE


def test_harmful_folding_is_caught_even_on_a_machine_with_time_for_one_clip(monkeypatch):
    def cut_off(heard, window):
        return plan_rows(window, window) if heard == window else (list(range(heard + 50)), [1] * (heard + 50))

    monkeypatch.setattr("stapes.models.whisper.config.plan_rows", cut_off)
    minutes = itertools.count(step=60)
    found, _ = measure("openai/whisper-tiny", clock=lambda: next(minutes))
    assert found.folded > selfcheck.TOLERANCE > found.int8
    assert next(minutes) == 120


def test_a_shipped_verdict_spares_the_check(monkeypatch, caplog):
    monkeypatch.delattr(selfcheck, "measure")
    with caplog.at_level(logging.INFO, "stapes"), LLM("openai/whisper-tiny"):
        assert "Self-check passed" in caplog.text
        assert "int8 with a float16 cache, folding on" in caplog.text
