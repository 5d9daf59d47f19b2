"""Where speakers take turns: the segmentation of overlapping windows, and the clips of one voice in them.

A *local speaker* is one of the three that the model tells apart within a window. Frames are numbered along
the speech, which is the recording without its long stretches that have no words.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, permutations

import numpy as np
from numpy.typing import NDArray

from stapes.audio.chunking import STEP_SAMPLES, AudioChunk, Span
from stapes.audio.recording import SAMPLE_RATE, Recording
from stapes.models.speaker.config import FIRST_FRAME_CENTRE, FRAME_SAMPLES, WINDOW_FRAMES, WINDOW_SAMPLES
from stapes.speech.recognizers.level import levelled_samples
from stapes.speech.speakers.voices import SpeakerModels
from stapes.speech.transcript import Word
from stapes.speech.words import ends_sentence

FRAME_SECONDS = FRAME_SAMPLES / SAMPLE_RATE
_WINDOWS_PER_REQUEST = 8  # bounds the audio in memory
_ORDERS = np.array(list(permutations(range(3))))
# A window is surest of its middle.
WINDOW_WEIGHTS = np.hamming(WINDOW_FRAMES).astype(np.float32)


@dataclass(frozen=True)
class TurnPolicy:
    margin_seconds: float = 0.6  # of audio that is kept on both sides of a word
    hop_frames: int = WINDOW_FRAMES // 2  # between windows; a shorter hop costs more of them
    # A short recording costs little either way, and has few clips to go by, so it gets at least so many.
    min_windows: int = 12
    pause_seconds: float = 0.3  # a clip does not go on through a longer one
    min_clip_seconds: float = 0.25
    min_sentence_seconds: float = 0.4  # of one that gets clips of its own
    max_clip_seconds: float = 2.0


TURNS = TurnPolicy()


@dataclass(frozen=True)
class Windows:
    starts: NDArray[np.int64]  # the first frame of each
    activity: NDArray[np.float32]  # [windows, frames, local speakers]

    @property
    def num_frames(self) -> int:
        return int(self.starts[-1]) + WINDOW_FRAMES

    def overlapping(self, start: int, stop: int) -> range:
        """Return the windows that hold any of these frames."""
        return range(*np.searchsorted(self.starts, [start - WINDOW_FRAMES + 1, stop]).tolist())


def speech_around(recording: Recording, words: Sequence[Word], margin_seconds: float) -> AudioChunk:
    """Return the audio of the words, with a margin."""
    spans: list[Span] = []
    for word in words:
        start = max(round((word.start - margin_seconds) * SAMPLE_RATE), 0)
        stop = min(round((word.end + margin_seconds) * SAMPLE_RATE), recording.num_samples)
        if spans and start <= spans[-1][1]:
            spans[-1] = spans[-1][0], max(stop, spans[-1][1])
        elif start < stop:
            spans.append((start, stop))
    return AudioChunk(recording, 0, tuple(spans))


def frames_of(words: Sequence[Word], speech: AudioChunk) -> NDArray[np.int64]:
    """Return each word's first frame, and the one after its last. It has one at least."""
    times = np.array([(word.start, word.end) for word in words]) * SAMPLE_RATE
    positions = np.interp(times, np.ravel(speech.spans), np.ravel(list(pairwise(speech.edges))))
    frames: NDArray[np.int64] = ((positions - FIRST_FRAME_CENTRE) / FRAME_SAMPLES).round().astype(np.int64)
    frames[:, 0] = frames[:, 0].clip(min=0)
    frames[:, 1] = np.maximum(frames[:, 1], frames[:, 0] + 1)
    return frames


def samples_of(clip: Span) -> Span:
    shift = FIRST_FRAME_CENTRE - FRAME_SAMPLES // 2
    return clip[0] * FRAME_SAMPLES + shift, clip[1] * FRAME_SAMPLES + shift


async def segment(models: SpeakerModels, speech: AudioChunk) -> Windows:
    """Run the segmentation on windows that cover the speech evenly."""
    last = max(math.ceil((speech.num_samples - WINDOW_SAMPLES) / FRAME_SAMPLES), 0)
    count = max(
        1 + math.ceil(last / TURNS.hop_frames), min(TURNS.min_windows, 1 + math.ceil(last * FRAME_SECONDS))
    )
    starts = np.linspace(0, last, count).round().astype(np.int64)
    activity = np.empty((count, WINDOW_FRAMES, 3), np.float32)
    for first in range(0, count, _WINDOWS_PER_REQUEST):
        batch = slice(first, first + _WINDOWS_PER_REQUEST)
        positions = (starts[batch] * FRAME_SAMPLES).tolist()
        activity[batch] = await models.segment(
            [levelled_samples(speech.part(start, start + WINDOW_SAMPLES)) for start in positions]
        )
    return Windows(starts, activity)


