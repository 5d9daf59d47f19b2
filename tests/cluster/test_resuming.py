"""`stapes batch` on manifests and stored rows. Ray is left out, and a recording's text is its content."""

import json
import os
from contextlib import asynccontextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import av
import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from stapes.cli.main import main
from stapes.cluster.batch import TranscriptionWorker
from stapes.cluster.fingerprints import has_other_length
from stapes.cluster.rows import read_rows
from tests.audio.media import encode
from tests.spoken import DOOR, KEYS, RIVER, samples_of

OUTPUTS = ["out.jsonl", "out.parquet"]


@pytest.fixture(scope="module")
def said(tiny):
    return tiny.transcribe(DOOR.path)


@pytest.fixture
def job(said, tmp_path, monkeypatch):
    """`heard` has the text and options of each recording that the last run transcribed."""

    class Recording(str):
        duration = 1
        __hash__, __eq__ = object.__hash__, object.__eq__

        def __enter__(self):
            return self

        def __exit__(self, *_):
            pass

    async def decode(file, **_):
        return Recording(file.read().decode("latin-1"))

    async def transcribe(recording, options, on_progress):
        job.heard.append((str(recording), options))
        return replace(said, text=str(recording))

    @asynccontextmanager
    async def service(*_):
        transcriber = SimpleNamespace(
            check=lambda _: None, transcribe=transcribe, recognizer=SimpleNamespace(full_batch_size=8)
        )
        registry = SimpleNamespace(default=SimpleNamespace(transcriber=transcriber))
        yield SimpleNamespace(decoders=SimpleNamespace(decode=decode, size=1), registry=registry)

    def work(tasks, checkpoint, *_):
        checkpoint.add(json.loads(worker({"tasks": json.dumps([vars(task) for task in tasks])})["rows"]))
        job.meanwhile()

    def run(lines=None, flags="", output="out.jsonl", status=0):
        if lines is not None:
            written = (line if isinstance(line, str) else json.dumps(line) for line in lines)
            Path("m.jsonl").write_text("\n".join(written), errors="surrogateescape")
        job.heard = []
        assert (
            main(["batch", "m.jsonl", "-o", output, "--model", "openai/whisper-tiny", *flags.split()])
            == status
        )
        return list(read_rows(Path(output)))

    job = SimpleNamespace(run=run, meanwhile=lambda: None)
    monkeypatch.setattr("stapes.cluster.batch.open_worker", service)
    monkeypatch.setattr("stapes.cli.main.spare_process", nullcontext)
    monkeypatch.setattr("stapes.cli.batch._transcribe", work)
    monkeypatch.setattr("stapes.cli.main.log_to_stderr", lambda _: None)
    monkeypatch.chdir(tmp_path)
    for name in "abcd":
        Path(f"{name}.wav").write_text(name)
    worker = TranscriptionWorker(None, {})
    yield job
    worker._wait_for(worker._stack.aclose())
    worker._loop.call_soon_threadsafe(worker._loop.stop)


def lines_of(names):
    return [{"audio": f"{name}.wav"} for name in names]


def texts(rows):
    return [row["text"] for row in rows]


def heard(job):
    return sorted(text for text, _ in job.heard)


@pytest.mark.parametrize("output", OUTPUTS)
def test_only_a_recording_with_other_content_is_done_again(job, output):
    job.run(lines_of("abcd"), output=output)
    before = os.stat("a.wav")
    while os.stat("a.wav").st_ctime_ns == before.st_ctime_ns:
        Path("a.wav").write_text("A")
    os.utime("a.wav", ns=(before.st_atime_ns, before.st_mtime_ns))
    os.utime("b.wav", (0, 0))
    os.unlink("c.wav")
    for wanted in (["A"], []):
        assert (texts(job.run(output=output)), heard(job)) == (list("Abcd"), wanted)


def test_untouched_recordings_are_not_read_again(job, monkeypatch):
    job.run(lines_of("ab"))
    os.utime("b.wav", (0, 0))
    job.run()
    monkeypatch.delattr("hashlib.file_digest")
    assert texts(job.run()) == ["a", "b"]


def test_a_recording_that_changes_during_the_run_is_named(job, caplog):
    job.meanwhile = lambda: Path("a.wav").write_text("longer")
    job.run(lines_of("ab"), status=1)
    assert "a.wav has changed during the run" in caplog.text
    assert texts(job.run()) == ["longer", "b"]


def test_a_correction_of_the_output_during_the_run_is_kept(job):
    job.run(lines_of("a"))
    output = Path("out.jsonl")
    job.meanwhile = lambda: output.write_text(output.read_text().replace('"text": "a"', '"text": "mine"'))
    assert texts(job.run(lines_of("ab"))) == ["mine", "b"]


