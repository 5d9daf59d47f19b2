"""Placing decoded audio by its timestamps, so that a word's time is the one that a player shows."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from stapes.audio.convert import Chunk, Gap, silence, to_float
from stapes.audio.recording import FRAME_SAMPLES, SAMPLE_RATE

# Audio may be this far from its timestamp, since containers round them and recorders take them from a clock.
_TOLERANCE_SECONDS = 0.04
# A jump is believed only if the timestamps do not come back within this much audio. One damaged number can
# move a whole Matroska cluster, which lasts up to 5 s.
LOOKAHEAD_SECONDS = 6.0
_MOST_FRAMES_AHEAD = 1024
# Sound that starts less than this after the picture is only late by its codec's delay.
_SHORTEST_LEAD_SECONDS = 0.1
# A shorter gap is reported only if it follows another closely, as a slow clock leaves one now and then too.
_NOTABLE_GAP_SECONDS, _CLOSE_GAPS_SECONDS = 0.1, 4.0
# Timestamps that go back further than this have started again, as where two files were joined.
_LONGEST_OVERLAP_SECONDS = 1.0
# In a broadcast format, a longer jump ahead is another clock, unless the picture plays on through it.
_LONGEST_BROADCAST_GAP_SECONDS = 300.0
# A picture that jumps further was cut or joined there, which is also how FFmpeg's own command takes it.
_LONGEST_PICTURE_STEP_SECONDS = 10.0
# In any format, a jump of more than a day is damage.
_LONGEST_GAP_SECONDS = 24 * 3600.0
# So much of a gap is stored as silence at each of its ends. That is more than the speech detector looks
# around it, and than the pause that is skipped by default, so the gap is treated like any other pause.
_GAP_EDGE_SECONDS = 2.5
# Audio that outlasts its timestamps is shortened in its pauses: by 20 ms at a time, at most once in 0.1 s,
# where it is 20 dB below a peak that is half forgotten after a second.
_TRIM_SECONDS, _SECONDS_BETWEEN_TRIMS, _PAUSE_LEVEL = 0.02, 0.1, 0.1


class Picture(NamedTuple):
    """How far the video of a broadcast format has come. It shows whether a jump in the sound is a gap."""

    offset: float  # from its timestamps to seconds since the file's start
    seconds: float

    def after(self, timestamp: float) -> "Picture":
        step = timestamp + self.offset - self.seconds
        if -_LONGEST_OVERLAP_SECONDS <= step <= _LONGEST_PICTURE_STEP_SECONDS:
            return Picture(self.offset, self.seconds + step)
        return Picture(self.seconds - timestamp, self.seconds)


class Frame(NamedTuple):
    chunk: Chunk
    seconds: float  # its length
    timestamp: float | None
    follows_damage: bool = False
    picture: Picture | None = None


class Clock(NamedTuple):
    """What a container says of its timestamps."""

    zero: float | None  # the timestamp at which a player shows 0; None for that of the first audio
    end: float = math.inf  # the last that its stated duration allows
    may_restart: bool = False  # as in a broadcast format, whose files can be cut and joined anywhere


class Timeline:
    """Places one file after another. It knows how far the audio has come, and where it was damaged."""

    def __init__(self, lookahead_seconds: float = LOOKAHEAD_SECONDS) -> None:
        self.seconds = 0.0
        self.sound_start = 0.0  # in the file being placed
        self.damaged_at: list[float] = []
        self.jumped_at: list[float] = []  # where a jump ahead was not believed
        self._lookahead_seconds = lookahead_seconds
        self._ahead: deque[Frame] = deque()
        self._offset = 0.0  # from a timestamp to the timeline
        self._last_gap = self._last_trim = -math.inf
        self._peak = 0.0

    def note_damage(self) -> None:
        if not self.damaged_at or self.seconds > self.damaged_at[-1] + 1:
            self.damaged_at.append(self.seconds)

    def place(self, frames: Iterable[Frame], clock: Clock) -> Iterator[Chunk | Gap]:
        """Yield the frames' audio, with silence and gaps wherever their timestamps leave room."""
        start = self.sound_start = self.seconds
        has_begun = False
        for frame in self._looking_ahead(frames):
            if frame.follows_damage:
                self.note_damage()
            chunk, seconds = frame.chunk, frame.seconds
            if frame.timestamp is not None and not has_begun:
                has_begun = True
                yield from self._fill(self._lead(frame.timestamp, clock), like=chunk)
                self.sound_start += self.seconds - start
            elif frame.timestamp is not None:
                error = frame.timestamp + self._offset - self.seconds
                if error > _TOLERANCE_SECONDS and (gap := self._gap_before(frame.timestamp, clock)):
                    self._note_gap(gap)
                    yield from self._fill(gap, like=chunk)
                elif error < -_LONGEST_OVERLAP_SECONDS:
                    yield from self._fill(self._restart(frame.timestamp), like=chunk)
                elif error < -_TOLERANCE_SECONDS:
                    chunk = self._shortened(frame)
                    seconds = chunk.samples.shape[1] / chunk.rate
            self.seconds += seconds
            yield chunk

    def _looking_ahead(self, frames: Iterable[Frame]) -> Iterator[Frame]:
        """Yield each frame while it is the first of `_ahead`."""
        ahead, held = self._ahead, 0.0
        for frame in frames:
            ahead.append(frame)
            held += frame.seconds
            while ahead and (held > self._lookahead_seconds or len(ahead) > _MOST_FRAMES_AHEAD):
                yield ahead[0]
                held -= ahead.popleft().seconds
        while ahead:
            yield ahead[0]
            ahead.popleft()

    def _errors(self) -> Iterator[float]:
        """By how much each frame ahead would be early, if nothing were put in or taken out."""
        position = self.seconds
        for frame in self._ahead:
            if frame.timestamp is not None:
                yield frame.timestamp + self._offset - position
            position += frame.seconds

    def _comes_back(self) -> bool:
        return any(abs(error) <= _TOLERANCE_SECONDS for error in self._errors())

    def _lead(self, timestamp: float, clock: Clock) -> float:
        """Set the clock at the first timestamp. Returns how long the file plays before its sound begins."""
        lead = 0.0
        if clock.zero is not None and timestamp - clock.zero >= _SHORTEST_LEAD_SECONDS:
            self._offset = self.seconds - clock.zero
            lead = self._gap_before(timestamp, clock)
        if not lead:
            self._offset = self.seconds - timestamp
        return lead

    def _gap_before(self, timestamp: float, clock: Clock) -> float:
        """The seconds missing before a frame whose timestamp has jumped ahead."""
        gap = math.inf
        for error in self._errors():
            if error < -_LONGEST_OVERLAP_SECONDS:
                break
            if error <= _TOLERANCE_SECONDS:
                return 0.0
            gap = min(gap, error)
        if clock.may_restart:
            is_believed = gap <= _LONGEST_BROADCAST_GAP_SECONDS and not self._picture_jumps_too(gap)
        else:
            is_believed = gap <= _LONGEST_GAP_SECONDS and (timestamp <= clock.end or gap < LOOKAHEAD_SECONDS)
        if is_believed:
            return gap
        offset = self._offset
        gap = self._restart(timestamp)
        if abs(self._offset - offset) > _LONGEST_OVERLAP_SECONDS:
            self.jumped_at.append(self.seconds)
        return gap

    def _picture_jumps_too(self, gap: float) -> bool:
        """Whether the picture has taken up another clock by about as much as the sound has jumped."""
        jumps = (self._offset - frame.picture.offset for frame in self._ahead if frame.picture)
        return gap > _LONGEST_PICTURE_STEP_SECONDS and any(
            abs(jump - gap) < _LONGEST_OVERLAP_SECONDS for jump in jumps
        )

    def _restart(self, timestamp: float) -> float:
        """Take up another clock, in step with any picture. Returns the gap that this leaves."""
        if self._comes_back():
            return 0.0
        for frame in self._ahead:
            if picture := frame.picture:
                position = timestamp + picture.offset
                if self.seconds - _LONGEST_OVERLAP_SECONDS <= position <= picture.seconds:
                    self._offset = max(position, self.seconds) - timestamp
                    return max(position - self.seconds, 0.0)
        self._offset = self.seconds - timestamp
        return 0.0

    def _note_gap(self, seconds: float) -> None:
        if seconds >= _NOTABLE_GAP_SECONDS or self.seconds - self._last_gap < _CLOSE_GAPS_SECONDS:
            self.note_damage()
        self._last_gap = self.seconds

    def _fill(self, seconds: float, like: Chunk) -> Iterator[Chunk | Gap]:
        frames = math.floor((seconds - 2 * _GAP_EDGE_SECONDS) * SAMPLE_RATE / FRAME_SAMPLES)
        if frames > 0:
            gap = Gap(frames)
            yield from self._silence(_GAP_EDGE_SECONDS, like)
            yield gap
            self.seconds += gap.seconds
            seconds -= _GAP_EDGE_SECONDS + gap.seconds
        yield from self._silence(seconds, like)

    def _silence(self, seconds: float, like: Chunk) -> Iterator[Chunk]:
        samples = round(seconds * like.rate)
        self.seconds += samples / like.rate
        return silence(samples, like)

    def _shortened(self, frame: Frame) -> Chunk:
        """The frame of audio that is running late, less a little if it is a pause."""
        samples, rate = frame.chunk
        level = float(np.abs(to_float(samples)).max())
        self._peak = max(level, self._peak * 0.5**frame.seconds)
        if level > _PAUSE_LEVEL * self._peak or self.seconds - self._last_trim < _SECONDS_BETWEEN_TRIMS:
            return frame.chunk
        self._last_trim = self.seconds
        if self._comes_back():
            return frame.chunk
        return Chunk(samples[:, round(_TRIM_SECONDS * rate) :], rate)


def without_gaps(pieces: Iterable[Chunk | Gap]) -> Iterator[Chunk]:
    """The same audio with its gaps as silence, for a reader that takes samples in order."""
    last = None
    for piece in pieces:
        if isinstance(piece, Gap):
            assert last is not None  # A gap begins with stored silence.
            yield from silence(round(piece.seconds * last.rate), last)
        else:
            yield (last := piece)
