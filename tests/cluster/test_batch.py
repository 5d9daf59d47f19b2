import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from dataclasses import replace

import psutil
import pytest
from pyarrow import parquet

from stapes import StapesError, StartupError, ray_app
from stapes.cli.main import main
from stapes.cluster.checkpoint import open_checkpoint
from stapes.cluster.rows import make_row, read_rows
from stapes.cluster.tasks import group_tasks, list_tasks
from stapes.config.engine import EngineSettings
from tests.server.running import all_ended, free_port, wait_for
from tests.spoken import DOOR, RIVER, words


@pytest.mark.slow
def test_a_local_ray_stays_private_and_a_bad_file_is_a_row(tmp_path):
    (folder := tmp_path / "in").mkdir()
    (folder / "a.wav").symlink_to(DOOR.path)
    (folder / "b.mp3").write_text("no audio")
    (folder / os.fsdecode(b"c\xff.wav")).symlink_to(RIVER.path)
    os.mkfifo(folder / "d.wav")
    flags = ["in", "-o", "out/rows.parquet", "--model", "openai/whisper-tiny", "--word-times", "--ray"]
    with tempfile.TemporaryDirectory() as scratch:
        command, variables = (
            [sys.executable, "-m", "stapes", "batch", *flags],
            os.environ | {"RAY_TMPDIR": scratch},
        )
        job = psutil.Popen(command, cwd=tmp_path, env=variables, stderr=subprocess.PIPE, text=True)
        wait_for(
            lambda: (
                job.poll() is not None
                or any(child.name().startswith("ray::Map") for child in job.children(True))
            )
        )
        children = job.children(recursive=True)
        sockets = [link for link in psutil.net_connections() if link.pid in {child.pid for child in children}]
        log = job.communicate(timeout=200)[1]
    assert (job.returncode, "4 recordings, of which 2 failed" in log) == (1, True), log
    assert {link.laddr.ip.removeprefix("::ffff:") for link in sockets} <= {"127.0.0.1", "::1"}
    assert "core_worker" not in log and "Traceback" not in log
    wait_for(lambda: all_ended(children))
    good, bad, odd, pipe = parquet.read_table(tmp_path / "out/rows.parquet").to_pylist()
    assert (good["audio"], good["text"], good["language"]) == (str(folder / "a.wav"), DOOR.text, "en")
    assert [word["word"] for word in good["segments"][0]["words"]] == DOOR.text.split()
    assert (bad["text"], "audio" in bad["error"], "not a regular file" in pipe["error"]) == (None, True, True)
    assert (odd["audio"][-9:], words(odd["text"])) == (r"c\xff.wav", words(RIVER.text))


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM])
def test_without_ray_a_stopped_batch_resumes_with_no_row_lost_or_doubled(tmp_path, stop):
    (tmp_path / "bad.wav").write_text("no audio")
    lines = [{"audio": str(DOOR.path), "id": number, "seed": number} for number in range(40)]
    (tmp_path / "m.jsonl").write_text("\n".join(map(json.dumps, [*lines, {"audio": "bad.wav"}])))
    code = "import sys; sys.modules['ray'] = None; from stapes.cli.main import main; sys.exit(main())"
    command = [sys.executable, "-c", code, "batch", "m.jsonl", "-o", "out.jsonl", "--model", "tiny"]
    progress = tmp_path / "out.jsonl.progress"
    first = psutil.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True)
    good_row = re.compile(rb'"error": null.*\n')
    wait_for(
        lambda: first.poll() is not None or (progress.exists() and good_row.search(progress.read_bytes()))
    )
    children = first.children()
    first.send_signal(stop)
    assert "Traceback" not in first.communicate(timeout=60)[1]
    wait_for(lambda: all_ended(children))
    log = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
    assert ("are done already" in log, "41 recordings, of which 1 failed" in log) == (True, True), log
    rows = [(row["id"], row["text"]) for row in read_rows(tmp_path / "out.jsonl")]
    assert rows == [*((str(number), DOOR.text) for number in range(40)), (None, None)]


@pytest.fixture
def tasks(tmp_path):
    rows = [
        {"audio": "a.wav"},
        {"audio": "b.wav", "id": 7, "language": "German", "prompt": "Hallo"},
        {"audio": "./a.wav"},
    ]
    (tmp_path / "m.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return list_tasks(
        str(tmp_path / "m.jsonl"), EngineSettings(), {"languages": "en,fr", "seed": None}, False
    )


