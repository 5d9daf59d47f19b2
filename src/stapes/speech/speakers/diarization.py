"""Who said each word: find the turns, embed their voices, cluster those, and label the words."""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby, islice

from stapes.audio.recording import Recording
from stapes.speech.options import TranscriptionOptions
from stapes.speech.speakers import turns
from stapes.speech.speakers.attribution import speakers_of_words
from stapes.speech.speakers.clustering import find_speakers
from stapes.speech.speakers.voices import SCALES, SpeakerModels, embed_voices, similarities
from stapes.speech.transcript import Segment, Transcript, Word, with_speaker_names


async def with_speakers(
    transcript: Transcript, recording: Recording, models: SpeakerModels, options: TranscriptionOptions
) -> Transcript:
    """Return the transcript with a speaker for each segment. A segment is split where the speaker changes."""
    counts = options.speaker_counts
    speakers = await _speakers_of(transcript.words, recording, models, counts)
    remaining = iter(speakers)
    segments: list[Segment] = []
    for segment in transcript.segments:
        segments += _split(segment, list(islice(remaining, len(segment.words))))
    warnings, found = list(transcript.warnings), len(set(speakers))
    if 0 < found < counts.start:
        warnings.append(f"only {found} of the {counts.start} speakers could be told apart")
    return with_speaker_names(
        replace(transcript, segments=segments, warnings=warnings), options.speaker_names
    )


async def _speakers_of(
    words: Sequence[Word], recording: Recording, models: SpeakerModels, counts: range
) -> list[int]:
    speech = await asyncio.to_thread(turns.speech_around, recording, words, turns.TURNS.margin_seconds)
    if not speech.spans or counts[-1] == 1:
        return [0] * len(words)
    setup = await models.load()
    windows = await turns.segment(models, speech) if setup.can_segment else None
    frames = await asyncio.to_thread(turns.frames_of, words, speech)
    clips = await asyncio.to_thread(turns.voice_clips, windows, speech, words, frames)
    if not clips:
        return [0] * len(words)
    voices = await embed_voices(models, speech, [turns.samples_of(clip) for clip in clips])

    def attribute() -> list[int]:
        scale = SCALES[setup.voice_model]
        speakers = find_speakers(clips, voices, windows, scale, counts)
        scores = similarities(voices, speakers) / scale.spread
        return speakers_of_words(words, frames, clips, scores, windows, counts.start)

    return await asyncio.to_thread(attribute)


def _split(segment: Segment, speakers: list[int]) -> Iterator[Segment]:
    """Yield a segment for each run of words that have the same speaker."""
    first = 0
    for speaker, run in groupby(zip(speakers, segment.words, strict=True), lambda pair: pair[0]):
        words = [word for _, word in run]
        stop = first + sum(word.token_count for word in words)
        yield replace(
            segment,
            text="".join(word.word for word in words),
            start=words[0].start,
            end=words[-1].end,
            speaker=speaker,
            words=words,
            tokens=segment.tokens[first:stop],
            logprobs=segment.logprobs[first:stop],
        )
        first = stop
