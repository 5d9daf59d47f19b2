"""Which skipped stretches deserve a warning. An ordinary pause does not."""

from collections.abc import Sequence

import numpy as np

from stapes.audio.chunking import SPEECH_SCALE
from stapes.audio.recording import FRAME_SAMPLES, SAMPLE_RATE, Recording
from stapes.speech.transcript import Skipped

# Sound counts as loud if it has this share of the speech's median power (6 dB less) for this long in all.
# Singing and shouting do, while a cough, a door or the hum of a room does not.
_LOUD_SHARE = 0.25
_LOUD_SECONDS = 2.0
_LISTED_SKIPS = 3  # in the warning, which must stay one readable line; `Transcript.skipped` has them all


def warn_of_skipped(
    recording: Recording, channel: int, gaps: Sequence[Skipped], *, has_text: bool
) -> list[str]:
    """Return one warning that sums up the loud gaps, or all of them if nothing else was found, or none.

    It may read the whole recording.
    """
    if not gaps:
        return []
    if not has_text:
        return [f"{_places(gaps)}: skipped, as no speech was detected there"]
    power = recording.frame_power()[channel]
    speech = power[recording.speech[channel, : len(power)] > SPEECH_SCALE // 2]
    is_loud = power > _LOUD_SHARE * np.median(speech if len(speech) else power)
    loud = []
    for gap in gaps:
        positions = (np.array([gap.start, gap.end]) * SAMPLE_RATE).astype(np.int64)
        first, stop = recording.stored_at(positions) // FRAME_SAMPLES
        if np.count_nonzero(is_loud[first:stop]) * FRAME_SAMPLES >= _LOUD_SECONDS * SAMPLE_RATE:
            loud.append(gap)
    if not loud:
        return []
    return [f"{_places(loud)}: loud sound was skipped, as no speech was detected in it"]


def _places(gaps: Sequence[Skipped]) -> str:
    places = ", ".join(f"{gap.start:.1f} s to {gap.end:.1f} s" for gap in gaps[:_LISTED_SKIPS])
    if len(gaps) > _LISTED_SKIPS:
        total = sum(gap.end - gap.start for gap in gaps)
        places += f" and {len(gaps) - _LISTED_SKIPS} more ({total:.0f} s in all)"
    return places
