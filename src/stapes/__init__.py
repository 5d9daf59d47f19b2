"""Stapes: an inference engine and OpenAI-compatible server for speech models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from stapes.errors import EngineError, InvalidRequestError, StapesError, StartupError
from stapes.inputs import EmbedsPrompt, TextPrompt, TokensPrompt
from stapes.utils.version import __version__ as __version__

if TYPE_CHECKING:
    from stapes.cli.serve import ray_app
    from stapes.generation.outputs import CompletionOutput, RequestOutput
    from stapes.generation.params import SamplingParams
    from stapes.llm import LLM
    from stapes.speech.formats import render
    from stapes.speech.transcript import Segment, Transcript, Word

__all__ = [
    "LLM",
    "CompletionOutput",
    "EmbedsPrompt",
    "EngineError",
    "InvalidRequestError",
    "RequestOutput",
    "SamplingParams",
    "Segment",
    "StapesError",
    "StartupError",
    "TextPrompt",
    "TokensPrompt",
    "Transcript",
    "Word",
    "ray_app",
    "render",
]

# Every process imports this package, and most of them need none of these.
_LAZY = {
    "LLM": "stapes.llm",
    "SamplingParams": "stapes.generation.params",
    **dict.fromkeys(["CompletionOutput", "RequestOutput"], "stapes.generation.outputs"),
    "ray_app": "stapes.cli.serve",
    "render": "stapes.speech.formats",
    **dict.fromkeys(["Segment", "Transcript", "Word"], "stapes.speech.transcript"),
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'stapes' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
