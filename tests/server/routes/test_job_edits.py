"""What the page needs of jobs: edits, stopping, searching, the recording itself, and dictations."""

import io
import time
import wave

import numpy as np
import pytest

from stapes.server.jobs import store, tickets
from tests.audio.media import amplitude, encode, tone
from tests.server.realtime_client import pcm
from tests.server.running import wait_for
from tests.server.stored import JOBS, ended, look, result, store_job, stored_bytes, submit, timed_words
from tests.spoken import DOOR, KEYS, long_speech, samples_of, wav_bytes

DICTATION = "/v1/audio/dictation"


def paragraphs(server, id):
    return server.http.get(f"{JOBS}/{id}/paragraphs").raise_for_status().json()


def edit(server, id, revision=0, **body):
    return server.http.post(f"{JOBS}/{id}/paragraphs", json={"revision": revision, **body})


def with_word(server, id, index, place, text):
    """The change that gives one word another text."""
    paragraph = paragraphs(server, id)["paragraphs"][index]
    paragraph["words"][place]["word"] = text
    return [{"index": index, "count": 1, "paragraphs": [paragraph]}]


def found(server, search, **query):
    return [job["id"] for job in server.http.get(JOBS, params={"search": search, **query}).json()["data"]]


def test_an_edit_is_in_every_format_with_its_times_and_outlives_the_server(start, tmp_path):
    id = store_job(tmp_path)
    with start() as server:
        before = timed_words(server, id)
        reply = edit(
            server, id, changes=with_word(server, id, 0, 5, " Rhine"), speakers=["Ann\nLee", "", "Cy"]
        )
        assert reply.json()["revision"] == 1
    with start() as server:
        assert timed_words(server, id) == [*before[:5], ("Rhine", 5, 5.5), *before[6:]]
        for name in ("json", "text", "verbose_json", "diarized_json", "srt", "vtt", "tsv"):
            text = result(server, id, response_format=name).text
            assert ("Rhine" in text, "Ann Lee" in text, text.count("the rover")) == (True, True, 0), name
        assert "\nSpeaker B: Did you" in result(server, id, response_format="text").text
        server.http.delete(f"{JOBS}/{id}")
    assert not any(word in stored_bytes(tmp_path).lower() for word in (b"rhine", b"ann lee"))


@pytest.mark.parametrize(
    "fields", [{}, pytest.param({"spk": "true"}, marks=pytest.mark.slow), {"channels": "separate"}]
)
def test_an_edit_that_changes_nothing_leaves_every_format_as_it_was(jobs, fields):
    door, keys = samples_of(DOOR), samples_of(KEYS)
    sides = np.stack([np.concatenate([door, 0 * keys]), np.concatenate([0 * door, keys])], 1)
    ended(jobs, id := submit(jobs, wav_bytes(sides, channels=2), **fields))
    queries = [
        *({"response_format": name} for name in ("text", "srt", "vtt", "tsv")),
        {"response_format": "verbose_json", "timestamp_granularities": "word", "include": "logprobs"},
    ]
    before, text = [result(jobs, id, **query).text for query in queries], paragraphs(jobs, id)
    change = {"index": 0, "count": len(text["paragraphs"]), "paragraphs": text["paragraphs"]}
    assert edit(jobs, id, changes=[change], speakers=text["speakers"]).status_code == 200
    assert [result(jobs, id, **query).text for query in queries] == before


def test_a_remark_within_a_sentence_of_the_same_speaker_hides_no_subtitle(jobs, tmp_path):
    """That is what merging the two sides of a call makes."""
    id = store_job(tmp_path, [(0, " ".join(f"word{n}" for n in range(20)) + "."), (0, "Bye.")])
    remark = {"start": 3, "speaker": 0, "words": [{"word": "Yes.", "start": 3, "end": 3.5}]}
    edit(jobs, id, changes=[{"index": 1, "count": 0, "paragraphs": [remark]}]).raise_for_status()
    times = {}
    for cue in result(jobs, id, response_format="srt").text.strip().split("\n\n"):
        start, end = (float(each[-6:].replace(",", ".")) for each in cue.split("\n")[1].split(" --> "))
        times |= dict.fromkeys(cue.split(), (start, end))
    assert times["Yes."][0] <= 3 < times["Yes."][1]
    assert all(end - start >= 0.5 for start, end in times.values())


