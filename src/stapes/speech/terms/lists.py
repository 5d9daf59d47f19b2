"""Reading lists of terms, as people type them and as Notepad or a spreadsheet saves them."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, NamedTuple

from pydantic import PlainValidator

from stapes.config.validation import valid_text
from stapes.errors import shown
from stapes.speech.words import has_unspaced_script

MAX_SPEAKERS = 16  # that diarization tells apart in one recording
MAX_TERMS = 10_000  # hotwords, or replacements
MAX_TERM_CHARS = 200
MAX_LIST_CHARS = 200_000  # of all hotwords together, whose tokens go with every window
MAX_WEIGHT = 5
_FUNASR_WEIGHT = 20  # the usual one in FunASR's files

# Terms end at a line end, a tab, a semicolon or a comma, but 1,000 is one term. A spreadsheet puts a cell
# that holds any of these in quotes.
_SEPARATOR = r"(?:[\r\n\t;\u2028\uff0c\uff1b\u3001]|(?<!\d),|,(?!\d))"
_CELL = re.compile(rf' *+"(?P<quoted>(?:[^"]|"")*+)" *+(?={_SEPARATOR}|$)|(?P<plain>(?:(?!{_SEPARATOR}).)++)')
# What UTF-16 or a code page leaves when read as UTF-8, and a byte-order mark when read as a code page.
_WRONGLY_DECODED = re.compile("[\0\ufffd\ud800-\udfff]|^(?:\xef\xbb\xbf|\xff\xfe|\xfe\xff)")
_NUMBER = r"-?(?:[0-9]{1,9}(?:[.,][0-9]{0,20})?|\.[0-9]{1,20})"
# After a digit the colon needs a space before it, so that 10:30 stays a term.
_WEIGHT = re.compile(rf"(?:(?<=\S) |(?<=[^\d\s])): ?({_NUMBER})$")
_COMMA_BEFORE_WEIGHT = re.compile(r"^([^,;\t]*),(?=\d(?:\.\d+)?$)")  # GPT-4,2 is two cells, unlike 1,000.
_ARROW = "=>"


class Hotword(NamedTuple):
    text: str
    weight: float = 1.0


def correctly_decoded(value: object) -> str:
    """Return the text without byte-order marks. Refuse it if it was decoded wrongly on its way here."""
    if isinstance(value, str) and _WRONGLY_DECODED.search(value):
        raise ValueError("is not valid Unicode text; if it comes from a file, save that as UTF-8")
    return without_byte_order_marks(value)


def without_byte_order_marks(value: object) -> str:
    return valid_text(value).replace("\ufeff", "")


def _items(value: object) -> list[str]:
    """Read a list, or one text with separators. An item of a list keeps its commas."""
    if isinstance(value, list | tuple):
        items = correctly_decoded("\n".join(map(valid_text, value))).splitlines()
    else:
        cells = _CELL.finditer(correctly_decoded(value))
        items = [cell["plain"] or cell["quoted"].replace('""', '"') for cell in cells]
    return list(filter(None, (" ".join(item.split()) for item in items)))


def split_terms(value: object) -> tuple[str, ...]:
    """Read terms without repeats."""
    return tuple(dict.fromkeys(_items(value)))


def _from_json(value: object) -> object:
    """A form or a flag can give an object only as text."""
    if isinstance(value, str) and value.lstrip("\ufeff \r\n").startswith("{"):
        with suppress(ValueError, RecursionError):
            return json.loads(value.lstrip("\ufeff"))
    return value


def _split_hotwords(value: object) -> tuple[str, ...]:
    """Read terms, and write each weight after a colon, however it was given."""
    value = _from_json(value)
    if isinstance(value, Mapping):
        if not all(type(weight) in (int, float) and abs(weight) < 1e9 for weight in value.values()):
            raise ValueError("must give each term a number as its weight")
        value = [f"{' '.join(valid_text(term).split())} :{weight:f}" for term, weight in value.items()]
    elif isinstance(value, str):
        value = _weighted_lines(correctly_decoded(value)) or value
    terms = split_terms(value)
    if len(terms) > MAX_TERMS:
        raise ValueError(f"may have {MAX_TERMS} terms, not {len(terms)}")
    hotwords = list(map(to_hotword, terms))
    if sum(len(term.text) for term in hotwords) > MAX_LIST_CHARS:
        raise ValueError(f"may have {MAX_LIST_CHARS} characters in all")
    for term in hotwords:
        if len(term.text) > MAX_TERM_CHARS:
            raise ValueError(f"has a term of over {MAX_TERM_CHARS} characters; put commas between the terms")
        if not 0 < term.weight <= MAX_WEIGHT:
            raise ValueError(f"gives {shown(term.text)} a weight that is not over 0 and at most {MAX_WEIGHT}")
    return terms


def _weighted_lines(text: str) -> list[str]:
    """Read a spreadsheet's columns of terms and weights, or FunASR's lines of a term and a weight."""
    lines = [line for line in map(str.strip, text.splitlines()) if line]
    if len(lines) < 2 or len(lines) > MAX_TERMS + 1:
        return []
    rows = [_items(_COMMA_BEFORE_WEIGHT.sub("\\1\t", line)) for line in lines]
    if rows[0][1:] and rows[0][1].lower() in ("weight", "boost"):
        del rows[0]
    weights = [row[1] for row in rows if len(row) == 2]
    if weights and max(map(len, rows)) == 2 and all(re.fullmatch(_NUMBER, weight) for weight in weights):
        return [" :".join(row) for row in rows]
    pairs = [line.rpartition(" ")[::2] for line in lines]
    if not all(term and re.fullmatch("[1-9]?[05]|100", weight) for term, weight in pairs):
        return []
    # "Windows 10" and "Audi 80" are terms, so besides round numbers it takes FunASR's script or usual weight.
    if has_unspaced_script(text) or str(_FUNASR_WEIGHT) in dict(pairs).values():
        return [f"{term} :{int(weight) / _FUNASR_WEIGHT}" for term, weight in pairs]
    return []


def to_hotword(term: str) -> Hotword:
    if ":" in term and (weight := _WEIGHT.search(term[-MAX_TERM_CHARS:])):
        return Hotword(term.removesuffix(weight[0]), float(weight[1].replace(",", ".")))
    return Hotword(term)


def _split_replacements(value: object) -> tuple[str, ...]:
    """Read corrections, and write each as wrong=>right, however it was given."""
    value = _from_json(value)
    if isinstance(value, Mapping):
        value = [" ".join(_ARROW.join(map(valid_text, pair)).split()) for pair in value.items()]
    entries = split_terms(value)
    if len(entries) > MAX_TERMS:
        raise ValueError(f"may have {MAX_TERMS} pairs, not {len(entries)}")
    corrections: dict[str, str] = {}
    for entry in entries:
        wrong, right = to_replacement(entry)
        if not (wrong and right) or _ARROW in right:
            raise ValueError(f"takes pairs like wrong=>right, not {shown(entry)}")
        if max(len(wrong), len(right)) > MAX_TERM_CHARS:
            raise ValueError(f"may have {MAX_TERM_CHARS} characters on each side of a pair")
        if corrections.setdefault(wrong, right) != right:
            raise ValueError(f"has two corrections for {shown(wrong)}")
    return entries


def to_replacement(entry: str) -> tuple[str, str]:
    wrong, _, right = entry.partition(_ARROW)
    return wrong.strip(), right.strip()


def _split_names(value: object) -> tuple[str, ...]:
    """Read names, which count by their place. So one may come twice, and none may be left out."""
    names = _items(value)
    if (
        len(names) != len(value)
        if isinstance(value, list | tuple)
        else re.search("(^|[,;]) *[,;]", str(value))
    ):
        raise ValueError("has an empty name; to keep a letter, write it, as in Ann,B,Carl")
    if len(names) > MAX_SPEAKERS or any(len(name) > MAX_TERM_CHARS for name in names):
        raise ValueError(f"takes up to {MAX_SPEAKERS} names of up to {MAX_TERM_CHARS} characters")
    return tuple(names)


Terms = Annotated[tuple[str, ...], PlainValidator(split_terms, json_schema_input_type=str | list[str])]
Hotwords = Annotated[
    tuple[str, ...],
    PlainValidator(_split_hotwords, json_schema_input_type=str | list[str] | dict[str, float]),
]
Replacements = Annotated[
    tuple[str, ...],
    PlainValidator(_split_replacements, json_schema_input_type=str | list[str] | dict[str, str]),
]
Names = Annotated[tuple[str, ...], PlainValidator(_split_names, json_schema_input_type=str | list[str])]
