"""A start without enough memory ends in one line that says what to do."""

import pytest

from stapes import LLM, StartupError


def test_a_model_that_cannot_fit_is_refused_before_it_is_loaded(monkeypatch):
    monkeypatch.setattr("stapes.engine.startup.precision.memory_limit", lambda: 320 << 20)
    with pytest.raises(StartupError, match=r"needs over 0\.4 GB.*smaller model"):
        LLM("tiny", device="cpu")


def test_a_failed_allocation_is_not_blamed_on_the_download(monkeypatch):
    def fail(path):
        raise OSError("Cannot allocate memory (os error 12)")

    monkeypatch.setattr("stapes.models.checkpoint._safetensors_readers", fail)
    with pytest.raises(StartupError, match="too little memory for tiny; free some"):
        LLM("tiny", device="cpu")
