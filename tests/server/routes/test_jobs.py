"""Jobs over HTTP. benchmarks/job_kills.py kills their server."""

import shutil
import sqlite3
import stat
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from stapes.errors import StartupError, UnavailableError
from stapes.server.jobs import runner
from stapes.server.jobs.store import JobStore
from tests.server.running import post, wait_for
from tests.server.stored import JOBS, ended, look, result, stored_bytes, submit
from tests.spoken import DOOR, dialogue, long_speech, wav_bytes

LONG = wav_bytes(long_speech(5))


def test_a_job_gives_every_format_as_a_request_would_without_the_model(jobs, stuck):
    stuck.after, audio, fields = None, wav_bytes(dialogue()), {"spk": "true", "replacements": "river=>Rhine"}
    id = submit(jobs, audio, response_format="srt", max_line_width="20", **fields)
    job = ended(jobs, id)
    assert (job["status"], job["progress"], job["error"], job["filename"]) == ("completed", 1, None, "a.wav")
    queries = [
        *({"response_format": name} for name in ("json", "text", "diarized_json", "tsv")),
        {"response_format": "verbose_json", "timestamp_granularities[]": "word", "include": "logprobs"},
        {"response_format": "vtt", "max_line_width": "30"},
    ]
    stuck.decoded.clear()
    found = [result(jobs, id, **query).text for query in ({}, *queries)]
    assert stuck.decoded == []
    own = {"response_format": "srt", "max_line_width": "20"}
    assert found == [post(jobs, audio, **fields, **query).text for query in (own, *queries)]
    assert result(jobs, id, response_format="docx").json()["error"]["param"] == "response_format"


@pytest.mark.parametrize("fields", [{}, {"condition_on_previous_text": "true"}, {"temperature": "0.5"}])
def test_a_job_goes_on_from_its_last_finished_window_with_the_same_result(start, stuck, tmp_path, fields):
    stuck.after = 2
    with start() as first:
        id = submit(first, LONG, response_format="verbose_json", **fields)
        wait_for(lambda: look(first, id)["progress"] > 0.45)
        assert (look(first, id)["status"], result(first, id).status_code) == ("running", 409)
    with closing(sqlite3.connect(tmp_path / "jobs/jobs.sqlite")) as db:
        [(seed,)] = db.execute("SELECT json_extract(fields, '$.seed') FROM forms")
    stuck.after, stuck.decoded = None, []
    with start() as second:
        ended(second, id)
        assert min(stuck.decoded) == 2
        assert (
            result(second, id).text
            == post(second, LONG, response_format="verbose_json", seed=seed, **fields).text
        )


def test_two_servers_share_the_work_and_run_no_job_twice(start, stuck):
    with start() as first, start() as second:
        ids = [submit(server) for server in (first, second) * 5]
        wait_for(lambda: [look(first, id)["status"] for id in ids].count("running") == 8)
        second.http.delete(f"{JOBS}/{ids.pop(0)}")
        wait_for(lambda: [look(first, id)["status"] for id in ids].count("running") == 8)
        stuck.after = None
        assert {ended(second, id)["status"] for id in ids} == {"completed"}
    assert len(stuck.decoded) == len(ids)


def test_deleting_cancels_a_job_and_leaves_nothing_of_its_audio_or_text(jobs, stuck, tmp_path):
    stuck.after = 1
    done, running = submit(jobs, prompt="Secret."), submit(jobs, LONG, prompt="Secret.")
    ended(jobs, done)
    wait_for(lambda: look(jobs, running)["progress"])
    assert all(word in stored_bytes(tmp_path) for word in (b"door", b"river", b"Secret", b"a.wav", b"WAVE"))
    assert (
        jobs.http.delete(f"{JOBS}/{running}").json()["status"] == look(jobs, running)["status"] == "cancelled"
    )
    assert jobs.http.delete(f"{JOBS}/{done}").json()["deleted"]
    assert (look(jobs, done)["error"]["code"], result(jobs, running).status_code) == (404, 409)
    assert not any(
        word in stored_bytes(tmp_path) for word in (b"door", b"river", b"Secret", b"a.wav", b"WAVE")
    )


def test_a_job_belongs_to_its_key_and_its_files_to_their_owner(start, jobs, tmp_path):
    with start("--api-key", "first-key", "second-key") as server:
        server.http.headers["Authorization"] = "Bearer first-key"
        ended(server, id := submit(server))
        server.http.headers["Authorization"] = "Bearer second-key"
        for other in server, jobs:
            assert other.http.get(JOBS).json()["data"] == []
            replies = other.http.get(f"{JOBS}/{id}"), result(other, id), other.http.delete(f"{JOBS}/{id}")
            assert [reply.status_code for reply in replies] == [404] * 3
            assert other.http.get(JOBS, params={"after": id, "order": "asc"}).json()["data"] == []
    assert b"first-key" not in stored_bytes(tmp_path)
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in tmp_path.rglob("*")} == {0}


def test_the_list_comes_in_pages_even_if_they_are_deleted_meanwhile(jobs, stuck):
    ids = [submit(jobs) for _ in range(5)]
    first = jobs.http.get(JOBS, params={"limit": 3}).json()
    assert [jobs.http.delete(f"{JOBS}/{ids[2]}").status_code for _ in range(3)] == [200, 200, 404]
    second = jobs.http.get(JOBS, params={"limit": 3, "after": first["last_id"]}).json()
    assert [job["id"] for job in first["data"] + second["data"]] == ids[::-1]
    assert (first["has_more"], second["has_more"]) == (True, False)
    assert jobs.http.get(JOBS, params={"order": "asc"}).json()["first_id"] == ids[0]


