"""Whisper's entry in the registry."""

from typing import TYPE_CHECKING

from stapes.models.family import TextPrompts
from stapes.models.files import ModelFiles
from stapes.models.text_tokenizer import TextTokenizer
from stapes.models.whisper.config import WhisperConfig
from stapes.models.whisper.prompts import WhisperPrompts

if TYPE_CHECKING:
    from stapes.models.checkpoint import Checkpoint, StoredCheckpoint
    from stapes.models.model import Model
    from stapes.ops.backend import Backend


class WhisperFamily:
    folds = True
    overflows_float16 = False

    def __init__(self, files: ModelFiles) -> None:
        self._files = files
        self.spec = WhisperConfig.from_json(files.read_json("config.json"))

    def prompts(self) -> WhisperPrompts:
        return WhisperPrompts(self._files, self.spec)

    def text_prompts(self) -> TextPrompts:
        return TextPrompts(TextTokenizer(self._files), self.prompts().stop_tokens, chat=None)

    def checkpoint(self) -> "StoredCheckpoint":
        from stapes.models.checkpoint import StoredCheckpoint  # This imports PyTorch.

        return StoredCheckpoint(self._files)

    def build(self, checkpoint: "Checkpoint", ops: "Backend") -> "Model":
        # These import PyTorch.
        from stapes.models.whisper.alignment import Aligner, alignment_heads
        from stapes.models.whisper.model import Whisper

        listed = self._files.read_json("generation_config.json", optional=True).get("alignment_heads")
        aligner = Aligner(alignment_heads(self.spec, listed), self.spec, ops)
        return Whisper(self.spec, checkpoint, ops, aligner)
