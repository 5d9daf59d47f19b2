"""Live audio in Python and on the command line, with real models."""

import gc
import signal
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from stapes import InvalidRequestError
from stapes.audio.manifest import Clip
from stapes.bench.scoring import error_rate
from tests.shared_speech import manifest, needs_speech
from tests.speech.checks import final_answer
from tests.spoken import DOOR, KEYS, RIVER, long_speech, samples_of, wav_bytes, words


def test_english_is_fixed_while_it_goes_on(tiny):
    answers = list(tiny.streaming_generate(RIVER.path, chunk_ms=720))
    assert [(a["chunk_idx"], a["audio_duration_ms"]) for a in answers[:2]] == [(1, 720), (2, 1440)]
    assert words(final_answer(answers)["text"]) == words(RIVER.text)
    assert len(words(answers[-3]["fixed_text"])) > 10
    assert answers[-1]["transcript"].language == "en"


def test_chunks_of_any_kind_and_rate(tiny):
    high = np.repeat(samples_of(DOOR), 3)
    kinds = [
        high[:9999],
        (high[9999:50000, None] * 32767).astype(np.int16),
        b"",
        (high[50000:] * 32767).astype("<i2").tobytes(),
    ]
    assert final_answer(list(tiny.streaming_generate(iter(kinds), rate=48000)))["text"] == DOOR.text
    assert final_answer(list(tiny.streaming_generate([])))["text"] == ""
    for bad in (np.ones((2, 9)), "a.wav", np.array([np.nan])):
        with pytest.raises(InvalidRequestError):
            list(tiny.streaming_generate([bad]))


@needs_speech
@pytest.mark.parametrize("language", ["zh", "ja"])
def test_chinese_and_japanese_are_nearly_as_in_a_file(base, language):
    rows = [row for row in manifest("multilingual/manifest.jsonl") if row["language"] == language][:3]
    sessions = [list(base.streaming_generate(row["audio"], language=language)) for row in rows]
    files = [base.transcribe(row["audio"], language=language).text for row in rows]
    clips, texts = (
        [Clip(None, row["text"], language=language) for row in rows],
        [final_answer(s)["text"] for s in sessions],
    )
    assert "\ufffd" not in "".join(answer["text"] for session in sessions for answer in session)
    assert all(session[-2]["fixed_text"] for session in sessions)
    assert error_rate(clips, texts) < error_rate(clips, files) + 15


@pytest.mark.slow
def test_an_hour_holds_no_more_audio_or_work_than_a_minute(tiny):
    def chunks():
        for number in range(226):
            yield from np.array_split(long_speech(1), 4)
            if number in (4, 225):
                gc.collect()
                held.append(tracemalloc.get_traced_memory()[0])

    held = []
    tracemalloc.start()
    try:
        for answer in tiny.streaming_generate(chunks(), language="en"):
            last = answer
    finally:
        tracemalloc.stop()
    assert last["audio_duration_ms"] > 3_500_000
    assert words(last["text"]).count("kitchen") == 226
    assert held[1] - held[0] < 1000 * len(last["transcript"].words)  # Only the transcript has grown.


def live_command(*flags):
    command = [
        sys.executable,
        "-m",
        "stapes",
        "transcribe",
        "--live",
        "-",
        "--model",
        "openai/whisper-tiny",
        *flags,
    ]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def test_the_command_prints_before_its_input_ends_and_finishes_on_ctrl_c():
    with live_command() as process:
        process.stdin.write(wav_bytes(long_speech(1)[: -len(samples_of(KEYS)) // 2]))
        process.stdin.flush()
        lines = [process.stdout.readline().decode() for _ in range(2)]
        process.send_signal(signal.SIGINT)
        process.wait(60)
        rest = process.stdout.read()
    assert [*map(words, lines)] == [words(RIVER.text), words(DOOR.text)]
    assert (rest[:8], rest[-1:], process.returncode) == (b"She left", b"\n", 0)


def test_the_command_takes_bare_samples_and_writes_subtitles_at_the_end():
    with live_command("--rate", "32000", "-f", "srt") as process:
        output, _ = process.communicate((np.repeat(samples_of(DOOR), 2) * 32767).astype("<i2").tobytes(), 60)
    assert output.decode().startswith("1\n00:00:00,")
    assert DOOR.text in output.decode()
