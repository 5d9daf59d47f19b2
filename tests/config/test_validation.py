"""Every field refuses what pydantic would let through by default, and says so by its name."""

import math
import subprocess
import sys
from dataclasses import asdict, fields
from typing import Annotated

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stapes import InvalidRequestError, SamplingParams, StartupError
from stapes.config.engine import EngineSettings
from stapes.config.engine_args import EngineArgs, make_settings
from stapes.config.profiler_args import ProfileStartFields
from stapes.config.validation import ListOf, Range, validate
from stapes.generation.messages import ChatOptions
from stapes.generation.params import GenerationFields
from stapes.speech.live.options import LiveFields
from stapes.speech.options import TranscriptionFields, TranscriptionOptions, make_options

SCHEMAS = [TranscriptionFields, LiveFields, GenerationFields, ProfileStartFields, ChatOptions]
ANY_TEXT = st.text(st.characters(exclude_categories=()), max_size=8)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | ANY_TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(ANY_TEXT, inner, max_size=2),
    max_leaves=3,
)


def refusal(schema, data):
    with pytest.raises(InvalidRequestError) as caught:
        schema.parse(data)
    return caught.value


def bounded_numbers(schema):
    """The name, type and bounds of each numeric field, as the JSON schema publishes them."""
    for name, described in schema.model_json_schema()["properties"].items():
        number = described.get("anyOf", [described])[0]
        if number.get("type") in ("integer", "number"):
            yield name, number


@pytest.mark.parametrize("schema", SCHEMAS[:-1])
def test_a_number_is_held_to_its_published_bounds(schema):
    numbers = dict(bounded_numbers(schema))
    assert numbers
    for name, number in numbers.items():
        inside = [number[bound] for bound in ("minimum", "maximum") if bound in number]
        outside = [number["minimum"] - 1 if "minimum" in number else number["exclusiveMinimum"]]
        if "maximum" in number:
            outside.append(number["maximum"] + 1)
        for value in (*inside, *map(np.int64, inside)):
            found = getattr(schema.parse({name: value}), name)
            assert (found, type(found)) == (value, int if number["type"] == "integer" else float)
        for value in (*outside, math.nan, math.inf, True, np.True_, "1", [1]):
            error = refusal(schema, {name: value})
            assert error.param == name
            assert str(error).startswith(f"{name} must be a")


@settings(max_examples=40)
@given(JSON)
def test_any_value_is_taken_or_refused_in_one_printable_line(value):
    for schema in SCHEMAS:
        for name in schema.model_fields:
            try:
                schema.parse({name: value})
            except InvalidRequestError as error:
                assert error.param == name
                assert str(error).startswith(name)
                assert str(error).isprintable()


@pytest.mark.parametrize("schema", [*SCHEMAS, EngineArgs])
def test_every_field_is_described(schema):
    assert [name for name, field in schema.model_fields.items() if not field.description] == []


def test_an_unknown_name_gets_a_suggestion():
    assert str(refusal(GenerationFields, {"max_token": 1})).endswith("did you mean max_tokens?")
    assert str(refusal(TranscriptionFields, {"beam_sise": 1})).endswith("did you mean beam_size?")
    with pytest.raises(StartupError, match="did you mean dtype"):
        make_settings(dtyp=None)


@pytest.mark.parametrize(
    "data",
    [{"n": "x" * 10**6}, {"n": 10**5000}, {"n": [[0] * 10**5] * 9}, {"x" * 10**6: 1}, {"\ud800": 1}],
    ids=["text", "integer", "list", "name", "surrogate"],
)
def test_a_refusal_stays_short_and_can_be_sent(data):
    error = refusal(GenerationFields, data)
    assert len(f"{error} {error.param}".encode()) < 200


def test_a_list_is_checked_only_up_to_its_first_bad_item():
    class Counted(float):
        conversions = 0

        def __float__(self):
            Counted.conversions += 1
            return -1.0

    with pytest.raises(InvalidRequestError, match="weights must be a number from 0 to 1"):
        validate(ListOf[Annotated[float, Range(0, 1)]], "weights", [Counted()] * 100)
    assert Counted.conversions == 1


def test_the_plain_dataclasses_have_the_defaults_of_their_fields():
    assert asdict(SamplingParams()) == dict(GenerationFields())
    assert make_options() == TranscriptionOptions()
    assert make_settings() == EngineSettings()
    without_argument = {field.name for field in fields(EngineSettings)} - EngineArgs.model_fields.keys()
    assert without_argument == {"commit", "snapshot", "cores", "replica", "rank"}


@pytest.mark.parametrize(
    ("modules", "absent"),
    [
        ("stapes.engine.worker, stapes.engine.startup.loader, stapes.audio.worker", {"pydantic"}),
        ("stapes, stapes.cli.main, stapes.engine.launch", {"pydantic", "numpy"}),
    ],
)
def test_what_needs_no_validation_does_not_import_it(modules, absent):
    code = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert absent & set(loaded.split()) == set()
