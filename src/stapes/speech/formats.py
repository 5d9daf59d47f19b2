"""A transcript in each format that the server and the command give."""

import json
import math
from collections.abc import Collection, Iterable
from dataclasses import asdict
from itertools import chain, groupby
from typing import Any

from stapes.errors import InvalidRequestError
from stapes.speech.subtitles.files import to_srt, to_tsv, to_vtt
from stapes.speech.subtitles.options import SubtitleOptions
from stapes.speech.transcript import Segment, TokenLogprob, Transcript, Word, speaker_label, speaker_letter

FORMATS = ("json", "text", "verbose_json", "diarized_json", "srt", "vtt", "tsv")
_SUBTITLE_WRITERS = {"srt": to_srt, "vtt": to_vtt}
_SEGMENT_FIELDS = (
    *("seek", "start", "end", "text", "language", "tokens"),
    *("temperature", "avg_logprob", "compression_ratio", "no_speech_prob"),
)


def render(transcript: Transcript, name: str, extras: Collection[str] = (), **options: Any) -> str:
    """Write the transcript in the format `name`, which is one of FORMATS.

    `extras` are what the JSON formats should also hold: `segment`, `word`, `logprobs`, `srt` or `vtt`.
    `options` shape the subtitles, as in `max_line_width=32`.
    """
    subtitles = SubtitleOptions.parse(options)
    subtitles.refuse_unless(has_subtitles([name, *extras]))
    match name:
        case "text":
            return _plain_text(transcript)
        case "srt" | "vtt":
            return _SUBTITLE_WRITERS[name](transcript, subtitles)
        case "tsv":
            return to_tsv(transcript)
        case "json":
            body = summary(transcript, extras, **options)
        case "verbose_json":
            body = _description(transcript) | summary(transcript, {"segment", *extras}, **options)
        case "diarized_json":
            body = _description(transcript) | summary(transcript, extras, **options)
            body["segments"] = diarized_segments(transcript)
        case _:
            raise InvalidRequestError(f"format must be one of {', '.join(FORMATS)}, not {name!r}", "format")
    usage = {"type": "duration", "seconds": math.ceil(transcript.duration)}
    return json.dumps(body | {"usage": usage}, ensure_ascii=False) + "\n"


def has_subtitles(formats: Iterable[str]) -> bool:
    return any(name in _SUBTITLE_WRITERS for name in formats)


def warnings_for(transcript: Transcript, name: str, extras: Collection[str] = ()) -> list[str]:
    """Return the transcript's warnings, and one about estimated times if this format rests on them."""
    rests_on_times = (
        name not in ("json", "text")
        or {"segment", "word", "srt", "vtt"} & {*extras}
        or any(map(speaker_label, transcript.segments))
    )
    warnings = list(transcript.warnings)
    if rests_on_times and not transcript.timed:
        warnings.append("this model gives no times, so they are estimated from the length of the text")
    return warnings


def _description(transcript: Transcript) -> dict[str, Any]:
    return {"task": transcript.task, "language": transcript.language or "", "duration": transcript.duration}


def diarized_segments(transcript: Transcript) -> list[dict[str, Any]]:
    """Return the segments as OpenAI's diarized_json has them."""
    if not all(map(speaker_label, transcript.segments)):
        raise InvalidRequestError(
            "diarized_json needs a transcript made with spk or separate channels", "spk"
        )
    return [
        {
            "type": "transcript.text.segment",
            "id": f"seg_{index}",
            **{name: getattr(segment, name) for name in ("start", "end", "text")},
            "speaker": segment.speaker_name or speaker_letter(segment),
        }
        for index, segment in enumerate(transcript.segments)
    ]


def summary(transcript: Transcript, extras: Collection[str], **options: Any) -> dict[str, Any]:
    """Return the body of the `json` format, on which the other JSON formats build."""
    segments = transcript.segments
    body: dict[str, Any] = {
        "text": transcript.text,
        "languages": [{"code": code} for code in transcript.languages],
        "warnings": warnings_for(transcript, "json", extras),
    }
    if transcript.skipped:
        body["skipped"] = [
            {k: v for k, v in asdict(gap).items() if v is not None} for gap in transcript.skipped
        ]
    words_by_segment = []
    if "word" in extras:
        words_by_segment = [[_word(word, segment) for word in segment.words] for segment in segments]
    # Only segments can say who said what.
    if "segment" in extras or any(map(speaker_label, segments)):
        body["segments"] = [
            {"id": index, **{name: getattr(segment, name) for name in _SEGMENT_FIELDS}, **_source(segment)}
            for index, segment in enumerate(segments)
        ]
        for entry, words in zip(body["segments"], words_by_segment, strict=False):
            entry["words"] = words  # where FunASR's clients look for them
    if "word" in extras:
        body["words"] = sorted(chain.from_iterable(words_by_segment), key=lambda word: word["start"])
    if "logprobs" in extras:
        body["logprobs"] = logprob_entries(token for segment in segments for token in segment.logprobs)
    return body | {name: render(transcript, name, **options) for name in _SUBTITLE_WRITERS if name in extras}


def logprob_entries(tokens: Iterable[TokenLogprob]) -> list[dict[str, Any]]:
    """List tokens as OpenAI's `logprobs` does. Part of a character is written as its escaped bytes."""
    return [
        {"token": data.decode(errors="backslashreplace"), "bytes": list(data), "logprob": logprob}
        for data, logprob in tokens
    ]


def _word(word: Word, segment: Segment) -> dict[str, Any]:
    times = {"start": word.start, "end": word.end}
    return {"word": word.word.strip(), **times, "probability": word.probability, **_source(segment)}


def _source(segment: Segment) -> dict[str, Any]:
    """Return the fields that name the segment's speaker or channel, if it has one."""
    speaker = None if segment.speaker is None else f"SPK{segment.speaker}"
    fields = {"speaker": speaker, "channel": segment.channel, "speaker_name": segment.speaker_name}
    return {name: value for name, value in fields.items() if value is not None}


def _plain_text(transcript: Transcript) -> str:
    """Write the text on one line, or on a labelled line for each change of speaker or channel."""
    if not any(map(speaker_label, transcript.segments)):
        return transcript.text + "\n"
    lines = []
    for label, segments in groupby(transcript.segments, speaker_label):
        text = "".join(segment.text for segment in segments)
        lines.append(f"{label}: {' '.join(text.split())}\n")
    return "".join(lines)
