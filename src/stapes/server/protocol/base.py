"""What the schemas of all APIs share. A request's field is honoured or refused by name; none is ignored."""

import json
from typing import Any, ClassVar

from pydantic import (
    AfterValidator,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)
from pydantic.fields import FieldInfo

from stapes.config.validation import Schema, Text, first_error

MODEL_DESCRIPTION = (
    "a served name, its short or full form, or a name that OpenAI's and FunASR's clients send by default"
)


def doc(description: str) -> FieldInfo:
    """Describes a key of a reply, as in `Annotated[float, doc("in seconds")]`."""
    field: FieldInfo = Field(description=description)
    return field


def reported_as(param: str) -> WrapValidator:
    """Names a nested field in its errors. They would otherwise name the top-level field that holds it."""

    def validate(value: object, handler: ValidatorFunctionWrapHandler) -> object:
        try:
            return handler(value)
        except ValidationError as error:
            raise first_error(error, param) from None

    return WrapValidator(validate)


def fixed_field(allowed: Any, alias: str | None = None) -> Any:
    """Declares a field that clients send out of habit. It takes only the value that asks for nothing."""
    text = allowed if isinstance(allowed, str) and allowed else json.dumps(allowed)

    def check(value: object) -> object:
        if value != allowed or isinstance(value, bool) != isinstance(allowed, bool):  # To Python, True is 1.
            raise ValueError(f"is supported only as {text}")
        return value

    field = Field(
        allowed,
        alias=alias,
        description=f"supported only as {text}",
        json_schema_extra={"const": allowed},
    )
    field.metadata.append(AfterValidator(check))
    return field


class NoOpFields(Schema):
    """Fields that clients send with any JSON request, and that change nothing here."""

    user: Any = Field(None, description="accepted; it only labels a request")
    parallel_tool_calls: Any = Field(None, description="accepted; there are no tools to call")
    best_of: Any = fixed_field(1)
    echo: Any = fixed_field(False)
    length_penalty: Any = fixed_field(1)
    modalities: Any = fixed_field(["text"])
    response_format: Any = fixed_field({"type": "text"})
    store: Any = fixed_field(False)
    suffix: Any = fixed_field("")
    tool_choice: Any = fixed_field("none")
    tools: Any = fixed_field([])
    use_beam_search: Any = fixed_field(False)


class JsonRequest(Schema):
    """A JSON body, or an object in one. A null counts as not set, whatever its key."""

    none_is_default: ClassVar[bool] = True

    @classmethod
    def handle_unknown(cls, name: str, value: object) -> None:
        if name in NoOpFields.model_fields:
            NoOpFields.parse({name: value})
        elif value is not None:
            super().handle_unknown(name, value)


class ModelRequest(JsonRequest):
    """A JSON body that may name a model."""

    model: Text | None = Field(None, description=MODEL_DESCRIPTION)
