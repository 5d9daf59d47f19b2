import io
import wave
from pathlib import Path

import pytest

from stapes import StapesError
from stapes.audio.manifest import Clip
from stapes.bench.datasets import DatasetOptions, select_samples
from stapes.bench.samples import Sample
from tests.audio.media import encode, tone
from tests.bench.hub_copy import save_hub_copy
from tests.spoken import DOOR, KEYS, RIVER, TRAIN

CLIPS = [(clip.path, clip.text) for clip in (RIVER, DOOR, KEYS, TRAIN)]


def texts(**chosen):
    return [sample.clip.text for sample in select_samples(DatasetOptions(**{"kind": None} | chosen))]


@pytest.mark.parametrize("streaming", [True, False])
@pytest.mark.slow
def test_a_hub_data_set(tmp_path, streaming):
    hub = {
        "path": str(save_hub_copy(tmp_path / "set", CLIPS)),
        "subset": "clean",
        "split": "test",
        "streaming": streaming,
    }
    assert texts(**hub, shuffle=False, count=3, min_seconds=3) == [RIVER.text, KEYS.text, TRAIN.text]
    assert sorted(texts(**hub, oversample=False)) == sorted(text for _, text in CLIPS)
    assert texts(**hub, count=9) == texts(**hub, count=9) != texts(**hub, count=9, seed=1)
    for wrong in ({"split": "train"}, {"subset": "other"}):
        with pytest.raises(StapesError, match=r"cannot be loaded: .*(test|clean)"):
            texts(**hub | wrong)


def test_two_local_copies_with_one_name_are_told_apart(tmp_path):
    for count in (1, 2):
        copy = save_hub_copy(tmp_path / str(count) / "set", CLIPS[:count])
        assert len(texts(path=str(copy), subset="clean", split="test", streaming=False, count=0)) == count


def test_a_folder_with_references_beside_its_recordings(tmp_path):
    (tmp_path / "in").mkdir()
    for name in ("a.wav", "in/b.WAV"):
        (tmp_path / name).write_bytes(DOOR.path.read_bytes())
    (tmp_path / "a.txt").write_text("Hello", encoding="utf-8-sig")
    assert texts(path=str(tmp_path), count=0, shuffle=False) == ["Hello", None]
    (tmp_path / "c.mp3").write_text("not audio")
    with pytest.raises(StapesError, match=r"c\.mp3: the file cannot be decoded"):
        texts(path=str(tmp_path))


def test_a_clip_is_sent_as_wav_at_its_own_rate_or_as_it_is():
    clip = Clip(Path("a.flac"), content=encode("flac", "flac", [tone(1.5, 8000)] * 2, rate=8000))
    sample = Sample.from_clip(clip, as_wav=True)
    with wave.open(io.BytesIO(sample.data)) as file:
        assert (sample.name, file.getparams()[:4]) == ("audio.wav", (2, 2, 8000, 12000))
    same = Sample.from_clip(clip, as_wav=False)
    assert (same.name, same.data, same.seconds) == ("a.flac", clip.content, pytest.approx(1.5))


def test_the_track_in_the_clips_language_is_sent():
    dubbed = encode("matroska", "flac", tone(1), tone(2), tags=("ger", "eng"), default_track=0)
    for language, seconds in (("de", 1), ("en", 2)):
        sample = Sample.from_clip(Clip(Path("a.mkv"), language=language, content=dubbed), as_wav=True)
        with wave.open(io.BytesIO(sample.data)) as file:
            assert file.getnframes() == seconds * 16000
