"""Reading a config's fields into a dataclass."""

from dataclasses import MISSING, fields
from typing import Any, TypeVar

Config = TypeVar("Config")

# The attention kernels work on heads in pieces of this many values.
HEAD_SIZE_MULTIPLE = 16


def read_config(kind: type[Config], content: Any, **defaults: Any) -> Config:
    """Build the dataclass `kind` from a section of a config.

    Raises ValueError for a field that is missing, or a size that is not a positive whole number.
    """
    if not isinstance(content, dict):
        raise ValueError("a section is missing")
    found = {}
    for field in fields(kind):  # type: ignore[arg-type]
        value = found[field.name] = content.get(field.name, defaults.get(field.name, field.default))
        if value is MISSING:
            raise ValueError(f"it has no {field.name}")
        if field.type is int and not (type(value) is int and value > 0):
            raise ValueError(f"{field.name} is {value!r}")
    return kind(**found)


def check_heads(width: int, heads: int, name: str = "d_model") -> None:
    """Raise ValueError unless the heads have a size that the attention kernels can run."""
    if width % (HEAD_SIZE_MULTIPLE * heads):
        raise ValueError(
            f"{name} ({width}) must be a multiple of {HEAD_SIZE_MULTIPLE} times the heads ({heads})"
        )
