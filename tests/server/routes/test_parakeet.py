"""A random Parakeet through the server: what a Whisper user has, and refusals of what it cannot do."""

import json

import numpy as np
import pytest

from tests.server.running import post, serving_in_process
from tests.speech.checks import cues, final_answer
from tests.spoken import DOOR, KEYS, RIVER, TRAIN, samples_of, wav_bytes

pytestmark = pytest.mark.xdist_group("parakeet")

LONG = np.concatenate([samples_of(clip) for clip in (RIVER, TRAIN, KEYS, DOOR)] * 2)
CLIP = wav_bytes(samples_of(RIVER))


@pytest.fixture(scope="module")
def server(saved, tmp_path_factory):
    with serving_in_process(tmp_path_factory.mktemp("parakeet"), str(saved("parakeet-tdt")[0])) as server:
        yield server


def test_a_long_recording_has_the_same_text_in_every_format(server):
    fields = {"response_format": "verbose_json", "timestamp_granularities[]": "word"}
    reply = post(server, wav_bytes(LONG), language="en", temperature="0", **fields).json()
    assert "".join(word["word"] for word in reply["words"]) == reply["text"].replace(" ", "")
    assert reply["words"][-1]["end"] > 30
    subtitles = post(server, wav_bytes(LONG), response_format="srt").text
    assert "".join("".join(text.split()) for *_, text in cues(subtitles)) == reply["text"].replace(" ", "")
    lines = post(server, wav_bytes(LONG), stream="true").text.split("\n\n")
    events = [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]
    assert "".join(event.get("delta", "") for event in events) == reply["text"]


def test_the_metrics_count_its_tokens(server):
    def generated():
        [line] = (
            x
            for x in server.http.get("/metrics").text.splitlines()
            if x.startswith("vllm:generation_tokens_total")
        )
        return float(line.split()[-1])

    before = generated()
    post(server, CLIP)
    assert generated() > before


@pytest.mark.parametrize(
    "field",
    [
        {"prompt": "Hello."},
        {"temperature": "0.5"},
        {"beam_size": "2"},
        {"repetition_penalty": "1.3"},
        {"language": "zh"},
    ],
)
def test_what_it_cannot_do_is_refused_by_name(server, field):
    reply = post(server, CLIP, **field)
    assert (reply.status_code, [reply.json()["error"]["param"]]) == (400, [*field])


def test_what_changes_nothing_at_temperature_0_is_accepted(server):
    fields = {"prompt": "", "temperature": "0", "top_p": "0.6", "top_k": "5", "seed": "1"}
    assert post(server, CLIP, **fields).json() == post(server, CLIP).json()


@pytest.mark.parametrize("name", ["parakeet-tdt", "parakeet-ctc"])
def test_it_serves_a_live_session(shared_llm, name):
    transcript = final_answer(list(shared_llm(name).streaming_generate(RIVER.path)))["transcript"]
    assert transcript.timed
    assert transcript.words[-1].end > 5
