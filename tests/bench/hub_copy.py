"""A data set in the layout that openslr/librispeech_asr has on the hub."""

import json

import pyarrow as pa
import pyarrow.parquet as pq

CARD = """---
configs:
- config_name: clean
  data_files:
  - split: test
    path: clean/test/*.parquet
---
"""
FEATURES = {
    "audio": {"sampling_rate": 16000, "_type": "Audio"},
    **{name: {"dtype": "string", "_type": "Value"} for name in ("file", "text", "id")},
}


def save_hub_copy(folder, clips):
    """`clips` are pairs of a path and its text."""
    rows = [
        {
            "audio": {"bytes": path.read_bytes(), "path": path.name},
            "file": path.name,
            "text": text,
            "id": path.stem,
        }
        for path, text in clips
    ]
    described = {"huggingface": json.dumps({"info": {"features": FEATURES}})}
    (folder / "clean/test").mkdir(parents=True)
    pq.write_table(pa.Table.from_pylist(rows, metadata=described), folder / "clean/test/0000.parquet")
    (folder / "README.md").write_text(CARD)
    return folder
