"""Jobs for tests: those that a server runs, and finished ones whose words are known exactly."""

import io
import json
import re
from contextlib import closing

import numpy as np

from stapes.config.limits import RequestLimits
from stapes.server.jobs.store import JobStore, Submission
from stapes.speech.saved import read_verbose_json
from tests.server.running import MODEL, post, wait_for
from tests.spoken import wav_bytes

JOBS = "/v1/audio/jobs"
# A word after a tilde is doubtful.
TALK = [
    (0, "We walked down to the ~rover after lunch."),
    (1, "Did you close the ~font door? The rover is cold."),
    (2, "Yes, I did."),
    (0, "Then let us go home."),
]


def submit(server, audio=None, **fields):
    return post(server, audio, "jobs", **fields).raise_for_status().json()["id"]


def look(server, id):
    return server.http.get(f"{JOBS}/{id}").json()


def ended(server, id):
    return wait_for(lambda: (job := look(server, id))["finished_at"] and job)


def result(server, id, **query):
    return server.http.get(f"{JOBS}/{id}/result", params=query)


def stored_bytes(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


def store_job(folder, turns=TALK, *, audio=None, filename="talk.wav", language="en", retention=float("inf")):
    """Put a finished job into a data folder, and return its id. Its nth word lasts from n to n + 0.5 s."""
    segments, count = [], 0
    for speaker, text in turns:
        words = [
            {"word": word.strip("~"), "start": n, "end": n + 0.5, "probability": 0.2 if "~" in word else 0.9}
            for n, word in enumerate(re.split("[ |]", text), count)
        ]
        label = None if speaker is None else f"SPK{speaker}"
        times = {"start": count, "end": words[-1]["end"]}
        segments.append({"text": " " + re.sub("[~|]", "", text), "words": words, "speaker": label, **times})
        count += len(words)
    transcript = read_verbose_json(
        json.dumps({"segments": segments, "language": language, "duration": count})
    )
    reply = {"format": "json", "extras": [], "subtitles": {}}
    submission = Submission(
        owner="", model=MODEL, model_name=MODEL, filename=filename, priority=0, form={}, reply=reply
    )
    upload = io.BytesIO(audio or wav_bytes(np.zeros(min(count, 60) * 8000), 8000))
    with (
        closing(JobStore(folder, RequestLimits(job_retention_seconds=retention))) as store,
        store.add_claimed(submission, upload) as (job, _),
    ):
        store.complete(job, transcript)
    return job.id


def timed_words(server, id):
    body = result(server, id, response_format="verbose_json", timestamp_granularities="word").json()
    return [(word["word"], word["start"], word["end"]) for each in body["segments"] for word in each["words"]]
