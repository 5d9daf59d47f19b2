"""Servers with the hooks of injected/, and the requests that the tests of faults share."""

import json
import os
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.server.injected.sitecustomize import FAULTS, patch_engine
from tests.server.running import serving
from tests.spoken import KEYS, RIVER, TRAIN

SEED_OF = {fault: str(seed) for seed, fault in FAULTS.items()}
FIELDS = {"language": "en", "fallback": "false", "max_completion_tokens": "40"}
CLIPS = [clip.path.read_bytes() for clip in (RIVER, KEYS, TRAIN)]


def faulty_serving(folder, *arguments, variables=None, **options):
    """Like `serving`, with the hooks in the engine's process and in the audio decoders."""
    paths = filter(None, [str(Path(__file__).with_name("injected")), os.environ.get("PYTHONPATH")])
    hooks = {"PYTHONPATH": os.pathsep.join(paths), "FAULTS_FOLDER": str(folder)}
    return serving(folder, *arguments, variables=hooks | (variables or {}), **options)


@contextmanager
def engine_hooks(folder):
    """Put the hooks into every engine of the test's own process, for the sake of the gate and of `held`."""
    with pytest.MonkeyPatch.context() as patch:
        patch_engine(folder, patch.setattr)
        try:
            yield
        finally:
            (folder / "gate").unlink(missing_ok=True)


def streamed_text(reply):
    frames = [json.loads(line[6:]) for line in reply.text.splitlines() if line.startswith("data: {")]
    text = "".join(frame.get("delta", "") for frame in frames)
    assert frames[-1].get("text") == text, frames[-1]
    return text
