"""The YAML file of `--config`, and the command line that it stands for.

The file may hold API keys, so no message quotes text that could be one.
"""

import argparse
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stapes.errors import StartupError, suggestion
from stapes.utils.files import path_advice

_ON_WORDS = ("true", "yes", "on", "1")
_OFF_WORDS = ("false", "no", "off", "0")


def read_config_file(path: Path) -> dict[Any, Any]:
    """Read a YAML file of flags and their values.

    Plain values stay the text that was written, or YAML would read 0123 as 83 and off as false.
    """
    import yaml

    try:
        data = path.read_bytes()
        typed, written, tree = yaml.safe_load(data), yaml.load(data, yaml.BaseLoader), yaml.compose(data)
    except OSError as error:
        advice = path_advice(path) if isinstance(error, FileNotFoundError) else ""
        raise StartupError(f"{path} cannot be read: {error.strerror}{advice}") from None
    # PyYAML's own messages quote the file, which may hold keys.
    except yaml.reader.ReaderError:
        raise StartupError(f"{path} is not valid YAML: save it as plain text in UTF-8") from None
    except yaml.MarkedYAMLError as error:
        marks = filter(None, [error.context_mark, error.problem_mark])
        places = dict.fromkeys(f"line {mark.line + 1}, column {mark.column + 1}" for mark in marks)
        raise StartupError(
            f"{path} is not valid YAML at {' to '.join(places)}; check the indentation, quotes and brackets"
        ) from None
    except (ValueError, KeyError):  # from a value that only looks like a date, or does not suit its !!tag
        raise StartupError(f"{path} is not valid YAML: a value needs quotes around it") from None
    if typed is None or tree is None:
        return {}
    if not isinstance(typed, dict):
        raise StartupError(f"{path} must hold flags and their values, as in `max-num-seqs: 16`")
    names = [str(key.value).replace("_", "-") for key, _ in tree.value]
    for name, (_, value) in zip(names, tree.value, strict=True):
        if value.value and names.count(name) > 1:
            raise StartupError(f"{path} has {name} twice")
        for item in value.value if isinstance(value, yaml.SequenceNode) else [value]:
            # YAML joins a stray indented line to the value above it, whose refusal would then quote it.
            is_unquoted = isinstance(item, yaml.ScalarNode) and item.style is None
            if is_unquoted and item.end_mark.line > item.start_mark.line:
                raise StartupError(
                    f"{path}, line {item.end_mark.line + 1}, is indented but belongs to no flag"
                )
    return {
        key: value if value is None or isinstance(value, dict) else written.get(key, value)
        for key, value in typed.items()
    }


def config_to_words(
    config: dict[str, Any], flags: Mapping[str, argparse.Action], source: Path | str
) -> list[str]:
    """Write a config's entries as the words of a command line. Messages call the config `source`."""
    words: list[str] = []
    for number, (key, value) in enumerate(config.items(), 1):
        flag, dot, dotted_keys = str(key).strip().lstrip("-").partition(".")
        name = "--" + flag.replace("_", "-")
        if name not in flags or name == "--config":
            close = suggestion(name[2:], (known[2:] for known in flags))
            # A missing space or bracket makes an API key part of a name, or a name without a value.
            if value is None or not re.fullmatch(r"[a-zA-Z_.-]+", str(key)):
                raise StartupError(f"{source}: entry {number} is not of the form `flag: value`{close}")
            raise StartupError(f"{source} has the unknown key {key!r}{close}")
        action = flags[name]
        if name == "--api-key":
            words += [f"{name}={each}" for each in _api_keys(value, source)]
        elif value is None:
            continue
        elif action.nargs == 0:
            if str(value).lower() in _ON_WORDS:
                words.append(name)
            elif str(value).lower() in _OFF_WORDS:
                words += [opposite for opposite in action.option_strings if opposite != name]
            else:
                raise StartupError(f"{source}: {key} must be true or false")
        elif action.nargs == "+" and isinstance(value, list):
            if value:
                words += [name, *map(str, value)]
        else:
            text = json.dumps(value, default=str) if isinstance(value, dict | list) else value
            words.append(f"{name}{dot}{dotted_keys}={text}")
    return words


def _api_keys(value: Any, source: Path | str) -> list[str | int]:
    keys = value if isinstance(value, list) else [value]
    # An unset variable in a template leaves nothing after the colon, which must not leave the server open.
    if not keys or None in keys:
        raise StartupError(
            f"{source}: api-key cannot be empty; give it a key, or remove it to serve without one"
        )
    if not all(isinstance(key, str | int) for key in keys):
        raise StartupError(f"{source}: api-key must be a key or a list of keys; put each in quotes")
    return keys
