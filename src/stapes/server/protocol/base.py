"""What the schemas of all APIs share. A request's field is honoured or refused by name; none is ignored."""

import json
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from pydantic import (
    Field,
    GetCoreSchemaHandler,
    GetJsonSchemaHandler,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)
from pydantic.fields import FieldInfo
from pydantic_core import CoreSchema, core_schema

from stapes.config.validation import Range, Schema, Text, first_error
from stapes.utils.priority import MAX_ASKED

MODEL_DESCRIPTION = (
    "a served name, its short or full form, or a name that OpenAI's and FunASR's clients send by default"
)


Priority = Annotated[
    int,
    Range(-MAX_ASKED, MAX_ASKED),
    Field(description="requests with a lower number go first, after live audio"),
]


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


@dataclass(frozen=True)
class Fixed:
    """Marks a field that clients send out of habit. It takes only the value that asks for nothing."""

    allowed: object

    def __get_pydantic_core_schema__(self, source: type, handler: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.no_info_after_validator_function(self._check, handler(source))

    def __get_pydantic_json_schema__(
        self, schema: CoreSchema, handler: GetJsonSchemaHandler
    ) -> dict[str, Any]:
        return handler(schema) | {"const": self.allowed, "description": self._description}

    @property
    def _description(self) -> str:
        is_word = isinstance(self.allowed, str) and self.allowed
        return f"supported only as {self.allowed if is_word else json.dumps(self.allowed)}"

    def _check(self, value: object) -> object:
        # To Python, True equals 1.
        if value != self.allowed or isinstance(value, bool) != isinstance(self.allowed, bool):
            raise ValueError(f"is {self._description}")
        return value


class NoOpFields(Schema):
    """Fields that clients send with any JSON request, and that change nothing here."""

    user: Any = Field(None, description="accepted; it only labels a request")
    parallel_tool_calls: Any = Field(None, description="accepted; there are no tools to call")
    best_of: Annotated[Any, Fixed(1)] = 1
    echo: Annotated[Any, Fixed(False)] = False
    length_penalty: Annotated[Any, Fixed(1)] = 1
    modalities: Annotated[Any, Fixed(["text"])] = Field(["text"])
    response_format: Annotated[Any, Fixed({"type": "text"})] = Field({"type": "text"})
    store: Annotated[Any, Fixed(False)] = False
    suffix: Annotated[Any, Fixed("")] = ""
    tool_choice: Annotated[Any, Fixed("none")] = "none"
    tools: Annotated[Any, Fixed([])] = Field([])
    use_beam_search: Annotated[Any, Fixed(False)] = False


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
