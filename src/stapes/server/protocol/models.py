"""The replies of /v1/models and /version."""

from dataclasses import dataclass
from typing import Annotated, Literal

from typing_extensions import TypedDict

from stapes.engine.messages import EngineInfo
from stapes.server.protocol.base import doc


class ModelLanguage(TypedDict):
    code: str
    name: Annotated[str, doc("in English")]


class ModelCard(TypedDict):
    id: Annotated[str, doc("a name by which requests may ask for the model")]
    object: Literal["model"]
    created: Annotated[int, doc("when the server started, in Unix time")]
    owned_by: Literal["stapes"]
    root: Annotated[str, doc("the model's name on the hub, or its folder")]
    parent: None
    max_model_len: Annotated[int | None, doc("the most tokens in a prompt and its reply; null unless loaded")]
    language: Annotated[str | None, doc("the language of requests that name none")]
    languages: Annotated[list[ModelLanguage], doc("those that it can transcribe")]
    can_translate: Annotated[bool, doc("whether it can translate them into English")]
    permission: Annotated[list[None], doc("always empty")]


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]


@dataclass(frozen=True, kw_only=True)
class VersionResponse(EngineInfo):
    """The version of Stapes, and the device, precision and sizes that the engine chose."""

    version: str
