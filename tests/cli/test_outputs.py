"""`stapes transcribe -o` loses no file. The command runs in this process, on the shared model."""

import errno
import json
import os
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest

from stapes.cli.main import main
from tests.spoken import DOOR

MINE = "Corrected by me."


@pytest.fixture(scope="module")
def said(tiny):
    return tiny.transcribe(DOOR.path)


@pytest.fixture
def command(said, tmp_path, monkeypatch, capsys):
    """`heard` is None until a model is loaded. `meanwhile` is called as the work begins."""

    def transcribe_each(inputs, **_):
        command.heard = inputs
        command.meanwhile()
        yield from (said for _ in inputs)

    def run(words):
        command.heard = None
        return main(["transcribe", *words.split()]), capsys.readouterr().err

    command = SimpleNamespace(run=run, meanwhile=lambda: None)
    model = SimpleNamespace(transcribe_each=transcribe_each)
    monkeypatch.setattr("stapes.cli.transcribe._load", lambda _: nullcontext(model))
    monkeypatch.setattr("stapes.cli.main.log_to_stderr", lambda _: None)
    monkeypatch.chdir(tmp_path)
    Path("out").mkdir()
    for name in ("a.wav", "b.wav"):
        Path(name).write_bytes(DOOR.path.read_bytes())
    return command


def files():
    return {path.name: path.read_text() for path in Path("out").iterdir()}


def test_existing_files_are_all_named_before_any_work(command):
    for name in ("a.srt", "b.txt"):
        Path("out", name).write_text(MINE)
    status, errors = command.run("a.wav b.wav -o out -f srt,txt")
    assert (status, command.heard, files()) == (1, None, {"a.srt": MINE, "b.txt": MINE})
    assert all(word in errors for word in ("out/a.srt", "out/b.txt", "--overwrite", "--skip-existing"))


def test_skipping_writes_only_what_is_missing(command):
    for name in ("a.srt", "a.txt", "b.srt"):
        Path("out", name).write_text(MINE)
    for heard in (["b.wav"], None):
        assert command.run("a.wav b.wav -o out -f srt,txt --skip-existing")[0] == 0
        assert command.heard == heard
        assert files() == {"a.srt": MINE, "a.txt": MINE, "b.srt": MINE, "b.txt": DOOR.text + "\n"}


def test_a_replaced_file_keeps_its_mode_and_a_link_stays_one(command):
    for path, mode in ((Path("out/a.txt"), 0o600), (Path("elsewhere"), 0o664)):
        path.write_text(MINE)
        path.chmod(mode)
    Path("out/b.txt").symlink_to("../elsewhere")
    assert command.run("a.wav b.wav -o out --overwrite")[0] == 0
    assert files() == dict.fromkeys(["a.txt", "b.txt"], DOOR.text + "\n")
    assert Path("out/b.txt").is_symlink()
    assert [os.stat(name).st_mode & 0o777 for name in ("out/a.txt", "elsewhere")] == [0o600, 0o664]


def test_a_dangling_link_is_written_through_only_when_asked(command):
    Path("out/a.txt").symlink_to("../elsewhere")
    assert (command.run("a.wav -o out")[0], command.heard) == (1, None)
    assert command.run("a.wav -o out --overwrite")[0] == 0
    assert (Path("out/a.txt").is_symlink(), Path("elsewhere").read_text()) == (True, DOOR.text + "\n")


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda path: path.symlink_to("../b.wav"), "is the recording b.wav itself"),
        (lambda path: path.hardlink_to("a.wav"), "is the recording a.wav itself"),
        (lambda path: path.symlink_to("b.txt"), "lead to one file"),
        (lambda path: path.symlink_to("../unmounted/a.txt"), "which is missing"),
        (lambda path: path.symlink_to("a.txt"), "cannot be written"),
        (lambda path: path.touch(0o444), "read-only"),
        (Path.mkdir, "not a regular file"),
        (os.mkfifo, "not a regular file"),
    ],
)
def test_what_not_even_overwrite_replaces(command, monkeypatch, make, complaint):
    # To root, every file is writable.
    monkeypatch.setattr("os.access", lambda path, _: bool(os.stat(path).st_mode & 0o200))
    make(Path("out/a.txt"))
    status, errors = command.run("a.wav b.wav -o out --overwrite")
    assert (status, command.heard) == (1, None)
    assert complaint in errors


@pytest.mark.parametrize("flag", ["", "--overwrite"])
def test_a_file_saved_during_the_run_is_kept_and_so_is_the_transcript(command, flag):
    if flag:
        Path("out/a.txt").write_text("old")
    Path("out/a.new1.txt").write_text(MINE)
    command.meanwhile = lambda: Path("out/a.txt").write_text(MINE)
    status, errors = command.run(f"a.wav -o out -f txt,srt {flag}")
    written = files()
    assert (status, "out/a.new2.txt" in errors, DOOR.text in written.pop("a.srt")) == (1, True, True)
    assert written == {"a.txt": MINE, "a.new1.txt": MINE, "a.new2.txt": DOOR.text + "\n"}


def test_a_file_that_appears_during_the_run_is_skipped_too(command):
    command.meanwhile = lambda: Path("out/a.txt").write_text(MINE)
    assert (command.run("a.wav -o out --skip-existing")[0], files()) == (0, {"a.txt": MINE})


def test_a_recording_that_is_named_twice_is_no_conflict(command):
    assert command.run("a.wav a.wav -o out")[0] == 0
    assert [path.read_text() for path in Path("out").rglob("*.txt")] == [DOOR.text + "\n"]


def test_one_recording_goes_to_the_file_that_is_named(command):
    for flags in ("out/talk.srt", "out/TALK.VTT", "out/talk.json -f verbose_json"):
        assert command.run(f"a.wav -o {flags}")[0] == 0
    written = files()
    assert (written["talk.srt"][:7], written["TALK.VTT"][:6]) == ("1\n00:00", "WEBVTT")
    assert [word["word"] for word in json.loads(written["talk.json"])["words"]] == DOOR.text.split()
    assert (command.run("a.wav -o out/talk.srt")[0], command.heard) == (1, None)


@pytest.mark.parametrize("flags", ["-o new.srt/", "--output-dir new.srt", "-o old.srt", "-o take.2"])
def test_a_folder_may_have_a_dot_in_its_name(command, flags):
    Path("old.srt").mkdir()
    assert command.run(f"a.wav {flags}")[0] == 0
    assert Path(flags.split()[1], "a.txt").read_text() == DOOR.text + "\n"


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(command, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    Path("out/a.txt").write_text(MINE)
    monkeypatch.setattr("os.fsync", full)
    status, errors = command.run("a.wav -o out --overwrite")
    assert (status, "No space left" in errors, files()) == (1, True, {"a.txt": MINE})
