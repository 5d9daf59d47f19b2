"""A job's text, read from the store: finished or not, and with its edits or without. All of it blocks."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from msgspec import msgpack

from stapes.server.jobs.editions import edited, first_edition
from stapes.server.jobs.store import Job, JobStore, Result
from stapes.server.protocol.jobs import JobRequest
from stapes.server.protocol.paragraphs import Edition
from stapes.speech.saved import joined_text
from stapes.speech.segments import make_segments
from stapes.speech.terms.replacements import Corrections, corrected
from stapes.speech.transcript import Transcript, languages_of, with_speaker_names
from stapes.speech.transcription.journal import FinishedWindow


class TextSoFar(NamedTuple):
    transcript: Transcript
    awaits_speakers: bool  # They are told apart only at the end.

    def as_stopped(self) -> Transcript:
        end = max((segment.end for segment in self.transcript.segments), default=0)
        warnings = [f"the transcription was stopped before the end, so the text ends at {end:.1f} s"]
        if self.awaits_speakers:
            warnings.append("speakers are told apart only at the end, so this text has none")
        return replace(self.transcript, warnings=warnings + self.transcript.warnings)


def model_transcript(result: Result) -> Transcript:
    return msgpack.decode(result.transcript, type=Transcript)


def current_edition(result: Result) -> Edition:
    if result.edition is None:
        return first_edition(model_transcript(result))
    return msgpack.decode(result.edition, type=Edition)


def current_transcript(result: Result) -> Transcript:
    transcript = model_transcript(result)
    return transcript if result.edition is None else edited(transcript, current_edition(result))


def finished_windows(store: JobStore, job: Job) -> dict[int, list[FinishedWindow]]:
    """By channel, in order."""
    windows = defaultdict(list)
    for channel, window in store.windows(job):
        windows[channel].append(msgpack.decode(window, type=FinishedWindow))
    return windows


def text_so_far(store: JobStore, job: Job) -> TextSoFar | None:
    """The text of an unfinished job's windows. None if the job has ended."""
    windows = finished_windows(store, job)
    if (form := store.form(job)) is None:  # Read last, since the windows go together with it.
        return None
    options = JobRequest.parse(form | {"file": b""}).to_params().options
    is_separate = options.channels == "separate"
    results = [(channel, window.result) for channel, own in windows.items() for window in own]
    pieces = [
        (channel if is_separate else None, each) for channel, result in results for each in result.pieces
    ]
    segments = [segment for channel, piece in pieces for segment in make_segments(piece, channel)]
    segments.sort(key=lambda segment: segment.start)
    warnings = [warning for _, result in results for warning in result.warnings]
    transcript = Transcript(
        text=joined_text(segments, options.task),
        language=next(iter(languages_of(segments)), None),
        duration=max([job.duration or 0, *(segment.end for segment in segments)]),
        task=options.task,
        segments=segments,
        timed=all(piece.timed for _, piece in pieces),
        skipped=[],
        tokens=[token for segment in segments for token in segment.tokens],
        prompt_tokens=sum(piece.prompt_tokens for _, piece in pieces),
        warnings=warnings,
        finish_reason="length",
    )
    transcript = corrected(transcript, Corrections(options.replacements))
    return TextSoFar(
        with_speaker_names(transcript, options.speaker_names if is_separate else ()), options.spk
    )
