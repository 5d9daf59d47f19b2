"""A command line as vLLM lets it be written, turned into one that argparse reads."""

import argparse
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stapes.errors import StartupError, suggestion

_FLAG = re.compile(r"(--[\w-]+|-[a-zA-Z]+)((?:\.[\w-]+)*)(?:=(.*))?", re.DOTALL)
# Messages end up in logs and bug reports, so none repeats a word that may be a key or hold one.
_KEY_FLAGS = ("--api-key", "--hf-token")
_HOLDS_KEY = re.compile(r"""(api[-_]?key|hf[-_]token)["']?[\s:=]|^-+api[-_]?key""", re.IGNORECASE)
_SWITCH_WORDS = dict.fromkeys(["true", "yes", "on", "1"], True) | dict.fromkeys(
    ["false", "no", "off", "0"], False
)


class Words:
    """Underscores stand for dashes, dotted keys build a JSON object, and --config supplies defaults."""

    def __init__(self, parser: argparse.ArgumentParser) -> None:
        self._parser = parser
        self._actions = parser._option_string_actions

    def parse(self, words: list[str]) -> argparse.Namespace:
        end = words.index("--") if "--" in words else len(words)
        given = self._parse(words[:end], words[end:], {})
        if not getattr(given, "config", None):
            return given
        objects: dict[str, dict[str, Any]] = {}  # The command line's keys are added to the file's.
        configured = self._parse([*self._from_keys(_read_yaml(given.config), given.config)], [], objects)
        given = self._parse(words[:end], words[end:], objects)
        if given.positional_model:
            configured.model = None
        typed = {self._actions[name].dest for name in map(_name_of, words[:end]) if name in self._actions}
        kept = {name: value for name, value in vars(configured).items() if name not in typed}
        return argparse.Namespace(**vars(given) | kept | {"positional_model": given.positional_model})

    def parse_keys(self, keys: dict[str, Any], path: str) -> argparse.Namespace:
        """As they would stand in a file for --config."""
        return self.parse([*self._from_keys(keys, path)])

    def _parse(
        self, words: list[str], after_dashes: list[str], objects: dict[str, dict[str, Any]]
    ) -> argparse.Namespace:
        if "--api-key" not in self._actions:
            return self._parser.parse_args([*self._plain(words, objects), *after_dashes])
        self._refuse_stray_keys(words)
        given, extra = self._parser.parse_known_args([*self._plain(words, objects), *after_dashes])
        if extra:
            typed = [word.replace("_", "-") for word in [*words, *after_dashes]]
            before = typed[: typed.index(extra[0].replace("_", "-"))]
            flags = [name for name in map(_name_of, before) if name in self._actions]
            self._parser.error(
                f"a word {f'after {flags[-1]}' if flags else 'before the first flag'} is neither a flag nor "
                "a flag's value; it is not shown, as it may be a key"
            )
        return given

    def _refuse_stray_keys(self, words: list[str]) -> None:
        """Refuses a key that would be taken for a flag or for another flag's value, and quoted as such."""
        last_flag = ""
        for word in words:
            name = _name_of(word)
            is_flag = name in self._actions or (word[:2] in self._actions and word[2:].isdecimal())  # -O3
            if last_flag in _KEY_FLAGS and word.startswith("-") and not is_flag:
                self._parser.error(
                    f"unknown flag after {last_flag} (a key that begins with a dash is written "
                    f"{last_flag}=KEY){suggestion(name, self._actions)}"
                )
            if is_flag:
                last_flag = name
            if last_flag not in _KEY_FLAGS and _HOLDS_KEY.search(word):
                self._parser.error(
                    f"a key seems to be out of place{f' after {last_flag}' if last_flag else ''}; write "
                    "--api-key KEY as two words, or in a file `api-key: KEY` on an unindented line"
                )

    def _plain(self, words: list[str], objects: dict[str, dict[str, Any]]) -> list[str]:
        plain: list[str] = []
        remaining = iter(words)
        for word in remaining:
            if not (match := _FLAG.fullmatch(word)):
                plain.append(word)
                continue
            name, keys, value = _name_of(word), match[2], match[3]
            if name.startswith("--") and name not in self._actions:
                self._parser.error(f"unknown flag {name}{suggestion(name, self._actions)}")
            if name in self._actions and (keys or self._actions[name].metavar == "JSON"):
                if (value := next(remaining, None) if value is None else value) is None:
                    self._parser.error(f"{word} needs a value")
                if keys or isinstance(_read_value(value), dict):
                    _merge(objects.setdefault(self._actions[name].option_strings[-1], {}), keys, value)
                    continue
            plain.append(name + keys + ("" if value is None else f"={value}"))
        return [*(f"{name}={json.dumps(content)}" for name, content in objects.items()), *plain]

    def _from_keys(self, given: dict[str, Any], path: Path | str) -> Iterator[str]:
        for place, (key, value) in enumerate(given.items(), 1):
            flag, dot, keys = str(key).strip().lstrip("-").partition(".")
            name = "--" + flag.replace("_", "-")
            if name not in self._actions or name == "--config":
                close = suggestion(name[2:], (known[2:] for known in self._actions))
                # A missing space or bracket makes an API key part of a name, or a name without a value.
                if value is None or not re.fullmatch(r"[a-zA-Z_.-]+", str(key)):
                    raise StartupError(f"{path}: entry {place} is not of the form `flag: value`{close}")
                raise StartupError(f"{path} has the unknown key {key!r}{close}")
            action = self._actions[name]
            if name == "--api-key":
                yield from (f"{name}={each}" for each in _api_keys(value, path))
                continue
            if value is None:
                continue
            if action.nargs == 0:
                if (is_on := _SWITCH_WORDS.get(str(value).lower())) is None:
                    raise StartupError(f"{path}: {key} must be true or false")
                yield from (other for other in action.option_strings if (other == name) == is_on)
            elif action.nargs == "+" and isinstance(value, list):
                yield from [name, *map(str, value)] * bool(value)
            else:
                written = json.dumps(value, default=str) if isinstance(value, dict | list) else value
                yield f"{name}{dot}{keys}={written}"


def _api_keys(value: Any, path: Path | str) -> list[str | int]:
    keys = value if isinstance(value, list) else [value]
    # An unset variable in a template leaves nothing after the colon, which must not leave the server open.
    if not keys or None in keys:
        raise StartupError(
            f"{path}: api-key cannot be empty; give it a key, or remove it to serve without one"
        )
    if not all(isinstance(key, str | int) for key in keys):
        raise StartupError(f"{path}: api-key must be a key or a list of keys; put each in quotes")
    return keys


def _name_of(word: str) -> str:
    match = _FLAG.fullmatch(word)
    return match[1].replace("_", "-") if match else ""


def _read_value(text: str) -> Any:
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return text


def _merge(into: dict[str, Any], keys: str, text: str) -> None:
    if not keys:
        into.update(_read_value(text))
        return
    *outer, last = keys[1:].replace("-", "_").split(".")
    for key in outer:
        if not isinstance(into.get(key), dict):
            into[key] = {}
        into = into[key]
    into[last] = _read_value(text)


def _read_yaml(path: Path) -> dict[Any, Any]:
    """Plain values stay the text that was written, or YAML would read 0123 as 83 and off as false."""
    import yaml

    try:
        data = path.read_bytes()
        typed, written, tree = yaml.safe_load(data), yaml.load(data, yaml.BaseLoader), yaml.compose(data)
    except OSError as error:
        raise StartupError(f"{path} cannot be read: {error.strerror}") from None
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
