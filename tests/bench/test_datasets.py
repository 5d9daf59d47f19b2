import io
import json
import wave
from pathlib import Path

import pytest

from stapes import StapesError
from stapes.audio.manifest import Clip, load_manifest
from stapes.bench.datasets import DatasetOptions, select_samples
from stapes.bench.samples import Sample
from tests.audio.media import encode, tone
from tests.bench.hub_copy import save_hub_copy
from tests.spoken import DOOR, KEYS, RIVER, TRAIN

CLIPS = [(clip.path, clip.text) for clip in (RIVER, DOOR, KEYS, TRAIN)]
ROWS = [
    {"audio": "a/1.flac", "text": "Caf\xe9", "duration": 2},
    {"audio": "2.wav", "prompt": "Hi", "language": "de"},
]
LINES = "\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS)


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


@pytest.mark.parametrize(
    "saved",
    [
        LINES.encode(),
        LINES.encode("utf-8-sig"),
        LINES.encode("utf-16"),
        f"\n{LINES}\n\n".replace("\n", "\r\n").encode(),
        LINES.replace("\n", "\r").encode(),
        json.dumps(ROWS, indent=2).encode(),
        "".join(json.dumps(row, indent=2) for row in ROWS).encode(),
        LINES.replace("a/1", "a\\\\1")
        .replace(": 2}", ': "2.0"}')
        .replace('"de"', '"de-DE", "text": null')
        .encode(),
        LINES.replace('"audio"', '"audio_filepath"').replace('"text"', '"Transcript "').encode(),
    ],
    ids=range(9),
)
def test_manifests_as_people_save_them(tmp_path, saved):
    (tmp_path / "m.jsonl").write_bytes(saved)
    assert load_manifest(tmp_path / "m.jsonl") == [
        Clip(tmp_path / "a/1.flac", "Caf\xe9", 2.0),
        Clip(tmp_path / "2.wav", language="de", prompt="Hi"),
    ]


@pytest.mark.parametrize(
    ("saved", "complaint"),
    [
        (f"\n{LINES}".encode("cp1252"), "line 2: it is not UTF-8"),
        (b"audio,text\na.wav,Hi", "line 1: it is not JSON"),
        (LINES[:-3].encode(), "line 2: it is not JSON at column"),
        (b'{"audio": "a"}\n\n{"wav": "b"}', "line 3: it has no audio; its keys are wav"),
        (b'{"audio": "a", "text": "b", "Text": "c"}', "stands twice"),
        (b'{"audio": "a", "text": 7}', "text must be text"),
        (b'{"audio": "a", "duration": "2,5"}', "not '2,5'"),
        (b'"a.wav"', "expected an object"),
    ],
)
def test_a_manifest_that_cannot_be_read_names_the_cause(tmp_path, saved, complaint):
    (tmp_path / "m.jsonl").write_bytes(saved)
    with pytest.raises(StapesError, match=complaint):
        load_manifest(tmp_path / "m.jsonl")
