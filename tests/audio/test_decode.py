import io
import os
import socket
import subprocess
import sys

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stapes.audio.decode import decode, from_array
from stapes.config.limits import RequestLimits
from stapes.errors import InvalidRequestError
from tests.audio.media import amplitude, encode, marked, samples_of, tone, wav
from tests.shared_speech import manifest, needs_speech

PCM = np.random.default_rng(0).integers(-32768, 32768, 40001).astype(np.int16)
FORMATS = [
    ("wav", "pcm_s24le", 44100),
    ("aiff", "pcm_s16be", 8000),
    ("caf", "pcm_s16be", 8000),
    ("flac", "flac", 22050),
    ("mp3", "libmp3lame", 16000),
    ("ogg", "libopus", 16000),
    ("webm", "libopus", 16000),
    ("mp4", "aac", 16000),
    ("adts", "aac", 16000),
    ("mpegts", "mp2", 32000),
]


@pytest.fixture(scope="module")
def files():
    return {kind: encode(kind, codec, tone(4, rate), rate=rate) for kind, codec, rate in FORMATS}


def refusal(function, *arguments, **options):
    with pytest.raises(InvalidRequestError) as caught:
        function(*arguments, **options)
    assert caught.value.param == "file"
    assert "\n" not in str(caught.value)
    return str(caught.value)


class Pipe(io.BytesIO):
    def seekable(self):
        return False

    def seek(self, *_):
        raise io.UnsupportedOperation


def test_native_format_is_exact_from_every_kind_of_source(tmp_path):
    path = tmp_path / "clip.mp3"  # A wrong suffix must not matter.
    path.write_bytes(wav(PCM))
    with path.open("rb") as file:
        for source in (path, str(path), wav(PCM), file, Pipe(wav(PCM))):
            samples = samples_of(decode(source))
            assert samples.dtype == np.float32
            assert np.array_equal(samples, PCM / 32768)
        assert not file.closed


@pytest.mark.parametrize("kind", [kind for kind, _, _ in FORMATS])
def test_containers_give_the_same_sound(files, kind):
    recording = decode(Pipe(files[kind]))
    assert recording.warnings == []
    assert recording.duration == pytest.approx(4, abs=0.11)
    assert amplitude(samples_of(recording)) == pytest.approx(0.5, abs=0.05)


@needs_speech
@pytest.mark.parametrize("row", manifest("formats/manifest.jsonl"), ids=lambda row: row["audio"].name)
def test_real_files_have_their_true_duration(row):
    with decode(row["audio"]) as recording:
        assert recording.duration == pytest.approx(row["duration"], abs=0.03)
        assert recording.warnings == []


def test_long_m4a_with_its_index_at_the_end_comes_through_a_pipe():
    data = encode("mp4", "alac", tone(60, 8000), rate=8000)
    assert data.index(b"moov") > 100_000
    assert len(samples_of(decode(Pipe(data)))) == 60 * 16000


@pytest.mark.parametrize(("kind", "codec"), [("adts", "aac"), ("mp3", "libmp3lame"), ("ogg", "libopus")])
def test_format_may_change_in_mid_stream(kind, codec):
    options = {"write_xing": "0", "id3v2_version": "0"} if kind == "mp3" else None
    first = encode(kind, codec, tone(1), options=options)
    second = encode(kind, codec, np.stack([tone(1, 48000, 1000)] * 2), rate=48000, options=options)
    samples = samples_of(decode(first + second))
    assert len(samples) / 16000 == pytest.approx(2, abs=0.2)
    assert amplitude(samples[4000:12000]) > 0.4
    assert amplitude(samples[-12000:-4000], 1000) > 0.4


def test_opposed_channels_do_not_cancel():
    half = PCM // 2
    assert np.array_equal(samples_of(decode(wav(np.stack([half, -half], axis=1)))), half / 32768)


def test_call_keeps_both_sides():
    left, right = np.pad(tone(1, 8000), (0, 8000)), np.pad(tone(1, 8000, 1000), (8000, 0))
    samples = samples_of(decode(wav(np.stack([left, right], axis=1) * 32767, 8000)))
    assert len(samples) == 32000
    assert amplitude(samples[:16000]) == pytest.approx(0.25, abs=0.01)
    assert amplitude(samples[16000:], 1000) == pytest.approx(0.25, abs=0.01)


def test_any_one_of_many_channels_is_heard():
    pcm = np.zeros((16000, 10))
    pcm[:, 9] = tone(1) * 32767
    assert amplitude(samples_of(decode(wav(pcm)))) == pytest.approx(0.05, abs=0.001)


def test_default_track_is_used_and_the_others_declared():
    recording = decode(encode("matroska", "flac", tone(1), tone(1, hertz=1000), default_track=1))
    assert recording.warnings == ["The file has 2 audio tracks, and only track 2 was used."]
    assert amplitude(samples_of(recording), 1000) > 0.4


