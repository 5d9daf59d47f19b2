"""Errors, in the shape that OpenAI's and vLLM's clients read."""

from typing import Annotated, Literal

from typing_extensions import TypedDict

from stapes.server.protocol.base import doc


class ErrorInfo(TypedDict):
    message: Annotated[str, doc("what is wrong, and often the remedy")]
    type: Annotated[str, doc("such as BadRequestError")]
    param: Annotated[str | None, doc("the field at fault, if there is one")]
    code: Annotated[int, doc("the HTTP status")]


class ErrorResponse(TypedDict):
    error: ErrorInfo


class UnauthorizedResponse(TypedDict):
    """As in vLLM, this error has a shape of its own."""

    error: Literal["Unauthorized"]
