import json

import pytest

from stapes import StapesError
from stapes.audio.manifest import Clip, load_manifest

ROWS = [
    {"audio": "a/1.flac", "text": "Caf\xe9", "duration": 2},
    {"audio": "2.wav", "prompt": "Hi", "language": "de"},
]
LINES = "\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS)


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
