"""`stapes transcribe`. Two tests start the real command; the others run it here, on the shared model."""

import io
import json
import re
import signal
import subprocess
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest

from stapes.audio.listing import list_sources
from stapes.cli.main import main
from stapes.cli.output.files import output_stems
from tests.spoken import DOOR, KEYS, dialogue, wav_bytes

COMMAND = [sys.executable, "-m", "stapes", "transcribe", "--model", "openai/whisper-tiny"]


@pytest.fixture
def transcribe(tiny, monkeypatch, capsys):
    """Gives a command line's exit status, standard output and standard error."""
    monkeypatch.setattr("stapes.cli.transcribe._load", lambda _: nullcontext(tiny))
    monkeypatch.setattr("stapes.cli.main.log_to_stderr", lambda _: None)

    def run(*arguments, input=b""):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(input)))
        return main(["transcribe", *map(str, arguments)]), *capsys.readouterr()

    return run


def test_text_goes_to_standard_output_and_the_rest_to_standard_error():
    command = [*COMMAND, DOOR.path, "-"]
    run = subprocess.run(command, input=KEYS.path.read_bytes(), capture_output=True, timeout=300)
    status, output, errors = run.returncode, run.stdout.decode(), run.stderr.decode()
    assert (status, output) == (0, f"{DOOR.text}\n{KEYS.text}\n")
    assert "cpu back end with" in errors
    assert "2/2 files, 6.6 s of audio" in errors


def test_a_bad_file_gets_one_line_and_the_others_go_on(transcribe, tmp_path):
    (tmp_path / "empty.wav").touch()
    status, output, errors = transcribe(tmp_path / "empty.wav", DOOR.path, tmp_path / "[absent].mp3")
    assert (status, output) == (1, f"\n{DOOR.text}\n\n")
    complaints = [line.split(": ")[1] for line in errors.splitlines() if line.startswith("stapes: ")]
    assert complaints == [str(tmp_path / "empty.wav"), str(tmp_path / "[absent].mp3")]
    assert "Traceback" not in errors


def test_ctrl_c_ends_it_while_standard_input_is_still_open():
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    # A shell starts its background jobs with SIGINT ignored, and children inherit that.
    as_in_a_terminal = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen([*COMMAND, DOOR.path, "-"], preexec_fn=as_in_a_terminal, **pipes) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
        assert b"Traceback" not in process.stderr.read()


def test_an_unknown_language_is_one_line(transcribe):
    status, output, errors = transcribe(DOOR.path, "--language", "xx")
    assert (status, output) == (1, "")
    assert errors.splitlines()[-1].startswith("stapes: this model has no language 'xx'; it knows af, ")


def test_subtitles_for_one_file_go_to_standard_output(transcribe):
    status, output, _ = transcribe(DOOR.path, "--format", "srt", "--language", "English", "--beam-size", "2")
    assert status == 0
    assert re.fullmatch(r"1\n00:00:00,\d+ --> 00:00:0[12],\d+\n(.+\n)+\n", output)


def test_speakers_get_a_line_for_each_turn(transcribe):
    status, output, _ = transcribe("-", "--speakers", input=wav_bytes(dialogue()))
    assert (status, [line[:10] for line in output.splitlines()]) == (
        0,
        ["Speaker A:", "Speaker B:", "Speaker A:"],
    )


def test_a_folder_gives_a_file_for_each_recording_and_format(transcribe, tmp_path):
    calls, out = tmp_path / "calls", tmp_path / "out"
    (calls / "may").mkdir(parents=True)
    for name, data in {
        "a.v2.wav": DOOR.path.read_bytes(),
        "bad.mp3": b"",
        "notes.pdf": b"",
        ".hidden.wav": b"",
    }.items():
        (calls / name).write_bytes(data)
    (calls / "may" / "b.WAV").symlink_to(KEYS.path)
    (calls / "may" / "loop").symlink_to(calls)
    status, output, errors = transcribe(calls, "-o", out, "-f", "txt,vtt", "-f", "verbose_json")
    assert (status, output) == (1, "")
    assert sorted(str(path.relative_to(out)) for path in out.rglob("*.*")) == [
        f"{stem}.{suffix}" for stem in ("a.v2", "may/b") for suffix in ("json", "txt", "vtt")
    ]
    assert (out / "may" / "b.txt").read_text() == KEYS.text + "\n"
    assert [
        word["word"] for word in json.loads((out / "a.v2.json").read_text())["words"]
    ] == DOOR.text.split()
    assert "bad.mp3: the file is empty" in errors
    assert "passed over" in errors
    assert "notes.pdf" in errors


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["a.wav", "-f", "srt,vtt"], "several formats need --output-dir"),
        (["a.wav", "b.wav", "-f", "srt"], "need --output-dir"),
        (["a.wav", "--beam-size", "0"], "beam_size must be"),
        (["a.wav", "-o", "file/out"], "output folder cannot be written to"),
        (["x/in/a.wav", "y/in/a.wav", "-o", "out"], "would share the output name"),
        (["b.wav", "b.verbose.wav", "-o", "out", "-f", "all"], "would share the output name b.verbose.json"),
        (["a.wav", "b.wav", "-o", "talk.srt"], "2 recordings need a folder"),
        (["a.wav", "-o", "talk.srt", "-f", "vtt"], "does not fit --format vtt"),
        (["a.wav", "-o", "talk.srt", "-f", "srt,vtt"], "several formats need a folder"),
        (["a.wav", "-o", "talk.docx"], "a file must end in"),
        (["a.wav", "--overwrite"], "need -o"),
        (["empty"], "holds no audio or video files"),
    ],
)
def test_mistakes_are_named_before_a_model_is_loaded(tmp_path, monkeypatch, capsys, arguments, complaint):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("stapes.cli.main.log_to_stderr", lambda _: None)
    (tmp_path / "file").touch()
    (tmp_path / "empty").mkdir()
    assert main(["transcribe", "--model", "./absent", *arguments]) == 1
    assert complaint in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["empty", "file"]


def test_no_output_overwrites_another():
    paths = ["a.wav", "A.mp3", "a.wav.flac", "x/b.wav", "y/b.wav", "c.d.wav", "-"]
    stems = [str(stem) for stem in output_stems(list_sources(paths).sources, Path(), [".txt"])]
    assert stems[1:] == ["A.mp3", "a.wav.flac", "x/b", "y/b", "c.d", "stdin"]
    assert len({stem.lower() for stem in stems}) == len(paths)
