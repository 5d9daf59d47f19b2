"""Sound lies where a player plays it."""

import io
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stapes.audio.chunking import AudioChunk, SpeechFilter
from stapes.audio.containers.timeline import Clock, Frame, Timeline, without_gaps
from stapes.audio.convert import PcmBlock
from stapes.audio.decode import decode
from stapes.audio.pipe import read_pipe
from stapes.audio.recording import FRAME_SAMPLES, Omission, Recording
from stapes.config.limits import RequestLimits
from stapes.errors import InvalidRequestError
from tests.audio.media import beep_times, beeps, encode, movie, samples_of

KINDS = {
    "mkv-aac": ("matroska", "mpeg4", "aac", 16000),
    "mkv-flac": ("matroska", "mpeg4", "flac", 16000),
    "mp4-aac": ("mp4", "mpeg4", "aac", 16000),
    "mp4-opus": ("mp4", "mpeg4", "libopus", 16000),
    "mov-aac": ("mov", "mpeg4", "aac", 16000),
    "ts-aac": ("mpegts", "mpeg2video", "aac", 16000),
    "ts-mp2": ("mpegts", "mpeg2video", "mp2", 32000),
    "webm-opus": ("webm", "libvpx", "libopus", 16000),
    "flv-mp3": ("flv", "flv", "libmp3lame", 22050),
}
MKV, MP4, TS, WEBM = (KINDS[name] for name in ("mkv-aac", "mp4-aac", "ts-aac", "webm-opus"))
every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


def near(*seconds):
    """Some containers cannot state their codec's delay, which is up to 64 ms."""
    return pytest.approx(seconds, abs=0.1)


def two_beeps(kind, **how):
    """Three seconds of sound, with beeps at 0.5 s and 2.5 s."""
    # MPEG-TS would otherwise put several packets under one timestamp, across a gap too.
    options = {"pes_payload_size": "0", "max_delay": "0"} if kind[0] == "mpegts" else None
    return movie(kind, beeps(3, [0.5, 2.5], kind[3]), **{"options": options} | how)


def pause(seconds):
    """The sound stops at 1.5 s for so long."""
    return lambda time: time + seconds if time >= 1.5 else time


@every_kind
def test_sound_that_starts_after_the_picture(kind):
    recording = decode(two_beeps(kind, place=lambda time: time + 5))
    assert (beep_times(recording), recording.warnings) == (near(5.5, 7.5), [])


@every_kind
@pytest.mark.parametrize("gap", [8.4, 73.4])
def test_sound_after_a_gap(kind, gap):
    recording = decode(two_beeps(kind, place=pause(gap)))
    assert beep_times(recording) == near(0.5, 2.5 + gap)
    assert ["missing near 1." in warning for warning in recording.warnings] == [True]


@every_kind
def test_lost_frames_cause_no_drift(kind):
    sound = beeps(8, [0.1, 7.1], kind[3])
    recording = decode(movie(kind, sound, place=lambda time: None if 0.6 < time % 1 < 0.7 else time))
    assert beep_times(recording) == near(0.1, 7.1)
    assert ["missing near" in warning for warning in recording.warnings] == [True]


@every_kind
def test_a_running_clock_counts_from_the_start_of_the_file(kind):
    recording = decode(two_beeps(kind, clock=50_000, place=lambda time: time + 1))
    assert (beep_times(recording), recording.warnings) == (near(1.5, 3.5), [])


@pytest.mark.parametrize("kind", [MKV, TS, ("ogg", None, "libopus", 16000)], ids=["mkv", "ts", "ogg"])
def test_sound_alone_begins_at_zero_whatever_its_clock(kind):
    recording = decode(two_beeps(kind, clock=3600, picture=False))
    assert (beep_times(recording), recording.warnings) == (near(0.5, 2.5), [])


