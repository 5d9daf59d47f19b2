"""A kind of model that the engine has never heard of, added from outside."""

import asyncio
import json
from dataclasses import dataclass

import pytest

from stapes.config.engine_args import make_settings
from stapes.engine.client.async_engine import AsyncEngine
from stapes.engine.messages import AudioRequest, EngineInfo, EngineOutput, Failure
from stapes.engine.startup import kinds
from stapes.engine.startup.loader import load_engine
from stapes.errors import StartupError
from stapes.models import registry
from stapes.models.files import ModelFiles
from stapes.models.prompt import Audio


@dataclass
class EchoFamily:
    files: ModelFiles
    kind = "echo"


class EchoStepper:
    """Its tokens are the clip's bytes."""

    request_type = AudioRequest

    def __init__(self, shared_state):
        self._shared_state, self._waiting = shared_state, {}

    @property
    def busy(self):
        return bool(self._waiting)

    def add(self, request):
        self._waiting[request.id] = request

    def abort(self, request_id):
        self._waiting.pop(request_id, None)

    def step(self):
        id, request = self._waiting.popitem()
        self._shared_state.stats["generation_tokens"] += len(tokens := tuple(request.audio.pcm))
        return [EngineOutput(id, tokens, finish_reason="stop") if tokens else Failure(id, "no audio")]


@pytest.fixture
def echo(tmp_path, monkeypatch):
    """The settings of an echo model whose warm-up clip is given, or whose kind is not registered."""
    monkeypatch.setattr(registry, "_FAMILIES", dict(registry._FAMILIES))
    monkeypatch.setattr(kinds, "_LOADERS", dict(kinds._LOADERS))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "echo"}))
    registry.register_family("echo", EchoFamily)

    def settings(warmup):
        def load(family, context):
            info = EngineInfo("cpu", None, "float32", "none", False, context.placement.threads, 8, 1)
            return kinds.LoadedModel(EchoStepper(context.shared_state), info, (AudioRequest(Audio(warmup)),))

        if warmup is not None:
            kinds.register_kind("echo", load)
        return make_settings(model=tmp_path)

    return settings


def test_it_is_served_and_its_warm_up_is_not_counted(echo):
    async def main():
        engine = AsyncEngine(echo(warmup=bytes(400)), None)
        await engine.start()
        [output] = [output async for output in engine.generate(AudioRequest(Audio(b"\1\2\3\4")))]
        await engine.close()
        engine.wait()
        return output.tokens, engine.info.max_model_len, engine.stats()["generation_tokens"]

    assert asyncio.run(main()) == ((1, 2, 3, 4), 8, 4)


@pytest.mark.parametrize(
    ("warmup", "complaint"), [(b"", "the first inference failed: no audio"), (None, "there is no stepper")]
)
def test_one_that_cannot_run_does_not_start(echo, warmup, complaint):
    with pytest.raises(StartupError, match=complaint):
        load_engine(echo(warmup))