def test_a_manifests_own_fields_win_and_a_repeated_file_counts_once(tasks, caplog):
    assert [task.options for task in tasks] == [{"languages": "en,fr"}, {"language": "de", "prompt": "Hallo"}]
    assert [make_row(task, "")["id"] for task in tasks] == [None, "7"]
    assert [len(group) for group in group_tasks(tasks * 4, 3)] == [3, 3, 2]


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
def test_a_checkpoint_outlasts_a_torn_line_and_a_finished_job(tasks, tmp_path, tiny, name):
    output, (first, second) = tmp_path / name, tasks
    said = replace(tiny.transcribe(DOOR.path), text="=1+1\n\u2028 é")
    with open_checkpoint(output) as checkpoint:
        checkpoint.add([make_row(second, said)] * 2)
        with pytest.raises(StapesError, match="another job"), open_checkpoint(output):
            pass
    with (tmp_path / f"{name}.progress").open("ab") as file:
        file.write(json.dumps(make_row(first, said)).encode())
    with open_checkpoint(output) as checkpoint:
        assert checkpoint.missing(tasks) == [first]
        checkpoint.add([make_row(first, "unreadable \udcff")])
        checkpoint.publish(tasks)
    assert [row["error"] for row in read_rows(output)] == [rf"{first.location}: unreadable \udcff", None]
    with pytest.raises(StapesError, match="other options"), open_checkpoint(output) as checkpoint:
        checkpoint.missing(
            [replace(second, settings="other", job_settings="other", format_1_settings="other")]
        )
    assert not (tmp_path / f"{name}.progress").exists()
    with open_checkpoint(output) as checkpoint:
        assert checkpoint.missing(tasks) == [first]
        checkpoint.add([make_row(first, said)])
        checkpoint.publish([first])
    for row, task in zip(read_rows(output), tasks, strict=True):
        assert row | make_row(task, said) == row
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.jsonl", name]


@pytest.mark.parametrize(
    ("manifest", "output", "existing", "complaint"),
    [
        ('{"audio": "a"}', "o.csv", None, "must end in .jsonl or .parquet"),
        ('{"audio": "a"}', "m.jsonl", None, "the manifest itself"),
        ("", "o.jsonl", None, "lists no recordings"),
        ('{"audio": "a", "offset": 1.5}', "o.jsonl", None, "only whole files"),
        ("audio,text\na.wav,Hi", "o.jsonl", None, "m.jsonl, line 1: it is not JSON"),
        ('{"audio": "a"}', "o.jsonl", '{"mine": 1}', "not the work of stapes batch"),
        ('{"audio": "a"}', "o.parquet", "mine", "not the work of stapes batch"),
        (
            '{"audio": "a"}',
            "o.jsonl",
            '{"audio":"","error":0,"settings":"","format_version":3}',
            "a later Stapes",
        ),
        ('{"audio": "a"}', "m.jsonl/o.jsonl", None, "cannot be used"),
    ],
)
def test_a_mistake_is_named_and_harms_nothing(
    tmp_path, monkeypatch, capsys, manifest, output, existing, complaint
):
    monkeypatch.chdir(tmp_path)
    files = {"m.jsonl": manifest} | ({output: existing} if existing else {})
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    assert main(["batch", "m.jsonl", "-o", output]) == 1
    assert complaint in capsys.readouterr().err
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == files


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ({"port": 1}, "http_options"),
        ({"max-num-seq": 1}, "did you mean"),
        ({"max_workers": 0}, "at least 1"),
    ],
)
def test_a_mistake_in_a_serve_config_is_named(flags, complaint):
    with pytest.raises(StartupError, match=complaint):
        ray_app(flags)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_list_of_paths_or_one_recording(tmp_path, encoding):
    (tmp_path / "all.txt").write_text('é 1.wav\r\n\r\n "/b.mp3" \r\n', encoding)
    for source, paths in (("all.txt", [f"{tmp_path}/é 1.wav", "/b.mp3"]), ("a.flac", [f"{tmp_path}/a.flac"])):
        assert [
            task.path for task in list_tasks(f"{tmp_path}/{source}", EngineSettings(), {}, False)
        ] == paths


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--max-model-len 99999", "max_model_len must be from 8 to 448"),
        ("--cpus-per-worker 4096", "this machine has room for 0 workers"),
    ],
)
def test_a_local_ray_serve_names_why_it_cannot_start(flags, complaint):
    command = f"-m stapes serve openai/whisper-tiny --ray --port {free_port()} {flags}"
    with tempfile.TemporaryDirectory() as scratch:
        variables = os.environ | {"RAY_TMPDIR": scratch}
        run = subprocess.run(
            [sys.executable, *command.split()], env=variables, capture_output=True, text=True
        )
    assert (run.returncode, run.stderr.splitlines()[-1].startswith(f"stapes: {complaint}")) == (1, True), (
        run.stderr
    )
