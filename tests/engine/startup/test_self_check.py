import itertools
import json
import logging
import runpy
import shutil
import threading
import time

import pytest
import torch

from stapes import LLM
from stapes.config.engine_args import make_settings
from stapes.engine.probe import probe_clips
from stapes.engine.startup import padding_check, self_check
from stapes.engine.startup.loader import load_engine
from stapes.engine.startup.self_check import Divergences
from stapes.models.checkpoint import StoredCheckpoint
from stapes.models.files import ModelFiles
from stapes.models.registry import open_family
from stapes.models.whisper.folding import plan_rows
from stapes.ops.backend import Precision
from stapes.ops.select import make_backend
from tests.models.folders import edit_json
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
        _, info = load_engine(make_settings(model=str(tmp_path / "model"), **settings))
        return "int8" if info.quantization == "int8" else info.dtype, info.fold

    start.checks, start.finds = 0, Divergences(0, 0, 0)
    monkeypatch.setattr(self_check, "measure", measure)
    monkeypatch.setattr(padding_check, "measure", lambda *_: padding_check.PaddingVerdict(0))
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
    next(tmp_path.glob("cache/verdicts/v*.json")).write_text("{damaged")
    start()
    assert start.checks == 2
    monkeypatch.setattr(self_check, "NUMERICS_VERSION", self_check.NUMERICS_VERSION + 1)
    start()
    assert start.checks == 3


def test_int8_weights_that_failed_the_check_are_not_kept(start, tmp_path, monkeypatch):
    def measure(*_):
        assert list(tmp_path.glob("cache/weights/*/*.safetensors"))
        return Divergences(1, 1, 0)

    monkeypatch.setattr(self_check, "measure", measure)
    assert start() == ("float32", True)
    assert not list(tmp_path.glob("cache/weights/*/*.safetensors"))


def test_the_same_weights_are_checked_again_in_another_config_prompt_or_back_end(
    start, tmp_path, monkeypatch
):
    start()
    edit_json(tmp_path / "model/config.json", transformers_version="0", suppress_tokens=[3])
    start()
    assert start.checks == 1
    edit_json(tmp_path / "model/config.json", encoder_attention_heads=4)
    start()
    assert start.checks == 2
    edit_json(tmp_path / "model/generation_config.json", is_multilingual=False)
    start()
    assert start.checks == 3
    edit_json(tmp_path / "model/tokenizer.json", normalizer={"type": "Lowercase"})
    start()
    assert start.checks == 4
    monkeypatch.setenv("STAPES_ISA", "reference")
    start()
    assert start.checks == 5


def test_a_verdict_of_format_2_counts_for_the_first_config_that_opens_it(start, tmp_path):
    fingerprint = StoredCheckpoint(ModelFiles(str(tmp_path / "model"))).fingerprint()
    stored = tmp_path / f"cache/verdicts/{self_check.verdict_key(fingerprint)}.json"
    stored.parent.mkdir(parents=True)
    stored.write_text(content := '{"int8_folded": 1.0, "int8": 0.001, "folded": 1.0}')
    assert start() == start() == ("int8", False)
    assert (start.checks, stored.read_text()) == (0, content)
    edit_json(tmp_path / "model/config.json", encoder_attention_heads=4)
    assert (start(), start.checks) == (("int8", True), 1)


def test_a_cache_that_cannot_be_written_is_no_error(start, tmp_path):
    (tmp_path / "cache").write_text("a file, where the folder should be")
    assert start() == start() == ("int8", True)
    assert start.checks == 2


def measure(name):
    files = ModelFiles(name)
    family, checkpoint = open_family(files), StoredCheckpoint(files)
    quantised = family.build(checkpoint, make_backend(Precision(torch.float16, int8=True)))
    return self_check.measure(family, checkpoint, quantised), family, checkpoint


@pytest.mark.parametrize(
    "size", ["tiny", *(pytest.param(s, marks=pytest.mark.slow) for s in ("base", "small"))]
)
def test_the_shipped_verdicts_are_current(size):
    found, family, checkpoint = measure(f"openai/whisper-{size}")
    shipped = self_check.shipped(self_check.verdict_key(checkpoint.fingerprint()), family, Divergences)
    assert found.folded == pytest.approx(shipped.folded, abs=1e-4)
    # Rounding to int8 falls differently on each instruction set.
    assert max(found.int8_folded, shipped.int8_folded) < self_check.TOLERANCE


@pytest.mark.parametrize("size", ["tiny", pytest.param("turbo", marks=pytest.mark.slow)])
def test_a_shipped_verdict_holds_only_for_its_own_config(tmp_path, size):
    files = ModelFiles(size)
    [key] = [k for k, v in json.loads(self_check.SHIPPED.read_bytes()).items() if v["model"] == files.name]
    shutil.copy(files.require("config.json"), tmp_path)
    assert self_check.shipped(key, open_family(ModelFiles(str(tmp_path))), Divergences)
    edit_json(tmp_path / "config.json", encoder_attention_heads=2)
    assert self_check.shipped(key, open_family(ModelFiles(str(tmp_path))), Divergences) is None


def test_a_slow_machine_hears_every_clip_too(saved, monkeypatch):
    heard, minutes = set(), itertools.count(step=60)
    # Only for this thread: the shared servers' event loops would set their timers by it.
    clock, own = time.monotonic, threading.get_ident()
    monkeypatch.setattr(time, "monotonic", lambda: next(minutes) if threading.get_ident() == own else clock())
    # A fresh copy of the module, so that a clock which it binds on import is the slow one too.
    fresh = runpy.run_path(self_check.__file__)
    logits = fresh["TeacherForcer"].logits

    def slowly(self, model, clip, **options):
        heard.add(clip.text)
        return logits(self, model, clip, **options)

    fresh["TeacherForcer"].logits = slowly
    monkeypatch.setattr(self_check, "measure", fresh["measure"])
    measure(str(saved("qwen3")[0]))
    assert heard == {clip.text for clip in probe_clips()}


def test_harmful_folding_is_caught(monkeypatch):
    def cut_off(heard, window, pauses=None):
        return plan_rows(*[min(heard + 50, window)] * 2)

    monkeypatch.setattr("stapes.models.whisper.config.plan_rows", cut_off)
    found, *_ = measure("openai/whisper-tiny")
    assert found.folded > self_check.TOLERANCE > found.int8


def test_a_shipped_verdict_spares_the_check(monkeypatch, caplog):
    monkeypatch.setattr(self_check, "measure", lambda *_: 1 / 0)
    with caplog.at_level(logging.INFO, "stapes"), LLM("openai/whisper-tiny"):
        assert "Self-check passed" in caplog.text
        assert "int8 with its KV cache in int8, folding on, constant padding in 1 layer" in caplog.text
