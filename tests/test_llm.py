import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from stapes import LLM, EngineError, InvalidRequestError, StartupError, Transcript
from tests.spoken import DOOR, KEYS, long_speech, samples_of


def test_every_kind_of_input(tiny):
    samples = samples_of(DOOR)
    with DOOR.path.open("rb") as file:
        inputs = [DOOR.path, str(DOOR.path), DOOR.path.read_bytes(), file, samples, torch.tensor(samples)]
        results = tiny.transcribe([*inputs, (samples.repeat(3), 48000)])
    assert {(result.text, result.language, round(result.duration, 1)) for result in results} == {
        (DOOR.text, "en", 2.0)
    }
    assert tiny.transcribe(DOOR.path) == results[0]
    assert tiny.transcribe([]) == []


@pytest.mark.parametrize(
    ("audio", "options", "complaint"),
    [
        ("absent.wav", {}, "^absent.wav: "),
        (np.zeros(0), {}, "empty"),
        (np.array([0, np.nan]), {}, "finite|NaN"),
        (("a.wav", "b.wav"), {}, "or a list of those"),
        (DOOR.path, {"prompt": "caf\udce9"}, "valid Unicode"),
        ("a\0.wav", {}, "null"),
        (7, {}, "must be a path, bytes"),
        (DOOR.path, {"langauge": "en"}, "unknown option 'langauge'"),
        (DOOR.path, {"temperature": True}, "temperature must be a number"),
        (DOOR.path, {"audio_track": 2}, "only one audio track"),
        (np.zeros(100), {"audio_track": 2}, "only one audio track"),
        (DOOR.path, {"task": "summarise"}, "task must be"),
    ],
)
def test_bad_input_names_its_cause(tiny, audio, options, complaint):
    with pytest.raises(InvalidRequestError, match=complaint):
        tiny.transcribe(audio, **options)


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"dtype": "int4"}, "dtype must be one of auto, .* not 'int4'"),
        ({"max_num_seqs": 0}, "max_num_seqs"),
        ({"flod": "on"}, "unknown setting 'flod'"),
        ({"kv_cache_memory_bytes": 1}, "holds one sequence"),
    ],
)
def test_bad_settings_name_their_cause(settings, complaint):
    with pytest.raises(StartupError, match=complaint):
        LLM("openai/whisper-tiny", **settings)


def test_each_result_comes_in_order_with_errors_in_place(tiny):
    heard = []
    results = list(
        tiny.transcribe_each([long_speech(3), b"", DOOR.path], _on_progress=lambda s, _: heard.append(s))
    )
    assert [type(result) for result in results] == [Transcript, InvalidRequestError, Transcript]
    assert sum(heard) == pytest.approx(results[0].duration + results[2].duration)


def test_a_prompt_guides_the_style(tiny):
    guided = tiny.transcribe(
        KEYS.path, prompt="it was raining and i wrote everything in lower case with no stops so"
    )
    assert guided.text.startswith("she left her keys")


def test_numbers_of_any_integer_type(tiny):
    assert len(tiny.transcribe(DOOR.path, max_completion_tokens=np.int64(3)).tokens) == 3


def test_a_forked_child_gets_an_error_instead_of_a_hang(tiny, monkeypatch):
    monkeypatch.setattr("os.getpid", lambda: -1)
    with pytest.raises(EngineError, match="fork"):
        tiny.transcribe(DOOR.path)


def test_the_hosts_default_dtype_does_not_matter():
    torch.set_default_dtype(torch.float64)
    try:
        with LLM("openai/whisper-tiny") as llm:
            assert llm.transcribe(DOOR.path).text == DOOR.text
    finally:
        torch.set_default_dtype(torch.float32)


def test_from_threads_and_from_inside_an_event_loop(tiny):
    async def notebook_cell():
        return tiny.transcribe(DOOR.path).text

    assert asyncio.run(notebook_cell()) == DOOR.text
    with ThreadPoolExecutor(4) as pool:
        assert [r.text for r in pool.map(tiny.transcribe, [DOOR.path, KEYS.path] * 2)] == [
            DOOR.text,
            KEYS.text,
        ] * 2


def test_closing_fails_running_work_and_ends_the_engine():
    def ours():
        return {thread for thread in threading.enumerate() if thread.name.startswith("stapes-")}

    before, started = ours(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        with LLM("openai/whisper-tiny") as llm:
            running = pool.submit(
                list, llm.transcribe_each([long_speech(40)], _on_progress=lambda *_: started.set())
            )
            assert started.wait(120)
        assert [type(result) for result in running.result(60)] == [EngineError]
    assert {thread.name for thread in ours() - before} <= {"stapes-close"}  # It ends once a file is closed.
    with pytest.raises(EngineError, match="closed"):
        llm.transcribe(DOOR.path)
