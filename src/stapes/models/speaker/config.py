"""What callers must know of the speaker models' shapes. This needs no PyTorch."""

from typing import Literal, NamedTuple

VoiceModel = Literal["campplus", "resemblyzer"]

MAX_CLIP_SAMPLES = 4 * 16000  # that a voice model takes

# The segmentation reads windows of this length, and gives a row for each frame.
WINDOW_SAMPLES = 10 * 16000
WINDOW_FRAMES = 589
FRAME_SAMPLES = 270
FIRST_FRAME_CENTRE = 495


class SpeakerSetup(NamedTuple):
    """Which of the models could be had."""

    voice_model: VoiceModel
    can_segment: bool
