import asyncio
from types import SimpleNamespace

import pytest

from stapes.models.files import ModelFiles
from stapes.models.registry import open_family
from stapes.speech.options import make_options
from stapes.speech.transcriber import Transcriber
from tests.random_whisper import save_random_whisper
from tests.speech.scripted import Heard, ScriptedEngine, assert_words_in_order, clock


@pytest.fixture(scope="package")
def make(tmp_path_factory):
    save_random_whisper(folder := tmp_path_factory.mktemp("model"))
    family = open_family(ModelFiles(str(folder)))
    prompts = family.prompts()
    return lambda script, recording, **engine: Transcriber(
        ScriptedEngine(script, recording, prompts, **engine), family
    )


@pytest.fixture(scope="package")
def run(make):
    """Transcribes on a scripted engine, and checks what must hold for any transcript."""

    def run(script=Heard.words, audio=5, *, streamed=False, engine=None, **options):
        recording = clock(audio) if isinstance(audio, int | float) else audio
        transcriber = make(script, recording, **engine or {})
        stream = transcriber.stream(recording, make_options(**{"language": "en", **options}), live=streamed)

        async def gather():
            return [event async for event in stream]

        *deltas, transcript = asyncio.run(gather())
        assert "".join(delta.text for delta in deltas) == transcript.text * streamed
        assert_words_in_order(transcript, recording.duration)
        assert transcriber.engine.open == 0
        return SimpleNamespace(
            deltas=deltas, heard=transcriber.engine.heard, words=transcript.words, **vars(transcript)
        )

    return run
