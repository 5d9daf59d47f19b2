"""The audio section of Qwen3-ASR's config.json, and the tensor names of its two published layouts."""

from dataclasses import dataclass
from math import ceil

FRAME_SAMPLES = 160  # one mel frame, 10 ms
MIN_SAMPLES = 8000  # A shorter clip is padded to this length.
FRAMES_PER_ROW = 8  # Three convolutions each halve the frames, and the mel bins too.
# Attention blocks in one window of a long recording: 32 s with the published blocks of 8 s.
_BLOCKS_PER_WINDOW = 4
# For a config that has no `support_languages`.
_LANGUAGES = """
    Chinese English Cantonese Arabic German French Spanish Portuguese Indonesian Italian Korean Russian Thai
    Vietnamese Japanese Turkish Hindi Malay Dutch Swedish Danish Finnish Polish Czech Filipino Persian Greek
    Romanian Hungarian Macedonian
"""
LANGUAGES = tuple(_LANGUAGES.split())


@dataclass(frozen=True)
class EncoderConfig:
    """Audio is convolved in chunks of one second, and rows attend within blocks of several chunks."""

    d_model: int
    encoder_layers: int
    encoder_attention_heads: int
    encoder_ffn_dim: int
    num_mel_bins: int = 128
    downsample_hidden_size: int = 480
    n_window: int = 50  # half of a chunk's frames
    n_window_infer: int = 800  # the frames of a block, within which rows attend

    @property
    def chunk_frames(self) -> int:
        return 2 * self.n_window

    @property
    def block_chunks(self) -> int:
        return max(self.n_window_infer // self.chunk_frames, 1)

    @property
    def window_samples(self) -> int:
        """A whole number of blocks, so that a long clip's windows attend exactly as the clip would."""
        return _BLOCKS_PER_WINDOW * self.block_chunks * self.chunk_frames * FRAME_SAMPLES

    def rows(self, frames: int) -> int:
        """The encoder's rows for so many mel frames. Each chunk is rounded up by itself."""
        chunks, rest = divmod(frames, self.chunk_frames)
        return chunks * ceil(self.chunk_frames / FRAMES_PER_ROW) + ceil(rest / FRAMES_PER_ROW)

    def clip_rows(self, samples: int) -> int:
        return self.rows(max(samples, MIN_SAMPLES) // FRAME_SAMPLES)


@dataclass(frozen=True)
class Layout:
    """The prefixes of the tensor names in a checkpoint."""

    tower: str
    projections: tuple[str, str]
    body: str
    head: str


ORIGINAL_LAYOUT = Layout(
    "thinker.audio_tower.",
    ("thinker.audio_tower.proj1", "thinker.audio_tower.proj2"),
    "thinker.model.",
    "thinker.lm_head.",
)
TRANSFORMERS_LAYOUT = Layout(
    "model.audio_tower.",
    ("model.multi_modal_projector.linear_1", "model.multi_modal_projector.linear_2"),
    "model.language_model.",
    "lm_head.",
)