def test_a_backlog_holds_up_neither_another_key_nor_a_more_urgent_job(start, stuck):
    with start("--api-key", "a", "b") as server:
        server.http.headers["Authorization"] = "Bearer a"
        ids = [submit(server, priority=priority) for priority in (0, 0, 0, 0, 0, -1)]
        wanted = [*["running"] * 4, "queued", "running"]
        wait_for(lambda: [look(server, id)["status"] for id in ids] == wanted)
        server.http.headers["Authorization"] = "Bearer b"
        other = submit(server, priority=9)
        wait_for(lambda: look(server, other)["status"] == "running")


@pytest.mark.parametrize("limit", [("--max-jobs", "1"), ("--max-job-bytes", "100K"), ()])
def test_past_a_limit_or_on_a_full_disk_a_new_job_is_refused_and_the_old_one_stays(start, monkeypatch, limit):
    with start(*limit) as server:
        ended(server, id := submit(server))
        with monkeypatch.context() as patch:
            if not limit:
                patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1 << 20, total=1 << 40))
            refusal = post(server, None, "jobs")
        assert refusal.status_code == 507
        assert (limit[0] if limit else "nearly full") in refusal.json()["error"]["message"]
        assert result(server, id).json()["text"] == DOOR.text
        server.http.delete(f"{JOBS}/{id}")
        assert post(server, None, "jobs").status_code == 200


def test_a_cancelled_job_frees_its_place_and_a_form_takes_room(start, stuck):
    with start("--max-jobs", "1", "--max-job-bytes", "100K") as server:
        server.http.delete(f"{JOBS}/{submit(server)}")
        assert post(server, None, "jobs", prompt="word " * 9000).status_code == 507
        assert [post(server, None, "jobs").status_code for _ in range(2)] == [200, 507]


def test_only_jobs_that_were_accepted_under_a_retention_time_expire(start, jobs):
    ended(jobs, kept := submit(jobs))
    with start("--job-retention-seconds", "0.01") as server:
        id = submit(server)
        wait_for(lambda: server.http.get(f"{JOBS}/{id}").status_code == 404)
        assert look(server, kept)["expires_at"] is None


def test_a_bad_form_is_refused_at_once_and_a_bad_file_fails_alone(jobs):
    for name, value in ("language", "klingon"), ("stream", "true"), ("model", "absent"), ("colour", "red"):
        assert post(jobs, None, "jobs", **{name: value}).json()["error"]["param"] == name
    bad, good = submit(jobs, b"no audio"), submit(jobs)
    assert "cannot be decoded" in ended(jobs, bad)["error"]["message"]
    assert "failed: the file cannot be decoded" in result(jobs, bad).json()["error"]["message"]
    assert (ended(jobs, good)["status"], len(jobs.http.get(JOBS).json()["data"])) == ("completed", 2)


def test_a_fault_of_the_machine_only_delays_a_job(jobs, monkeypatch):
    faults, complete = [UnavailableError("the disk is full")], JobStore.complete

    def failing_once(*arguments):
        if faults:
            raise faults.pop()
        complete(*arguments)

    monkeypatch.setattr(JobStore, "complete", failing_once)
    monkeypatch.setattr(runner, "_RETRY_SECONDS", 0)
    assert (ended(jobs, submit(jobs))["status"], faults) == ("completed", [])


def test_audio_that_a_crash_left_without_a_job_is_removed(start, tmp_path):
    (tmp_path / "jobs/audio").mkdir(parents=True)
    (stray := tmp_path / "jobs/audio" / f"job_{'0' * 48}").touch()
    with start():
        wait_for(lambda: not stray.exists())


def test_a_store_of_format_1_opens_whole_and_a_newer_one_is_left_alone(start, tmp_path):
    (tmp_path / "jobs/audio").mkdir(parents=True)
    with closing(sqlite3.connect(tmp_path / "jobs/jobs.sqlite")) as db:
        db.executescript(Path(__file__).with_name("jobs_format_1.sql").read_text())
        done, unfinished, edited = (id for (id,) in db.execute("SELECT id FROM jobs ORDER BY number"))
    (tmp_path / "jobs/audio" / unfinished).write_bytes(wav_bytes(long_speech(2)))
    with start() as server:
        assert result(server, done, response_format="text").text == f"Ann: {DOOR.text}\n"
        rows = result(server, edited, response_format="tsv").text
        assert rows.endswith("\n220\t1790\tPlease close the back door.\tBea\n")
        [found] = server.http.get(JOBS, params={"search": "BACK"}).json()["data"]
        assert (found["id"], found["title"], found["revision"]) == (edited, "Doors", 1)
        assert ended(server, unfinished)["status"] == "completed"
        assert result(server, unfinished).json()["text"].count("river") == 2
    with closing(sqlite3.connect(tmp_path / "jobs/jobs.sqlite")) as db:
        db.execute("PRAGMA user_version = 2")
    with pytest.raises(StartupError, match="format 2"), start():
        pass
