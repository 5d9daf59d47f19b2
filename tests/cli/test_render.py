"""`stapes render`, which needs no model."""

import json
from pathlib import Path

import pytest

from stapes.cli.main import main

SAVED = json.dumps({"segments": [{"text": "Please close the door.", "start": 0, "end": 2}]})


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr("stapes.cli.main.log_to_stderr", lambda _: None)
    monkeypatch.chdir(tmp_path)
    Path("talk.verbose.json").write_text(SAVED)


def test_it_writes_each_format_with_the_options():
    assert main(["render", "talk.verbose.json", "-f", "srt,tsv", "-o", "out", "--max-line-width", "12"]) == 0
    assert Path("out/talk.srt").read_text() == "1\n00:00:00,000 --> 00:00:02,000\nPlease close\nthe door.\n\n"
    assert Path("out/talk.tsv").read_text() == "start\tend\ttext\n0\t2000\tPlease close the door.\n"


def test_a_bad_file_fails_alone(capsys):
    Path("bad.json").write_text("{")
    assert main(["render", "bad.json", "absent.json", "talk.verbose.json"]) == 1
    output, errors = capsys.readouterr()
    assert output == "\n\nPlease close the door.\n"
    assert "bad.json: it is not valid JSON" in errors and "absent.json: it cannot be read" in errors


def test_it_never_replaces_its_input():
    assert main(["render", "talk.verbose.json", "-o", "talk.verbose.json", "--overwrite"]) == 1
    assert Path("talk.verbose.json").read_text() == SAVED


def test_an_option_without_subtitles_is_refused(capsys):
    assert main(["render", "talk.verbose.json", "--highlight-words"]) == 1
    assert "applies only to subtitles" in capsys.readouterr().err
