"""A transcript as paragraphs that people edit, and the transcript that their edits make of it.

The model's own transcript is never changed. The edition is stored beside it, and laid over it for a download.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from stapes.errors import InvalidRequestError
from stapes.server.protocol.paragraphs import (
    Edition,
    EditRequest,
    Paragraph,
    ParagraphWord,
    without_controls,
)
from stapes.speech.saved import joined_text
from stapes.speech.segments import PAUSES
from stapes.speech.transcript import Segment, Transcript, Word, speaker_label, written_language
from stapes.speech.words import ends_sentence, takes_space

# A paragraph ends at a pause this long after a sentence, or with the segment that brings it to this length.
_PAUSE_SECONDS = 2
_LONG_PARAGRAPH_CHARACTERS = 400


def first_edition(transcript: Transcript) -> Edition:
    """Group the segments into paragraphs. Separate channels count as speakers."""
    paragraphs: list[Paragraph] = []
    names: dict[int, str] = {}
    length = 0
    for before, segment in zip([None, *transcript.segments], transcript.segments, strict=False):
        speaker = segment.speaker if segment.channel is None else segment.channel
        if speaker is not None:
            names[speaker] = speaker_label(segment) or ""
        words = [_plain(word) for word in segment.words if without_controls(word.word).strip()]
        if before is None or speaker != paragraphs[-1]["speaker"] or _ends_paragraph(before, segment, length):
            paragraphs.append({"start": segment.start, "speaker": speaker, "words": []})
            length = 0
        if words and not words[0]["word"][0].isspace() and before:
            words[0]["word"] = _space_after(before, transcript) + words[0]["word"]
        paragraphs[-1]["words"] += words
        length += len(segment.text)
    speakers = [names.get(number, "") for number in range(max(names, default=-1) + 1)]
    return {"speakers": speakers, "paragraphs": paragraphs}


def _plain(word: Word) -> ParagraphWord:
    text, probability = without_controls(word.word), round(word.probability, 3)
    return {"word": text, "start": word.start, "end": word.end, "probability": probability}


def _ends_paragraph(before: Segment, segment: Segment, length: int) -> bool:
    if before.language != segment.language:
        return True
    if not ends_sentence(before.text):  # Some models write no full stops at all.
        return length >= 2 * _LONG_PARAGRAPH_CHARACTERS
    return length >= _LONG_PARAGRAPH_CHARACTERS or segment.start - before.end >= _PAUSE_SECONDS


def _space_after(segment: Segment, transcript: Transcript) -> str:
    return " " if takes_space(segment.text, written_language(transcript.task, segment.language)) else ""


def with_changes(edition: Edition, request: EditRequest) -> Edition:
    paragraphs = list(edition["paragraphs"])
    for change in request.changes:
        if change.index + change.count > len(paragraphs):
            message = f"a change reaches past the end of the {len(paragraphs)} paragraphs"
            raise InvalidRequestError(message, "changes")
        paragraphs[change.index : change.index + change.count] = change.model_dump()["paragraphs"]
    speakers = edition["speakers"] if request.speakers is None else request.speakers
    return {"speakers": speakers, "paragraphs": paragraphs}


def text_of(edition: Edition) -> str:
    texts = ("".join(word["word"] for word in each["words"]) for each in edition["paragraphs"])
    return " ".join([*texts, *edition["speakers"]])


def edited(transcript: Transcript, edition: Edition) -> Transcript:
    """A sentence that was left alone keeps its tokens and their scores. One that was changed has none."""
    if not transcript.segments:
        return transcript
    originals = sorted(transcript.segments, key=lambda segment: segment.start)
    starts = [segment.start for segment in originals]
    by_first_word = {(each.words[0].start, each.words[0].end): each for each in originals}
    has_speakers = any(paragraph["speaker"] is not None for paragraph in edition["paragraphs"])
    channels = {segment.channel for segment in originals}
    segments: list[Segment] = []
    for paragraph in edition["paragraphs"]:
        speaker = (paragraph["speaker"] or 0) if has_speakers else None
        words = [Word(**word, token_count=0) for word in paragraph["words"]]
        for index, sentence in enumerate(_sentences(words, by_first_word)):
            first = sentence[0]
            nearest = originals[max(bisect_right(starts, first.start) - 1, 0)]
            segment = _with_words(by_first_word.get((first.start, first.end), nearest), sentence)
            if not index:
                segment = _with_space(
                    segment, _space_after(segments[-1] if segments else segment, transcript)
                )
            segments.append(_with_speaker(segment, speaker, edition["speakers"], channels))
    return replace(transcript, segments=segments, text=joined_text(segments, transcript.task))


def _sentences(words: list[Word], openings: dict[tuple[float, float], Segment]) -> Iterator[list[Word]]:
    first = 0
    for index, (before, word) in enumerate(pairwise(words), start=1):
        is_pause = word.start - before.end >= PAUSES.segment_break_seconds
        if is_pause or ends_sentence(before.word) or (word.start, word.end) in openings:
            yield words[first:index]
            first = index
    if words:
        yield words[first:]


def _with_words(segment: Segment, words: list[Word]) -> Segment:
    text = "".join(word.word for word in words)
    times = [[(word.start, word.end) for word in each] for each in (words, segment.words)]
    if text.strip() == segment.text.strip() and times[0] == times[1]:
        return _with_space(segment, " " if text[0].isspace() else "")
    start, end = min(word.start for word in words), max(word.end for word in words)
    return replace(segment, text=text, words=words, start=start, end=end, tokens=[], logprobs=[])


def _with_space(segment: Segment, space: str) -> Segment:
    """Make it begin with `space`, as the formats join segments as they are."""
    first, *others = segment.words
    first = replace(first, word=space + first.word.lstrip())
    return replace(segment, text=space + segment.text.lstrip(), words=[first, *others])


def _with_speaker(
    segment: Segment, speaker: int | None, names: Sequence[str], channels: set[int | None]
) -> Segment:
    if speaker in channels:
        segment = replace(segment, channel=speaker, speaker=None, speaker_name=None)
    else:
        segment = replace(segment, channel=None, speaker=speaker, speaker_name=None)
    name = names[speaker] if speaker is not None and speaker < len(names) else ""
    return replace(segment, speaker_name=name) if name not in ("", speaker_label(segment)) else segment
