import random
import wave

import pytest

from stapes.audio.manifest import Clip


@pytest.fixture
def make_clip(tmp_path):
    """A short noise whose reference text is its file name, which is what the mock server answers."""

    def make(name, duration=0.1):
        path = tmp_path / f"{name}.wav"
        with wave.open(str(path), "wb") as output:
            output.setparams((1, 2, 16_000, 0, "NONE", ""))
            output.writeframes(random.Random(name).randbytes(round(32000 * duration)))
        return Clip(path, name, duration)

    return make