def _join_windows(windows: Windows) -> NDArray[np.float32]:
    """Average the windows into [frames, 3], each in the order of speakers that fits those before it.

    A column is one person for as long as that person goes on speaking, and no longer.
    """
    sums = np.zeros((windows.num_frames, 3), np.float32)
    weights = np.zeros((windows.num_frames, 1), np.float32)
    for start, activity in zip(windows.starts.tolist(), windows.activity, strict=True):
        frames, weighted = slice(start, start + WINDOW_FRAMES), activity * WINDOW_WEIGHTS[:, None]
        agreement = np.einsum("fa,fb->ab", sums[frames], weighted)
        sums[frames] += weighted[:, _ORDERS[agreement[range(3), _ORDERS].sum(1).argmax()]]
        weights[frames, 0] += WINDOW_WEIGHTS
    return sums / weights


def _detected_speech(speech: AudioChunk) -> NDArray[np.float32]:
    """Stand in for `_join_windows` without a segmentation model. Speakers then change only at pauses."""
    positions = np.arange(FIRST_FRAME_CENTRE, speech.num_samples, FRAME_SAMPLES)
    return speech.speech()[positions // STEP_SAMPLES, None]


def _sentence_breaks(words: Sequence[Word], frames: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the frame between each two sentences, where the segmentation may have missed a change."""
    is_last = np.array([ends_sentence(word.word) for word in words[:-1]], bool)
    return np.sort((frames[:-1, 1] + frames[1:, 0])[is_last] // 2)


def voice_clips(
    windows: Windows | None, speech: AudioChunk, words: Sequence[Word], word_frames: NDArray[np.int64]
) -> list[Span]:
    """Return short stretches of frames, in order, in which one person speaks alone."""
    activity = _join_windows(windows) if windows else _detected_speech(speech)
    breaks = _sentence_breaks(words, word_frames)
    is_active = activity[: max(speech.num_samples - FIRST_FRAME_CENTRE, 0) // FRAME_SAMPLES] > 0.5
    frames = np.flatnonzero(is_active.any(1))
    if not len(frames):
        return []
    speakers = np.where(is_active[frames].sum(1) == 1, is_active[frames].argmax(1), -1)
    changes = (np.diff(speakers) != 0) | (np.diff(frames) * FRAME_SECONDS > TURNS.pause_seconds)
    clips: list[Span] = []
    for first, after in pairwise([0, *(np.flatnonzero(changes) + 1).tolist(), len(frames)]):
        start, stop = int(frames[first]), int(frames[after - 1]) + 1
        if speakers[first] >= 0 and (stop - start) * FRAME_SECONDS >= TURNS.min_clip_seconds:
            clips += _cut(start, stop, breaks[slice(*np.searchsorted(breaks, [start, stop]))].tolist())
    return clips


def _cut(start: int, stop: int, breaks: list[int]) -> Iterator[Span]:
    """Cut at the breaks that leave enough on both sides, and then into equal clips."""
    edges = [start]
    for frame in breaks:
        if min(frame - edges[-1], stop - frame) * FRAME_SECONDS >= TURNS.min_sentence_seconds:
            edges.append(frame)
    for first, after in pairwise([*edges, stop]):
        count = math.ceil((after - first) * FRAME_SECONDS / TURNS.max_clip_seconds)
        yield from pairwise(np.linspace(first, after, count + 1).round().astype(int).tolist())


def local_seconds(windows: Windows, clips: Sequence[Span]) -> tuple[range, NDArray[np.float32]]:
    """Return the windows that hold the clips, and each local speaker's seconds as [clips, windows, 3]."""
    near = windows.overlapping(clips[0][0], clips[-1][1])
    seconds = np.zeros((len(clips), len(near), 3), np.float32)
    for index, (start, stop) in enumerate(clips):
        for window in windows.overlapping(start, stop):
            frames = slice(max(start - windows.starts[window], 0), stop - windows.starts[window])
            seconds[index, window - near.start] = windows.activity[window, frames].sum(0) * FRAME_SECONDS
    return near, seconds