def test_a_stale_or_bad_edit_is_refused_and_changes_nothing(jobs, tmp_path):
    id = store_job(tmp_path)
    change = with_word(jobs, id, 0, 5, " river")
    assert [edit(jobs, id, changes=change).status_code for _ in range(2)] == [200, 409]
    word = {"word": " a", "start": 1, "end": 2}
    bad_words = [
        [word | {"end": 0}],
        [word | {"word": "\n"}],
        [word | {"start": -1}],
        [word | {"word": "a" * 300_000}],
    ]
    changes = [{"index": 0, "count": 1, "paragraphs": [{"start": 0, "words": each}]} for each in bad_words]
    for bad in [*changes, {"index": 4, "count": 1, "paragraphs": []}]:
        assert edit(jobs, id, 1, changes=[bad]).json()["error"]["param"] == "changes"
    assert (look(jobs, id)["revision"], "the river after" in result(jobs, id).json()["text"]) == (1, True)
    edit(jobs, id, 1, changes=[{"index": 0, "count": 4, "paragraphs": []}]).raise_for_status()
    assert [result(jobs, id, response_format=name).text for name in ("text", "srt")] == ["\n", ""]


def test_an_edit_starts_the_retention_time_anew(jobs, tmp_path, monkeypatch):
    id, later = store_job(tmp_path, retention=1000), time.time() + 600
    assert look(jobs, id)["expires_at"] < later + 500
    monkeypatch.setattr(store, "time", type("Clock", (), {"time": lambda: later}))
    assert edit(jobs, id, speakers=["Ann"]).json()["expires_at"] == int(later + 1000)


def test_a_search_reads_titles_names_and_the_edited_text(jobs, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "_SEARCH_SLICE", 2)
    first, second, *others = (store_job(tmp_path, filename=f"take{n}.wav") for n in range(5))
    assert (
        jobs.http.post(f"{JOBS}/{second}", json={"title": " Große\nFahrt "}).json()["title"] == "Große Fahrt"
    )
    edit(jobs, first, changes=with_word(jobs, first, 0, 5, " Rhine"))
    searches = {
        "the RHINE": [first],
        "grosse": [second],
        "take1": [second],
        "%": [],
        "the rover after": [*others[::-1], second],
    }
    assert {search: found(jobs, search) for search in searches} == searches
    assert found(jobs, "lunch", limit=3, after=others[-1]) == [others[1], others[0], second]


def test_a_stopped_job_keeps_its_text_so_far(jobs, stuck):
    stuck.after = 1
    id = submit(jobs, wav_bytes(long_speech(3)), replacements="river=>Rhine")
    job = wait_for(lambda: (job := look(jobs, id))["progress"] and job)
    assert job["seconds_left"] is not None
    assert (paragraphs(jobs, id)["revision"], edit(jobs, id).status_code) == (None, 409)
    stopped = jobs.http.post(f"{JOBS}/{id}/stop").json()
    assert (stopped["status"], stopped["progress"], stopped["seconds_left"]) == (
        "stopped",
        job["progress"],
        None,
    )
    body = result(jobs, id).json()
    assert 1 <= body["text"].count("Rhine") < 3 and "stopped before the end" in body["warnings"][0]
    assert (edit(jobs, id).status_code, jobs.http.post(f"{JOBS}/{id}/stop").json()["status"]) == (
        200,
        "stopped",
    )


def test_only_its_key_or_its_ticket_opens_a_recording(start, monkeypatch):
    with start("--api-key", "a", "b") as server:
        server.http.headers["Authorization"] = "Bearer a"
        ended(server, id := submit(server))
        other = submit(server)
        ticket = server.http.get(f"{JOBS}/{id}/ticket").json()["ticket"]
        server.http.headers["Authorization"] = "Bearer b"
        replies = [
            *(server.http.get(f"{JOBS}/{id}/{part}") for part in ("paragraphs", "ticket", "audio")),
            *(server.http.post(f"{JOBS}/{id}{part}", json={"title": "x"}) for part in ("", "/stop")),
            edit(server, id),
        ]
        assert ([reply.status_code for reply in replies], found(server, "door")) == ([404] * 6, [])

    def fetch(ticket, **headers):
        return server.http.get("/v1/audio/upload", params={"ticket": ticket}, headers=headers)

    with start("--api-key", "b") as server:  # Its key has been withdrawn.
        assert fetch(ticket).status_code == 404
    with start("--api-key", "a", "b") as server:
        assert fetch(ticket).content == DOOR.path.read_bytes()
        assert fetch(ticket, range="bytes=100-").content == DOOR.path.read_bytes()[100:]
        assert [fetch(wrong).status_code for wrong in (id, ticket.replace(id, other), "é.é")] == [404] * 3
        monkeypatch.setattr(tickets, "time", type("Clock", (), {"time": lambda: time.time() + 6.1 * 3600}))
        assert fetch(ticket).status_code == 404


