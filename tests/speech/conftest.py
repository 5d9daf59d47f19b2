from types import SimpleNamespace

import pytest

from stapes.models.files import ModelFiles
from stapes.models.registry import open_family
from stapes.speech.options import make_options
from tests.speech.scripted import Heard, ScriptedEngine, clock, transcribe, transcriber_of
from tests.speech.transducer import save_transducer


@pytest.fixture(scope="session")
def transducer(tmp_path_factory):
    """The folder of the fake transducer."""
    return save_transducer(tmp_path_factory.mktemp("transducer"))


@pytest.fixture(scope="session")
def make(saved):
    """Make a scripted engine with a random Whisper's prompts, and return a transcriber over it, and it."""
    family = open_family(ModelFiles(str(saved("whisper")[0])))
    prompts = family.prompts()

    def make(script, recording, **settings):
        engine = ScriptedEngine(script, recording, prompts, **settings)
        return transcriber_of(engine, family), engine

    return make


@pytest.fixture(scope="session")
def run(make):
    """Transcribe on a scripted engine."""

    def run(script=Heard.words, audio=5, *, streamed=False, engine=None, **fields):
        recording = clock(audio) if isinstance(audio, int | float) else audio
        transcriber, scripted = make(script, recording, **engine or {})
        options = make_options(**{"language": "en", **fields})
        deltas, transcript = transcribe(transcriber, recording, options, streamed=streamed)
        assert scripted.open == 0
        return SimpleNamespace(
            deltas=deltas,
            heard=scripted.heard,
            words=transcript.words,
            transcript=transcript,
            stats=transcriber.stats,
            **vars(transcript),
        )

    return run