def test_the_output_keeps_its_mode_and_stays_a_link(job):
    Path("out.jsonl").symlink_to("elsewhere")
    job.run(lines_of("a"))
    os.chmod("elsewhere", 0o600)
    assert texts(job.run(lines_of("ab"))) == ["a", "b"]
    assert (Path("out.jsonl").is_symlink(), os.stat("elsewhere").st_mode & 0o777) == (True, 0o600)


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ('{"audio": "b.wav"', "not JSON"),
        ('{"audio": "b.wav", "note":', "not JSON"),
        ("{'audio': 'b.wav'}", "not JSON at column 2"),
        ("b.wav", "expected an object"),
        ('{"audio": "b.wav", "note": "caf\udce9"}', "not UTF-8"),
        ({"wav": "b.wav"}, "it has no audio"),
        ({"audio": 7}, "audio must be text"),
        ({"audio": "\ud800.wav"}, "no file can have the name"),
        ({"audio": "absent.wav"}, "no such file"),
        ({"audio": "b.wav", "offset": 1.5}, "only whole files"),
        ({"audio": "b.wav", "beam_size": 0}, "beam_size must be"),
        ({"audio": "b.wav", "temperature": float("inf")}, "temperature must be"),
        ({"audio": "b.wav", "language": ["en"]}, "language must be"),
        ({"audio": "b.wav", "word_times": "perhaps"}, "word_times must be"),
    ],
)
def test_a_bad_line_fails_alone_and_leaves_no_trace_once_mended(job, line, complaint):
    rows = job.run([*lines_of("a"), "", line, *lines_of("c")], status=1)
    assert texts(rows) == ["a", None, "c"]
    assert rows[1]["error"].startswith("m.jsonl, line 3: ")
    assert complaint in rows[1]["error"]
    assert (texts(job.run(lines_of("abc"))), heard(job)) == (list("abc"), ["b"])


def test_a_bad_object_in_an_indented_list_fails_alone(job):
    rows = job.run([json.dumps(lines_of("abc"), indent=2).replace('"b.wav"', "b.wav")], status=1)
    assert texts(rows) == ["a", None, "c"]
    assert rows[1]["error"].startswith("m.jsonl, line 5: it is not JSON at line 6")


def test_a_line_that_turns_bad_does_not_cost_its_text(job):
    job.run(lines_of("ab"))
    assert texts(job.run([*lines_of("a"), {"audio": "b.wav", "seed": "x"}], status=1)) == ["a", None, "b"]
    assert (texts(job.run(lines_of("ab"))), heard(job)) == (["a", "b"], [])


def test_a_lines_own_options_win_over_the_flags(job):
    lines = [
        {"audio": "a.wav", "task": "translate", "hotwords": ["Stapes"], "Beam-Size": "2", "word_times": True},
        {"audio": "b.wav", "language": "auto", "vad_filter": "FALSE", "audio_track": 2.0, "speakers": True},
        {"audio": "c.wav", "languages": "en,fr", "beam_size": float("nan"), "prompt": ""},
        {"audio": "d.wav", "channels": 2, "spk": "1272", "speakers": 4, "duration": "2,5", "text": 7},
    ]
    rows = job.run(lines, "--language de --vad-threshold 0.5 --prompt Hi")
    a, b, c, d = (dict(job.heard)[name] for name in "abcd")
    assert (a.task, a.hotwords, a.beam_size, a.languages) == ("translate", (("Stapes", 1),), 2, ("de",))
    assert (b.languages, b.speech_filter, b.audio_track, b.spk) == ((), None, 2, True)
    assert (c.languages, c.beam_size, c.prompt) == (("en", "fr"), 1, "Hi")
    assert (d.channels, d.spk, rows[3]["channels"], rows[3]["spk"]) == ("mix", False, 2, "1272")
    assert [bool(row["segments"][0]["words"]) for row in rows] == [True, False, False, False]


def test_a_misspelt_option_is_pointed_out(job, caplog):
    job.run([{"audio": "a.wav", "hotword": "Stapes", "speaker": "Ann", "sample": True}])
    assert caplog.text.count("is no option") == 1
    assert "did you mean hotwords?" in caplog.text


def test_a_changed_line_is_done_again_but_changed_flags_are_refused(job, capsys):
    job.run(lines_of("ab"))
    lines = [{"audio": "a.wav", "language": "de"}, {"audio": "b.wav", "id": 2.0, "task": "transcribe"}]
    rows = job.run(lines)
    assert (heard(job), texts(rows), rows[1]["id"]) == (["a"], ["a", "b"], "2")
    for flags in ("--beam-size 2", "--load-format dummy"):
        assert (job.run(flags=flags, status=1), heard(job)) == (rows, [])
        assert "other options" in capsys.readouterr().err
    assert (job.run(flags="--model tiny"), heard(job)) == (rows, [])


def test_one_recording_may_stand_on_several_lines(job):
    lines = [{"audio": "a.wav"}, {"audio": "a.wav", "task": "translate"}, {"audio": "a.wav", "set": "dev"}]
    for wanted in (["transcribe", "translate"], []):
        rows = job.run(lines)
        assert sorted(options.task for _, options in job.heard) == wanted
        assert [(row.get("task"), row.get("set")) for row in rows] == [
            (None, None),
            ("translate", None),
            (None, "dev"),
        ]


