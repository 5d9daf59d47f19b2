import io
import os
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stapes import InvalidRequestError
from stapes.audio.pcm import PcmReader
from stapes.audio.pipe import read_pipe
from tests.audio.media import amplitude, encode, tone, wav


def pcm16(samples):
    return (samples * 32767).astype("<i2").tobytes()


@given(st.sampled_from([8000, 16000, 24000, 44100]), st.integers(31, 5000))
def test_the_size_of_the_pieces_changes_nothing(rate, size):
    def read(size):
        reader = PcmReader(rate=rate)
        return np.concatenate(
            [*(reader.read(data[i : i + size]) for i in range(0, len(data), size)), reader.drain()]
        )

    data = pcm16(tone(0.2, rate))
    assert len(whole := read(len(data))) == 3200
    assert amplitude(whole) == pytest.approx(0.5, abs=0.01)
    assert np.allclose(read(size), whole, atol=1e-6)


@pytest.mark.parametrize(
    ("encoding", "codes", "values"),
    [("mulaw", b"\xff\x80\x00", [0, 32124, -32124]), ("alaw", b"\xd5\xaa\x2a", [8, 32256, -32256])],
)
def test_g711(encoding, codes, values):
    assert (PcmReader(encoding).read(codes) * 32768).tolist() == values


STREAMS = {
    "bare": pcm16(tone(6)),
    "wav": wav(np.stack([tone(6, 44100), -tone(6, 44100)], 1) * 32767, 44100),
    "ogg": encode("ogg", "libopus", tone(6)),
    "flac": encode("flac", "flac", tone(6)),
    "mp3": encode("mp3", "libmp3lame", tone(6)),
}


@pytest.mark.parametrize("kind", STREAMS)
def test_a_pipe_gives_audio_before_it_has_ended(kind):
    def write():
        with open(writing, "wb", buffering=0) as pipe:
            pipe.write(data[: len(data) * 3 // 4])
            in_time.append(has_begun.wait(30))
            pipe.write(data[len(data) * 3 // 4 :])

    (reading, writing), data, has_begun, in_time = os.pipe(), STREAMS[kind], threading.Event(), []
    threading.Thread(target=write).start()
    with open(reading, "rb") as pipe:
        samples = np.concatenate([block for block in read_pipe(pipe, None) if not has_begun.set()])
    assert in_time == [True]
    assert len(samples) == pytest.approx(96000, abs=2000)
    assert amplitude(samples) == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize(
    ("data", "rate", "complaint"),
    [
        (b"\0\0\0\x20ftypM4A ", None, "MP4"),
        (STREAMS["wav"], 8000, "its own rate"),
        (b"OggS" * 99, None, "decoded"),
    ],
    ids=range(3),
)
def test_a_pipe_that_cannot_be_read(data, rate, complaint):
    with pytest.raises(InvalidRequestError, match=complaint):
        list(read_pipe(io.BytesIO(data), rate))
