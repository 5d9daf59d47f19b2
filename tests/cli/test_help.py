"""The help, and what a mistake is answered with."""

import shlex
import socket

import pytest

from stapes.cli import main as cli
from stapes.cli.commands import COMMANDS


@pytest.mark.parametrize("name", COMMANDS)
def test_the_help_begins_with_examples_that_parse_and_the_common_flags(name, capsys):
    with pytest.raises(SystemExit):
        cli.main([*name.split(), "--help"])
    text, command = capsys.readouterr().out, COMMANDS[name]
    before, options = text.split("\noptions:\n")
    first_flags = options.split("\n\n")[0]
    for example in command.examples:
        assert f"stapes {example}" in before
        assert cli._parse(shlex.split(example.partition(" > ")[0], comments=True)).run
    assert [flag for flag in command.common if f"  {flag}" not in first_flags] == []
    assert first_flags.count("\n  -") <= 12


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("transcrbe a.wav", "did you mean transcribe?"),
        ("transcribe a.wav --langauge de", "did you mean --language?"),
        ("batch calls", "see stapes batch --help"),
        ("serve --port eighty", "see stapes serve --help"),
    ],
)
def test_a_mistyped_flag_gets_one_line(line, advice, capsys):
    with pytest.raises(SystemExit):
        cli.main(line.split())
    [complaint] = capsys.readouterr().err.splitlines()
    assert complaint.endswith(advice)


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("transcribe meting.wav", "did you mean meeting.wav?"),
        ("transcribe elsewhere/meeting.wav", "check the path"),
        ("transcribe meeting.wav --hotwords-file name.txt", "did you mean names.txt?"),
        ("transcribe meeting.wav --model ./cals", "did you mean calls?"),
        ("transcribe meeting.wav --model calls", "the folder that holds the model's files"),
        ("batch cals -o rows.jsonl", "did you mean calls?"),
        ("render talk.json", "check the path"),
        ("serve --config absent.yaml", "check the path"),
        ("bench serve --dataset-path cals/", "did you mean calls?"),
    ],
)
def test_a_mistyped_path_gets_one_line(line, advice, capsys, caplog, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "calls").mkdir()
    for name in "meeting.wav", "names.txt":
        (tmp_path / name).touch()
    assert cli.main(line.split()) == 1
    [complaint] = capsys.readouterr().err.splitlines() + caplog.messages
    assert complaint.endswith(advice)


@pytest.mark.parametrize("flag", ["--port", "--wyoming-port"])
def test_a_busy_port_names_its_flag(flag, capsys, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("sys.setswitchinterval", lambda _: None)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert cli.main(["serve", "--port", "0", flag, str(taken.getsockname()[1])]) == 1
    [complaint] = capsys.readouterr().err.splitlines()
    assert complaint.endswith(f"choose another with {flag}")