@pytest.mark.parametrize("output", OUTPUTS)
def test_a_lines_other_columns_reach_the_output_as_they_are_now(job, output):
    first = {"Speaker": "Ann", "tags": ["x"], "meta": {"age": 30}, "take": 1, "odd": {}}
    lines = [{"audio": "a.wav", "text": "Mine.", **first}, {"audio": "b.wav", "take": "2b", "Error": 0.5}]
    a, b = job.run(lines, output=output)
    if output.endswith(".parquet"):  # It has one type for each column.
        first |= {"take": "1", "odd": "{}"}
    assert a | first | {"text": "a", "manifest_text": "Mine."} == a
    assert (b["take"], b["manifest_Error"], b["error"], b.get("Speaker")) == ("2b", 0.5, None, None)
    a, b = job.run([{"audio": "a.wav"}, {"audio": "b.wav", "Speaker": "Bo"}], output=output)
    assert (a.get("Speaker"), b["Speaker"], heard(job)) == (None, "Bo", [])


def format_1_rows():
    return Path(__file__).with_name("rows_format_1.jsonl").read_text().replace("/recordings", os.getcwd())


def test_rows_in_format_1_tell_a_changed_line_from_changed_flags(job):
    Path("out.jsonl").write_text(format_1_rows())
    job.run([{"audio": "a.wav"}, {"audio": "b.wav", "language": "de"}], "--beam-size 2", status=1)
    assert Path("out.jsonl").read_text() == format_1_rows()
    job.run()
    assert heard(job) == ["b"]


def test_a_row_in_format_1_is_done_again_if_its_newer_recording_has_another_length(job, caplog):
    Path("out.jsonl").write_text(format_1_rows())
    os.utime("out.jsonl", (0, 0))
    Path("a.wav").write_bytes(RIVER.path.read_bytes())  # The row was made from this one.
    Path("d.wav").write_bytes(DOOR.path.read_bytes())  # This row was made from KEYS.
    rows = job.run(lines_of("ad"))
    assert (len(job.heard), rows[0]["text"][:14], rows[1]["text"][:4]) == (1, RIVER.text[:14], "RIFF")
    assert ("a.wav is newer" in caplog.text, "d.wav is newer" in caplog.text) == (True, False)


def test_a_wrong_header_does_not_make_a_recording_look_changed(tmp_path):
    """Without an index, FFmpeg guesses the length of raw AAC from its first frames, which here are silent."""
    samples = np.concatenate([np.zeros(80000, np.float32), samples_of(KEYS)])
    (path := tmp_path / "a.aac").write_bytes(encode("adts", "aac", samples))
    seconds = len(samples) / 16000
    with av.open(path) as media:
        assert abs(media.duration / av.time_base - seconds) > 1
    assert [has_other_length(str(path), seconds + more) for more in (0, 1)] == [False, True]


def test_a_slip_in_correcting_the_output_is_named(job, capsys):
    job.run(lines_of("ab"))
    output = Path("out.jsonl")
    output.write_text(damaged := output.read_text().replace('"text": "b"', '"text": "my "b""'))
    assert (main(["batch", "m.jsonl", "-o", "out.jsonl"]), output.read_text()) == (1, damaged)
    assert "out.jsonl, line 2 is not JSON" in capsys.readouterr().err


@pytest.mark.parametrize("name", [*OUTPUTS, "out.jsonl.progress"])
def test_rows_in_format_1_count_as_done(job, name):
    """Release 0.1.0 wrote them for these lines. It failed on c.wav, and took no notice of the task."""
    lines = [
        {"audio": "a.wav", "speaker": "Ann", "text": "My own."},
        {"audio": "b.wav", "id": 7, "language": "English", "prompt": "Hello."},
        {"audio": "c.wav"},
        {"audio": "d.wav", "task": "translate"},
    ]
    stored = format_1_rows()
    old = [json.loads(line) for line in stored.splitlines()]
    if name.endswith(".parquet"):
        parquet.write_table(pa.Table.from_pylist(old), name)
    else:
        Path(name).write_text(stored)
    output = name.removesuffix(".progress")
    rows = job.run(lines, output=output)
    assert (heard(job), rows[0]["speaker"], len(rows)) == (["c", "d"], "Ann", 4)
    for before, row in zip(old[:2], rows, strict=False):
        segments = [segment | {"language": None, "speaker_name": None} for segment in before["segments"]]
        assert row | before | {"format_version": 2, "segments": segments} == row
    Path("a.wav").write_text("new")
    assert texts(job.run(output=output)) == ["new", old[1]["text"], "c", "d"]


def test_a_row_in_format_1_stays_done_though_a_column_is_no_valid_option(job):
    Path("out.jsonl").write_text(format_1_rows())
    lines = [{"audio": "a.wav", "task": "asr"}, {"audio": "d.wav", "num_speakers": 0}]
    for _ in range(2):  # The first run rewrites the rows in format 2.
        rows = job.run(lines)
        assert (job.heard, len(rows), rows[0]["text"][:14]) == ([], 4, RIVER.text[:14])


def test_mono_and_stereo_describe_the_recording(job):
    rows = job.run([{"audio": "a.wav", "channels": "mono"}, {"audio": "b.wav", "channels": "Stereo"}])
    assert texts(rows) == ["a", "b"]
