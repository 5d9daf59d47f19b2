from collections import Counter

import pytest

from benchmarks import soak


@pytest.mark.slow
@pytest.mark.parametrize("chats", [False, True])
def test_a_short_soak_loses_no_request(saved, tmp_path, capsys, chats):
    model = ["--chat", "--model", str(saved("qwen3-asr")[0])] if chats else []
    soak.main([*model, "--requests", "400", "--kills", "3", "--log", str(tmp_path / "log")])
    assert "3 kills\nWrong or failed: 0\n" in capsys.readouterr().out
    assert "Traceback" not in (tmp_path / "log").read_text()


@pytest.mark.parametrize(
    ("wrong", "health", "growth", "passed"),
    [([], 0.1, 0, True), (["a"], 0.1, 0, False), ([], 2, 0, False), ([], 0.1, 1, False)],
)
def test_the_verdict(wrong, health, growth, passed):
    memory = [(done, 100 + growth * done, 1000) for done in range(100)]
    assert soak.report(soak.Tally(Counter(good=100), wrong, 1, [health], memory), 1) == passed
