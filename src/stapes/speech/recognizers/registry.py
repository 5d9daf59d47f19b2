"""Finding a model's recognizer from its family's kind."""

from collections.abc import Callable

from stapes.engine.client.async_engine import AsyncEngine
from stapes.errors import StartupError
from stapes.models.interfaces import DECODER, TRANSDUCER, Family, is_decoder, is_transducer
from stapes.speech.recognizers.base import Recognizer
from stapes.speech.recognizers.decoder import DecoderRecognizer
from stapes.speech.recognizers.transducer import TransducerRecognizer

# It gives None for a model that takes no audio. The engine may still be starting.
RecognizerFactory = Callable[[AsyncEngine, Family], Recognizer | None]


def _decoder_recognizer(engine: AsyncEngine, family: Family) -> Recognizer | None:
    assert is_decoder(family)
    prompts = family.prompts()
    return None if prompts is None else DecoderRecognizer(engine, family.spec, prompts)


def _transducer_recognizer(engine: AsyncEngine, family: Family) -> Recognizer:
    assert is_transducer(family)
    return TransducerRecognizer(engine, family)


_FACTORIES: dict[str, RecognizerFactory] = {DECODER: _decoder_recognizer, TRANSDUCER: _transducer_recognizer}


def register_recognizer(kind: str, factory: RecognizerFactory) -> None:
    _FACTORIES[kind] = factory


def make_recognizer(engine: AsyncEngine, family: Family) -> Recognizer | None:
    """Return the recognizer of the model that `engine` runs, or None if that model takes no audio."""
    if family.kind not in _FACTORIES:
        raise StartupError(f"no recognizer is registered for models of kind {family.kind!r}")
    return _FACTORIES[family.kind](engine, family)