@pytest.mark.parametrize("kind", ["wav", "aiff", "caf", "flac", "mp3", "ogg", "webm", "adts"])
def test_truncation_is_declared(files, kind):
    with decode(files[kind][: len(files[kind]) * 2 // 3]) as recording:
        assert 1.5 < recording.duration < 3.5
        assert "damaged" in recording.warnings[0]


def test_truncation_of_mp3_without_a_stated_size_is_declared():
    with decode(encode("mp3", "libmp3lame", tone(1), options={"write_xing": "0"})[:-20]) as recording:
        assert "damaged" in recording.warnings[0]


@pytest.mark.parametrize("filler", [bytes(1000), PCM.tobytes()[:1000]], ids=["zeros", "noise"])
@pytest.mark.parametrize("kind", ["flac", "mp3", "ogg", "webm", "mp4", "adts"])
def test_damage_midway_is_declared(files, kind, filler):
    data, middle = files[kind], len(files[kind]) // 2
    with decode(data[:middle] + filler + data[middle + len(filler) :]) as recording:
        assert recording.duration > 1.5
        assert "damaged" in recording.warnings[0]


def test_audio_past_the_size_in_a_wav_header_is_declared():
    with decode(wav(PCM) + PCM.tobytes()) as recording:
        assert "there may be more" in recording.warnings[0]


@pytest.mark.parametrize("kind", ["wav", "flac", "mp3", "ogg", "adts"])
def test_an_appended_tag_is_not_damage(files, kind):
    with decode(files[kind] + b"TAG" + bytes(125)) as recording:
        assert recording.warnings == []


def test_audio_after_a_hole_keeps_its_time(files):
    data = files["flac"]
    with decode(data[: len(data) // 3] + data[len(data) // 2 :]) as recording:
        assert recording.duration == pytest.approx(4, abs=0.01)
        assert "damaged or missing near" in recording.warnings[0]


def test_whole_frames_missing_from_a_tagged_mp3_are_declared():
    data = encode("mp3", "libmp3lame", tone(10))
    with av.open(io.BytesIO(data)) as container:
        starts = [packet.pos for packet in container.demux() if packet.size]
    picture = b"ID3\3\0\0\0\2\0\0" + bytes(2 << 14)  # A tag larger than what is removed.
    with (
        decode(picture + data) as whole,
        decode(picture + data[: starts[100]] + data[starts[130] :]) as holed,
    ):
        assert whole.warnings == []
        assert "cut short or damaged" in holed.warnings[-1]


@pytest.mark.parametrize("rate", [8000, 16000, 44100])
def test_channels_can_be_kept_apart(rate):
    with decode(
        encode("flac", "flac", [tone(3, rate), tone(3, rate, 900)], rate=rate), separate=True
    ) as call:
        assert (call.channels, call.duration) == (2, 3)
        sides = [call.read(0, 48000, channel) for channel in (0, 1)]
    assert [amplitude(side, hertz) for side in sides for hertz in (440, 900)] == pytest.approx(
        [0.5, 0, 0, 0.5], abs=0.01
    )


def test_channels_that_come_and_go_keep_their_places_or_are_refused():
    mono, stereo = encode("ogg", "libopus", tone(1)), encode("ogg", "libopus", [tone(1), tone(1)])
    with decode(stereo + mono, separate=True) as recording:
        assert [amplitude(recording.read(20000, 30000, channel)) for channel in (0, 1)] == pytest.approx(
            [0.5, 0], abs=0.05
        )
    with pytest.raises(InvalidRequestError, match="from 1 to 2 channels"):
        decode(mono + stereo, separate=True)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(kind=st.sampled_from([kind for kind, _, _ in FORMATS]), at=st.integers(0, 200), junk=st.binary())
def test_a_damaged_header_gives_finite_samples_or_a_refusal(files, kind, at, junk):
    data = files[kind][:at] + junk + files[kind][at + len(junk) : 8000]
    try:
        assert np.isfinite(samples_of(decode(data, limits=RequestLimits(max_audio_seconds=30)))).all()
    except InvalidRequestError as error:
        assert error.param == "file"


def test_refusals_name_the_cause(tmp_path):
    assert "empty" in refusal(decode, b"")
    assert "empty" in refusal(decode, wav(PCM[:0]))
    assert "cannot be decoded" in refusal(decode, b"This is a letter, not a recording. " * 50)
    assert refusal(decode, tmp_path / "absent.wav") == "the file cannot be read: no such file or directory"
    assert "is a directory" in refusal(decode, tmp_path)
    assert "binary file" in refusal(decode, io.StringIO("text"))
    assert "sample rate" in refusal(decode, wav(PCM, rate=1))
    assert "not finite" in refusal(decode, encode("wav", "pcm_f32le", tone(1) * np.nan))
    assert "as large as" in refusal(decode, encode("wav", "pcm_f32le", tone(1) * 1e30))


def test_video_without_sound_is_refused():
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as output:
        stream = output.add_stream("mpeg4", rate=1, width=16, height=16)
        output.mux(stream.encode(av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))))
        output.mux(stream.encode(None))
    assert "no audio stream" in refusal(decode, file)


def test_limit_is_counted_while_decoding():
    class Watched(io.BytesIO):
        total = 0

        def read(self, count):
            self.total += count
            return super().read(count)

    assert (
        len(samples_of(decode(wav(np.zeros(44100), 44100), limits=RequestLimits(max_audio_seconds=1))))
        == 16000
    )
    assert "limit of 1 seconds" in refusal(
        decode, wav(np.zeros(16001)), limits=RequestLimits(max_audio_seconds=1)
    )
    file = Watched(wav(np.ones(16000 * 300, np.int16)))
    assert "limit" in refusal(decode, file, limits=RequestLimits(max_audio_seconds=1))
    assert file.total < len(file.getvalue()) / 4


@pytest.mark.parametrize("sniffed", [True, False])
def test_playlists_and_addresses_open_nothing(tmp_path, monkeypatch, files, sniffed):
    if not sniffed:  # FFmpeg itself must refuse too, for the kinds of playlist that we do not recognise.
        monkeypatch.setattr("stapes.audio.containers.track._PLAYLIST_STARTS", ())
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private.aac").write_bytes(files["adts"])
    hls = "#EXTM3U\n#EXT-X-TARGETDURATION:4\n#EXTINF:4,\n{}\n#EXT-X-ENDLIST\n"
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.aac"
        for text in ("ffconcat version 1.0\nfile private.aac\n", hls.format("private.aac"), hls.format(url)):
            (tmp_path / "list.m3u8").write_text(text)
            assert ("playlist" if sniffed else "cannot be decoded") in refusal(decode, "list.m3u8")
        for path in (url, "concat:private.aac", "file:private.aac"):
            assert "no such file" in refusal(decode, path)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_decoding_is_quiet_and_starts_no_threads(files, capfd):
    counts = {len(os.listdir("/proc/self/task"))}

    class Watched(io.BytesIO):
        def read(self, count):
            counts.add(len(os.listdir("/proc/self/task")))
            return super().read(count)

    before = max(counts)
    for kind in ("flac", "wav", "mp3"):
        decode(Watched(files[kind][:-999])).close()
    assert max(counts) == before
    assert capfd.readouterr().err == ""


def test_light_modules_do_not_import_pyav():
    modules = "stapes.audio.recording, stapes.audio.chunking, stapes.audio.decoder_pool"
    code = f"import sys, {modules}; sys.exit('av' in sys.modules or 'torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    "samples",
    [
        [0.5, -0.5, 0.0],
        [16384, -16384, 0],
        np.array([192, 64, 128], np.uint8),
        np.array([2**14, -(2**14), 0], ">i2"),
        np.array([2**30, -(2**30), 0], np.int32),
        np.array([0.5, -0.5, 0], np.float16),
        [[0.5, -0.5, 0.0]] * 2,
        [[0.5, 0.5], [-0.5, -0.5], [0.0, 0.0]],
    ],
)
def test_arrays_are_scaled_by_type_on_either_axis(samples):
    assert samples_of(from_array(samples)).tolist() == [0.5, -0.5, 0]


@pytest.mark.parametrize("rate", [8000, np.int64(44100), 96000.0])
def test_arrays_are_resampled_without_seams(rate):
    samples = samples_of(from_array(tone(5, rate), rate))
    assert len(samples) == 80000
    assert np.abs(samples - tone(5))[100:-100].max() < 1e-3


def test_resampling_does_not_alias():
    assert np.abs(samples_of(from_array(tone(1, 48000, 12000), 48000)))[100:-100].max() < 1e-3


@pytest.mark.parametrize(
    ("samples", "rate", "cause"),
    [
        ([], 16000, "empty"),
        ([0.0, np.inf], 16000, "not finite"),
        ([1e300], 16000, "as large as"),
        (["a"], 16000, "floats or integers"),
        ([[0.0], [0.0, 1.0]], 16000, "array"),
        (np.zeros((2, 2, 2)), 16000, "axes"),
        (np.zeros((80, 3000)), 16000, "80 channels"),
        *[([0.0], rate, "sample rate") for rate in (0, -1, 16, 10**30, 16000.5, np.nan, "16000", None)],
    ],
)
def test_bad_arrays_are_refused(samples, rate, cause):
    assert cause in refusal(from_array, samples, rate)


@pytest.mark.parametrize("make", [from_array, marked])
def test_read_slices_and_copies(make):
    samples = tone(0.1)
    with make(samples.copy()) as recording:
        recording.read(0, 100)[:] = 9
        for start, stop in [(0, 100), (1500, 9999), (5, 5), (2000, 3000), (9, 3)]:
            assert np.array_equal(recording.read(start, stop), samples[start:stop])