def test_an_upload_is_never_served_as_a_page_and_its_sound_comes_as_wav(jobs, tmp_path):
    page = store_job(tmp_path, audio=b"<script>alert(1)</script>", filename='a"\r\n.html')
    reply = jobs.http.get("/v1/audio/upload", params=jobs.http.get(f"{JOBS}/{page}/ticket").json())
    assert reply.headers["content-type"] == "application/octet-stream"
    assert reply.headers["content-disposition"] == "attachment; filename*=utf-8''a%22%0D%0A.html"
    id = store_job(tmp_path, audio=encode("flac", "flac", samples_of(DOOR)))
    with wave.open(io.BytesIO(jobs.http.get(f"{JOBS}/{id}/audio").content)) as sound:
        samples = np.frombuffer(sound.readframes(sound.getnframes()), "<i2") / 32768
    np.testing.assert_allclose(samples, samples_of(DOOR), atol=1e-4)


@pytest.mark.parametrize(
    ("default", "fields", "heard", "audio_track"),
    [
        (0, {"language": "de"}, 1, None),
        (0, {"language": "en"}, 2, 2),
        (0, {"audio_track": "2"}, 2, 2),
        (1, {"language": "de"}, 1, 1),
        (1, {}, 2, 2),
    ],
)
def test_the_sound_is_that_of_the_track_that_was_transcribed(jobs, default, fields, heard, audio_track):
    tones = tone(0.5, hertz=300), tone(0.5, hertz=600)
    dubbed = encode("matroska", "flac", *tones, tags=("ger", "eng"), default_track=default)
    id = submit(jobs, dubbed, **fields)
    assert ended(jobs, id)["audio_track"] == audio_track
    samples = np.frombuffer(jobs.http.get(f"{JOBS}/{id}/audio").content[44:], "<i2") / 32768
    assert amplitude(samples, 300 * heard) > 0.4


def test_a_dictation_is_kept_with_its_live_text_and_its_sound(jobs, dial):
    session = dial(jobs, DICTATION)
    session.update(transcription={"language": "en", "hotwords": "door", "delay": "high"})
    session.speak(pcm(samples_of(DOOR)))
    id = session.until("dictation.created")[-1]["job_id"]
    assert look(jobs, id)["status"] == "running"
    assert session.commit()[-1]["transcript"] == result(jobs, id).json()["text"] == DOOR.text
    upload = jobs.http.get("/v1/audio/upload", params=jobs.http.get(f"{JOBS}/{id}/ticket").json())
    assert upload.content[44:] == pcm(samples_of(DOOR))
    session.speak(b"\0\0")
    assert "has been committed" in session.receive()["error"]["message"]


def test_a_dictation_that_is_cut_off_is_transcribed_from_its_sound(jobs, dial):
    session = dial(jobs, DICTATION)
    session.update(transcription={"replacements": "door=>gate"})
    session.speak(pcm(samples_of(DOOR)))
    id = session.until("dictation.created")[-1]["job_id"]
    session.send("input_audio_buffer.clear")
    while (event := session.receive())["type"] != "error":
        pass
    assert "cannot be cleared" in event["error"]["message"]
    session.socket.close()
    assert ended(jobs, id)["status"] == "completed"
    assert result(jobs, id).json()["text"] == DOOR.text.replace("door", "gate")


def test_a_dictation_ends_at_the_limit_on_jobs(start, dial):
    with start("--max-job-bytes", "100K") as server:
        session = dial(server, DICTATION)
        session.speak(b"\0\0" * 2400)
        assert session.receive()["type"] == "dictation.created"
        assert "--max-job-bytes" in session.receive()["error"]["message"]
