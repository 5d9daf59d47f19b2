"""The timing of stages patches the engine's methods by name, so only a run shows that it still fits."""

import json
import sys

import pytest

from benchmarks import stages
from benchmarks.peak import Peak
from stapes.utils.native import native_kernels
from tests.spoken import DOOR


@pytest.mark.skipif(not native_kernels(), reason="times the native kernels")
def test_every_stage_gets_a_row(tmp_path, monkeypatch, capsys):
    (manifest := tmp_path / "clips.jsonl").write_text(json.dumps({"audio": str(DOOR.path)}))
    monkeypatch.setattr(stages, "measure_peak", lambda threads: Peak(1e12, 1e12, 1e12, 1e11))
    monkeypatch.setattr(sys, "argv", ["stages", str(manifest), "--model", "openai/whisper-tiny"])
    stages.main()
    rows = {line.split(" | ")[0].removeprefix("| ") for line in capsys.readouterr().out.splitlines()}
    assert rows >= {
        "Scheduling and building the batch",
        "Features, and the encoder's Python",
        "Encoder attention",
        "The decoder's Python",
        "Decoder products, int8",
        "Decoder attention",
        "Sampling",
        "Word times",
    }
