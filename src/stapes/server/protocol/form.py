"""Turning the text fields of a form into the typed values that a schema validates.

A form has only text, and may repeat a name. How a field is read follows from its annotation in the schema.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache
from types import UnionType
from typing import Annotated, Any, BinaryIO, ClassVar, Union, get_args, get_origin

import msgspec
from pydantic import Field, WithJsonSchema

from stapes.config.validation import MAX_PARAM_CHARS, Schema, validate
from stapes.errors import InvalidRequestError, shown, suggestion
from stapes.speech.terms.lists import Terms

FormItem = tuple[str, str | BinaryIO]

BINARY = WithJsonSchema({"type": "string", "format": "binary"})
BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
# How text becomes each type, and what to call that type in a refusal.
_PARSERS: dict[object, tuple[Callable[[str], object], str]] = {
    bool: (lambda text: BOOLEANS[text.lower()], "true or false"),
    int: (int, "a whole number"),
    float: (float, "a number"),
}


def missing_file(name: str = "file") -> InvalidRequestError:
    return InvalidRequestError(f"send exactly one audio file, as the multipart upload `{name}`", name)


class TextFields(Schema):
    """Fields that arrive as text, in a form or in a query string."""

    # Fields that the route sets, and that a form may not.
    reserved: ClassVar[tuple[str, ...]] = ()
    # List fields that are not split at commas. A name with `[]` and one without count as two here.
    unsplit: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def decode(cls, items: Iterable[FormItem]) -> dict[str, Any]:
        """Returns the form's fields as `parse` takes them. An empty field counts as not set.

        A list may be repeated, with or without `[]` after its name, and may have commas between its items.
        """
        values: dict[str, list[str | BinaryIO]] = {}
        for name, value in items:
            if value != "":
                values.setdefault(name, []).append(value)
        fields: dict[str, Any] = {}
        types = _field_types(cls)
        for name, given in values.items():
            is_list = types.get(name.removesuffix("[]")) in (list, tuple)
            if not is_list:
                cls.check_known(name)
            texts = [value.strip() for value in given if isinstance(value, str)]
            if len(texts) < len(given):
                raise InvalidRequestError(f"{name} must be text, not a file", name)
            if is_list:
                listed = fields.setdefault(name.removesuffix("[]"), [])
                for text in texts:
                    listed += cls._list_items(name, text)
            else:
                fields[name] = cls.decode_scalar(name, texts)
        return fields

    @classmethod
    def check_known(cls, name: str) -> None:
        """Refuses a name that is no field of this form."""
        if name not in (types := _field_types(cls)):
            message = f"the field {shown(name)} is not supported{suggestion(name, types)}"
            raise InvalidRequestError(message, name[:MAX_PARAM_CHARS])

    @classmethod
    def decode_scalar(cls, name: str, texts: Sequence[str]) -> object:
        """Returns the one value of a field, which may have been sent several times."""
        if len(set(texts)) > 1:
            raise InvalidRequestError(f"{name} must be given once", name)
        parse, expected = _PARSERS.get(_field_types(cls)[name], (str, "text"))
        try:
            return parse(texts[0])
        except (ValueError, KeyError):
            raise InvalidRequestError(f"{name} must be {expected}, not {shown(texts[0])}", name) from None

    @classmethod
    def _list_items(cls, name: str, text: str) -> Sequence[str]:
        with suppress(ValueError):  # Some clients write a list as JSON.
            return msgspec.json.decode(text, type=list[str])
        if name in cls.unsplit:
            return [text]
        # A field that is a tuple has its own reader of text, as for weights or pairs.
        field = cls.model_fields[name.removesuffix("[]")]
        reader = field.rebuild_annotation() if _plain_type(field.annotation) is tuple else Terms
        items: Sequence[str] = validate(reader, name, text)
        return items


class FormRequest(TextFields):
    """A multipart form with one file."""

    file_field: ClassVar[str] = "file"

    file: Annotated[Any, BINARY] = Field(
        description="the recording, in any audio or video format that FFmpeg reads"
    )

    @classmethod
    def decode(cls, items: Iterable[FormItem]) -> dict[str, Any]:
        items = list(items)
        files = [value for name, value in items if name == cls.file_field]
        if len(files) != 1 or isinstance(files[0], str):
            raise missing_file(cls.file_field)
        return super().decode(item for item in items if item[0] != cls.file_field) | {
            cls.file_field: files[0]
        }


@cache
def _field_types(schema: type[TextFields]) -> dict[str, object]:
    """Returns the plain type of each field that a form may hold, by the name under which it is sent."""
    return {
        field.alias or name: _plain_type(field.annotation)
        for name, field in schema.model_fields.items()
        if name not in schema.reserved
    }


def _plain_type(annotation: object) -> object:
    """Returns `int` for `Annotated[int, ...] | None`, `list` for `list[str]`, and so on."""
    origin = get_origin(annotation)
    if origin in (Annotated, Union, UnionType):
        return _plain_type(get_args(annotation)[0])
    return origin or annotation
