"""The profiler's arguments: `--profiler-config` with vLLM's keys, and the fields that start a profile."""

import logging
import os
import re
import tempfile
from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field

from stapes.config.engine import ProfilerSettings
from stapes.config.validation import Range, Schema, must_be
from stapes.errors import StartupError, shown, suggestion

log = logging.getLogger(__name__)

_KEYS_WITHOUT_EFFECT = ("ignore_frontend", "torch_profiler_dump_cuda_time_total")
_DELAY = "engine steps before recording begins"
_LENGTH = "engine steps to record, or 0 for no limit"


class ProfilerArgs(Schema):
    """The keys of `--profiler-config`."""

    none_is_default: ClassVar[bool] = False

    profiler: Literal["torch"] = "torch"
    torch_profiler_dir: str = Field("", description="the local folder that traces are written to")
    torch_profiler_record_shapes: bool = ProfilerSettings.torch_profiler_record_shapes
    torch_profiler_with_flops: bool = ProfilerSettings.torch_profiler_with_flops
    torch_profiler_with_memory: bool = ProfilerSettings.torch_profiler_with_memory
    torch_profiler_with_stack: bool = ProfilerSettings.torch_profiler_with_stack
    torch_profiler_use_gzip: bool = ProfilerSettings.torch_profiler_use_gzip
    delay_iterations: int = Field(ProfilerSettings.delay_iterations, ge=0, description=_DELAY)
    max_iterations: int = Field(ProfilerSettings.max_iterations, ge=0, description=_LENGTH)

    @classmethod
    def handle_unknown(cls, name: str, value: object) -> None:
        if name not in _KEYS_WITHOUT_EFFECT:
            raise StartupError(
                f"profiler_config has no key {shown(name)}{suggestion(name, cls.model_fields)}"
            )
        if value is not None:
            log.info("profiler_config's %s has no effect: only the engine is profiled, with its table", name)

    def to_settings(self) -> ProfilerSettings:
        """Make the folder and try writing to it now, so that no profile is lost after it was recorded."""
        if not self.torch_profiler_dir or "://" in self.torch_profiler_dir:
            raise StartupError("profiler_config needs a local folder as its torch_profiler_dir")
        folder = os.path.abspath(os.path.expanduser(self.torch_profiler_dir))
        try:
            os.makedirs(folder, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise StartupError(f"traces cannot be written to {folder}: {error.strerror}") from None
        values = {name: value for name, value in self if name != "profiler"}
        values["torch_profiler_dir"] = folder
        return ProfilerSettings(**values)


def _file_name_prefix(value: object) -> object:
    """The prefix begins a file's name, so it must not lead to another folder."""
    if not (isinstance(value, str) and re.fullmatch(r"(\w[\w.-]{0,99})?", value, re.ASCII)):
        raise must_be("up to 100 letters, digits, dots and dashes", value)
    return value


_Steps = Annotated[int, Range(0, 2**31)]


class ProfileStartFields(Schema):
    """What starts one profile. A count that is left out comes from `--profiler-config`."""

    profile_prefix: Annotated[str, BeforeValidator(_file_name_prefix)] = Field(
        "", description="begins the names of the trace's files"
    )
    delay_iterations: _Steps | None = Field(None, description=_DELAY)
    max_iterations: _Steps | None = Field(None, description=_LENGTH)
