"""Placing decoded audio by its timestamps, so that a word's time is the one that a player shows."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from stapes.audio.convert import Gap, PcmBlock, silence, to_float
from stapes.audio.recording import FRAME_SAMPLES, SAMPLE_RATE

# Audio may be this far from its timestamp, since containers round them and recorders take them from a clock.
_TOLERANCE_SECONDS = 0.04
# A jump is believed only if the timestamps do not come back within this much audio. One damaged number can
# move a whole Matroska cluster, which lasts up to 5 s.
LOOKAHEAD_SECONDS = 6.0
_MAX_LOOKAHEAD_FRAMES = 1024  # Bounds the work per frame where frames are very short.
# Audio that starts less than this after the video is only late by its codec's delay.
_MIN_LEAD_SECONDS = 0.1
# A shorter gap is reported only if it follows another closely, as a slow clock leaves one now and then too.
_NOTABLE_GAP_SECONDS, _CLOSE_GAPS_SECONDS = 0.1, 4.0
# Timestamps that go back further than this have started again, as where two files were joined.
_MAX_OVERLAP_SECONDS = 1.0
# In a broadcast format, a longer jump ahead is another clock, unless the video plays on through it.
_MAX_BROADCAST_GAP_SECONDS = 300.0
# Video that jumps further was cut or joined there, which is also how FFmpeg's own command takes it.
_MAX_VIDEO_STEP_SECONDS = 10.0
# In any format, a jump of more than a day is damage.
_MAX_GAP_SECONDS = 24 * 3600.0
# So much of a gap is stored as silence at each of its ends. That is more than the speech detector looks
# around it, and than the pause that is skipped by default, so the gap is treated like any other pause.
_GAP_EDGE_SECONDS = 2.5
# Audio that outlasts its timestamps is shortened in its pauses, by so much at a time and at most so often.
_TRIM_SECONDS, _SECONDS_BETWEEN_TRIMS = 0.02, 0.1
# A pause is 20 dB below the recent peak, which halves every second.
_PAUSE_LEVEL = 0.1
# Damage within this time of the last reported damage is not reported again.
_DAMAGE_MERGE_SECONDS = 1.0


class VideoClock(NamedTuple):
    """How far the video of a broadcast format has played. It shows whether a jump in the audio is a gap."""

    offset: float  # from its timestamps to seconds since the file's start
    seconds: float

    def after(self, timestamp: float) -> "VideoClock":
        step = timestamp + self.offset - self.seconds
        if -_MAX_OVERLAP_SECONDS <= step <= _MAX_VIDEO_STEP_SECONDS:
            return VideoClock(self.offset, self.seconds + step)
        return VideoClock(self.seconds - timestamp, self.seconds)


class Frame(NamedTuple):
    """A decoded block, with what the container says of its time."""

    block: PcmBlock
    seconds: float  # its length
    timestamp: float | None
    follows_damage: bool = False
    video: VideoClock | None = None


class Clock(NamedTuple):
    """What a container says of its timestamps."""

    zero: float | None  # the timestamp at which a player shows 0; None for that of the first audio
    end: float = math.inf  # the last that its stated duration allows
    may_restart: bool = False  # as in a broadcast format, whose files can be cut and joined anywhere


class Timeline:
    """Places the frames of one file after another, and records damage and jumps of the clock."""

    def __init__(self, lookahead_seconds: float = LOOKAHEAD_SECONDS) -> None:
        self.seconds = 0.0
        self.sound_start = 0.0  # in the file being placed
        self.damaged_at: list[float] = []
        self.jumped_at: list[float] = []  # where a jump ahead was not believed
        self._lookahead_seconds = lookahead_seconds
        self._lookahead: deque[Frame] = deque()
        self._offset = 0.0  # from a timestamp to the timeline
        self._last_gap = self._last_trim = -math.inf
        self._peak = 0.0

    def note_damage(self) -> None:
        if not self.damaged_at or self.seconds > self.damaged_at[-1] + _DAMAGE_MERGE_SECONDS:
            self.damaged_at.append(self.seconds)

    def place(self, frames: Iterable[Frame], clock: Clock) -> Iterator[PcmBlock | Gap]:
        """Yield the frames' audio, with silence and gaps wherever their timestamps leave room."""
        start = self.sound_start = self.seconds
        has_begun = False
        for frame in self._with_lookahead(frames):
            if frame.follows_damage:
                self.note_damage()
            block, seconds = frame.block, frame.seconds
            if frame.timestamp is not None and not has_begun:
                has_begun = True
                yield from self._fill(self._lead(frame.timestamp, clock), template=block)
                self.sound_start += self.seconds - start
            elif frame.timestamp is not None:
                drift = frame.timestamp + self._offset - self.seconds
                if drift > _TOLERANCE_SECONDS and (gap := self._gap_before(frame.timestamp, clock)):
                    self._note_gap(gap)
                    yield from self._fill(gap, template=block)
                elif drift < -_MAX_OVERLAP_SECONDS:
                    yield from self._fill(self._restart(frame.timestamp), template=block)
                elif drift < -_TOLERANCE_SECONDS:
                    block = self._trim_pause(frame)
                    seconds = block.samples.shape[1] / block.rate
            self.seconds += seconds
            yield block

    def _with_lookahead(self, frames: Iterable[Frame]) -> Iterator[Frame]:
        """Yield each frame while it is the first of `_lookahead`."""
        queue, held = self._lookahead, 0.0
        for frame in frames:
            queue.append(frame)
            held += frame.seconds
            while queue and (held > self._lookahead_seconds or len(queue) > _MAX_LOOKAHEAD_FRAMES):
                yield queue[0]
                held -= queue.popleft().seconds
        while queue:
            yield queue[0]
            queue.popleft()

    def _drifts(self) -> Iterator[float]:
        """For each frame in the lookahead, its timestamp less its position if nothing were adjusted."""
        position = self.seconds
        for frame in self._lookahead:
            if frame.timestamp is not None:
                yield frame.timestamp + self._offset - position
            position += frame.seconds

    def _timestamps_recover(self) -> bool:
        """Whether a frame in the lookahead is on time again, so that the jump was a damaged timestamp."""
        return any(abs(drift) <= _TOLERANCE_SECONDS for drift in self._drifts())

    def _lead(self, timestamp: float, clock: Clock) -> float:
        """Set the clock at the first timestamp. Returns how long the file plays before its sound begins."""
        lead = 0.0
        if clock.zero is not None and timestamp - clock.zero >= _MIN_LEAD_SECONDS:
            self._offset = self.seconds - clock.zero
            lead = self._gap_before(timestamp, clock)
        if not lead:
            self._offset = self.seconds - timestamp
        return lead

    def _gap_before(self, timestamp: float, clock: Clock) -> float:
        """The seconds missing before a frame whose timestamp has jumped ahead."""
        gap = math.inf
        for drift in self._drifts():
            if drift < -_MAX_OVERLAP_SECONDS:
                break
            if drift <= _TOLERANCE_SECONDS:
                return 0.0
            gap = min(gap, drift)
        if clock.may_restart:
            is_real = gap <= _MAX_BROADCAST_GAP_SECONDS and not self._video_jumps_too(gap)
        else:
            is_real = gap <= _MAX_GAP_SECONDS and (timestamp <= clock.end or gap < LOOKAHEAD_SECONDS)
        if is_real:
            return gap
        offset = self._offset
        gap = self._restart(timestamp)
        if abs(self._offset - offset) > _MAX_OVERLAP_SECONDS:
            self.jumped_at.append(self.seconds)
        return gap

    def _video_jumps_too(self, gap: float) -> bool:
        """Whether the video has changed its clock by about as much as the audio has jumped."""
        jumps = (self._offset - frame.video.offset for frame in self._lookahead if frame.video)
        return gap > _MAX_VIDEO_STEP_SECONDS and any(abs(jump - gap) < _MAX_OVERLAP_SECONDS for jump in jumps)

    def _restart(self, timestamp: float) -> float:
        """Adopt a new clock, in step with the video if there is any. Returns the gap that this leaves."""
        if self._timestamps_recover():
            return 0.0
        for frame in self._lookahead:
            if video := frame.video:
                position = timestamp + video.offset
                if self.seconds - _MAX_OVERLAP_SECONDS <= position <= video.seconds:
                    self._offset = max(position, self.seconds) - timestamp
                    return max(position - self.seconds, 0.0)
        self._offset = self.seconds - timestamp
        return 0.0

    def _note_gap(self, seconds: float) -> None:
        if seconds >= _NOTABLE_GAP_SECONDS or self.seconds - self._last_gap < _CLOSE_GAPS_SECONDS:
            self.note_damage()
        self._last_gap = self.seconds

    def _fill(self, seconds: float, template: PcmBlock) -> Iterator[PcmBlock | Gap]:
        """Yield `seconds` of silence. The middle of a long one is a `Gap`, which is not stored."""
        frames = math.floor((seconds - 2 * _GAP_EDGE_SECONDS) * SAMPLE_RATE / FRAME_SAMPLES)
        if frames > 0:
            gap = Gap(frames)
            yield from self._silence(_GAP_EDGE_SECONDS, template)
            yield gap
            self.seconds += gap.seconds
            seconds -= _GAP_EDGE_SECONDS + gap.seconds
        yield from self._silence(seconds, template)

    def _silence(self, seconds: float, template: PcmBlock) -> Iterator[PcmBlock]:
        samples = round(seconds * template.rate)
        self.seconds += samples / template.rate
        return silence(samples, template)

    def _trim_pause(self, frame: Frame) -> PcmBlock:
        """Return a frame that is running late, with a little cut off if it lies in a pause."""
        samples, rate = frame.block
        level = float(np.abs(to_float(samples)).max())
        self._peak = max(level, self._peak * 0.5**frame.seconds)
        if level > _PAUSE_LEVEL * self._peak or self.seconds - self._last_trim < _SECONDS_BETWEEN_TRIMS:
            return frame.block
        self._last_trim = self.seconds
        if self._timestamps_recover():
            return frame.block
        return PcmBlock(samples[:, round(_TRIM_SECONDS * rate) :], rate)


def without_gaps(pieces: Iterable[PcmBlock | Gap]) -> Iterator[PcmBlock]:
    """The same audio with its gaps as silence, for a reader that takes samples in order."""
    last = None
    for piece in pieces:
        if isinstance(piece, Gap):
            assert last is not None  # A gap begins with stored silence.
            yield from silence(round(piece.seconds * last.rate), last)
        else:
            yield (last := piece)
