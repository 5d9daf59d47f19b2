"""A file that is too long is refused before it is decoded, and a false duration refuses nothing."""

import struct

import numpy as np
import pytest

from stapes.audio.containers.track import TrackReader
from stapes.audio.decode import decode
from stapes.config.limits import RequestLimits
from stapes.errors import InvalidRequestError
from tests.audio.media import encode, tone

LIMITS = RequestLimits(max_audio_seconds=20)
SILENCE = np.zeros(30 * 16000, np.float32)


@pytest.fixture
def no_decoding(monkeypatch):
    monkeypatch.setattr(TrackReader, "frames", lambda _: pytest.fail("the file was decoded"))


def with_duration(flac, seconds):
    """The file, with another count of samples in its header."""
    return flac[:22] + struct.pack(">I", seconds * 16000) + flac[26:]


@pytest.mark.parametrize(
    ("container", "codec"),
    [
        ("wav", "pcm_s16le"),
        ("flac", "flac"),
        ("ogg", "libopus"),
        ("matroska", "flac"),
        ("mp4", "aac"),
        ("mpegts", "mp2"),
    ],
)
def test_a_long_file_is_refused_from_its_stated_duration(no_decoding, container, codec):
    with pytest.raises(InvalidRequestError, match=r"limit of 20 seconds \(--max-audio-seconds\)"):
        decode(encode(container, codec, SILENCE), limits=LIMITS)


@pytest.mark.parametrize(("container", "codec"), [("mp3", "libmp3lame"), ("adts", "aac")])
def test_a_long_bare_stream_is_refused_from_samples_of_its_bit_rate(no_decoding, container, codec):
    part = encode(container, codec, SILENCE, options={"write_xing": "0", "id3v2_version": "0"})
    with pytest.raises(InvalidRequestError, match="limit of 600 seconds"):
        decode(part * 30, limits=RequestLimits(max_audio_seconds=600))


def test_separate_channels_add_up(no_decoding):
    with pytest.raises(InvalidRequestError, match="over its channels"):
        decode(encode("flac", "flac", SILENCE.reshape(2, -1)), limits=LIMITS, separate=True)


def test_a_short_file_that_claims_to_be_long_is_decoded():
    with decode(with_duration(encode("flac", "flac", tone(2)), 90_000), limits=LIMITS) as recording:
        assert recording.duration == 2
        assert "cut short" in recording.warnings[0]


def test_a_duration_that_is_guessed_from_a_quiet_start_refuses_nothing():
    noise = np.random.default_rng(0).normal(0, 0.2, 6 * 16000).astype(np.float32)
    file = encode("adts", "aac", np.concatenate([SILENCE[: 12 * 16000], noise]))
    with decode(file, limits=LIMITS) as recording:
        assert recording.duration == pytest.approx(18, abs=0.2)


@pytest.mark.parametrize("stated", [0, 1])
def test_a_long_file_that_claims_to_be_short_is_counted_while_it_is_decoded(stated):
    with pytest.raises(InvalidRequestError, match="limit of 20 seconds"):
        decode(with_duration(encode("flac", "flac", SILENCE), stated), limits=LIMITS)
