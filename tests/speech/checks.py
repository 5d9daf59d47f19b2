"""What must hold for any model's results."""

import io
from itertools import pairwise

import av


def final_answer(answers):
    """Check the answers of `LLM.streaming_generate`, and return the last."""
    *earlier, last = answers
    assert all(b["fixed_text"].startswith(a["fixed_text"]) for a, b in pairwise(answers))
    assert all(a["text"].startswith(a["fixed_text"]) and not a["is_final"] for a in earlier)
    assert last["is_final"]
    assert last["text"] == last["fixed_text"] == last["transcript"].text
    assert [word for answer in answers for word in answer["words"]] == last["transcript"].words
    assert last["text"].encode().decode() == last["text"]
    return last


def cues(text):
    """Read subtitles with FFmpeg, as (start, end, text) in milliseconds."""
    name = "webvtt" if text.startswith("WEBVTT") else "srt"
    with av.open(io.BytesIO(text.encode()), format=name) as container:
        return [(p.pts, p.pts + p.duration, bytes(p).decode().strip()) for p in container.demux() if p.size]