def test_a_broadcast_clock_that_wraps_round():
    recording = decode(two_beeps(TS, clock=2**33 // 90_000 - 2, place=lambda time: time + 1))
    assert (beep_times(recording), recording.warnings) == (near(1.5, 3.5), [])


def test_what_an_edit_list_hides_takes_no_time():
    recording = decode(two_beeps(MP4, place=lambda time: time - 1))
    assert (beep_times(recording), recording.warnings) == (near(1.5), [])


def test_a_fragmented_mp4_with_late_sound_is_whole():
    options = {"movflags": "frag_keyframe+delay_moov"}
    recording = decode(two_beeps(MP4, place=lambda time: time + 5, options=options))
    assert (beep_times(recording), recording.warnings) == (near(5.5, 7.5), [])


@pytest.mark.parametrize(("first", "second"), [(0, 0), (50_000, 0), (0, 50_000), (10, 200), (0, 20)])
def test_appended_broadcast_files_follow_each_other(first, second):
    times = beep_times(decode(two_beeps(TS, clock=first) + two_beeps(TS, clock=second)))
    assert times == pytest.approx([0.5, 2.5, 3.6, 5.6], abs=0.2)


@pytest.mark.parametrize(("container", "codec"), [("ogg", "libopus"), ("webm", "libopus"), ("adts", "aac")])
def test_appended_files_follow_each_other(container, codec):
    part = encode(container, codec, beeps(3, [0.5]))
    assert beep_times(decode(part + part)) == pytest.approx([0.5, 3.5], abs=0.2)


def test_sound_that_begins_beyond_what_ffmpeg_studies():
    file = bytearray(two_beeps(KINDS["flv-mp3"], place=lambda time: time + 95))
    file[4] = 1  # The header announces only a picture, as that of a recorded stream may.
    assert beep_times(decode(bytes(file))) == near(95.5, 97.5)


def test_a_gap_takes_no_memory_or_disk():
    file = two_beeps(MKV, place=pause(20 * 3600))
    decode(two_beeps(MKV)).close()  # This loads the speech detector.
    tracemalloc.start()
    with decode(file) as recording:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert recording.duration == pytest.approx(20 * 3600 + 3, abs=0.1)
        assert recording.num_stored < 9 * 16000
        assert peak < 30e6  # As samples, the gap would take 4.6 GB.
        assert AudioChunk.whole(recording).seconds < 9
        assert np.abs(recording.read(-8000, -3200)).max() > 0.4


def test_a_gap_counts_towards_the_longest_recording():
    with pytest.raises(InvalidRequestError, match="limit of 60 seconds"):
        decode(two_beeps(MKV, place=pause(100)), limits=RequestLimits(max_audio_seconds=60))


def test_a_piped_stream_keeps_its_gaps():
    warnings = []
    samples = np.concatenate(
        list(read_pipe(io.BytesIO(two_beeps(WEBM, place=pause(8))), None, warnings=warnings))
    )
    assert beep_times(Recording(samples, np.zeros((1, 1), np.uint8))) == near(0.5, 10.5)
    assert ["missing near 1." in warning for warning in warnings] == [True]


@pytest.mark.parametrize("kind", [MKV, WEBM], ids=["mkv", "webm"])
def test_timestamps_that_jitter_change_no_sample(kind):
    jitter = np.random.default_rng(0).uniform
    shaky = two_beeps(kind, place=lambda time: time + jitter(0, 0.015) if time > 0.1 else time)
    assert np.array_equal(samples_of(decode(shaky)), samples_of(decode(two_beeps(kind))))


def placed(timestamps, level=lambda index: 0.5, end=np.inf):
    """The timeline and samples of frames that last 20 ms."""
    frames = [
        Frame(PcmBlock(np.full((1, 320), level(index), np.float32), 16000), 0.02, timestamp)
        for index, timestamp in enumerate(timestamps)
    ]
    timeline = Timeline()
    chunks = without_gaps(timeline.place(frames, Clock(0.0, end)))
    return timeline, np.concatenate([chunk.samples[0] for chunk in chunks])


@pytest.mark.parametrize("error", [-1000, 30])
def test_damaged_timestamps_that_come_back_move_nothing(error):
    timestamps = np.arange(500) * 0.02
    timestamps[100:150] += error
    timeline, samples = placed(timestamps)
    assert (len(samples), timeline.damaged_at, timeline.jumped_at) == (160_000, [], [])


def test_a_jump_past_the_stated_end_is_declared_and_not_believed():
    timestamps = np.arange(500) * 0.02
    timestamps[100:] += 1000
    timeline, samples = placed(timestamps, end=10)
    assert (len(samples), timeline.jumped_at) == (160_000, [pytest.approx(2)])


def test_sound_that_outlasts_its_timestamps_is_shortened_only_in_pauses():
    timeline, samples = placed(np.arange(3000) * 0.0198, lambda index: 0.5 if index % 100 < 70 else 0.001)
    assert timeline.seconds == pytest.approx(59.4, abs=0.06)
    assert np.count_nonzero(samples == 0.5) == 2100 * 320


@settings(max_examples=30)
@given(
    st.dictionaries(st.integers(1, 7), st.integers(1, 5), max_size=3),
    st.integers(0, 12_000),
    st.integers(0, 12_000),
)
def test_omissions_read_as_silence_and_are_never_heard(gaps, start, stop):
    stored = np.arange(1, 8 * FRAME_SAMPLES + 1, dtype=np.float32)
    omissions = [Omission(*gap) for gap in sorted(gaps.items())]
    expected = stored
    for frame, frames in reversed(omissions):
        expected = np.insert(expected, frame * FRAME_SAMPLES, np.zeros(frames * FRAME_SAMPLES))
    recording = Recording(stored, np.full((1, 8), 255, np.uint8), omissions=omissions)
    assert np.array_equal(recording.read(start, stop), expected[start:stop])
    for heard in (AudioChunk.whole(recording), AudioChunk.spoken(recording, 0, SpeechFilter())):
        assert np.array_equal(heard.samples(), stored)
        assert np.array_equal(expected[heard.on_timeline(np.arange(len(stored)))], stored)
        assert heard.speech().min() == 1
