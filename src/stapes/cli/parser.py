"""An argument parser that reads a command line as vLLM lets it be written."""

import argparse
import json
import re
from collections.abc import Callable, Collection
from typing import Any, NoReturn

from stapes.cli.config_file import config_to_words, read_config_file
from stapes.errors import StartupError, suggestion

AddFlag = Callable[..., argparse.Action]  # takes what `add_argument` takes
_JsonFlags = dict[str, dict[str, Any]]  # each JSON flag's object, as far as it has been given

# A flag's name, any dotted keys, and any value after an equals sign.
_FLAG = re.compile(r"(--[\w-]+|-[a-zA-Z]+)((?:\.[\w-]+)*)(?:=(.*))?", re.DOTALL)
# Messages end up in logs and bug reports, so none repeats a word that may be a key or hold one.
_KEY_FLAGS = ("--api-key", "--hf-token")
_HOLDS_KEY = re.compile(r"""(api[-_]?key|hf[-_]token)["']?[\s:=]|^-+api[-_]?key""", re.IGNORECASE)


def port(text: str) -> int:
    """The type of a --port flag."""
    if not 0 <= int(text) <= 65535:
        raise ValueError(text)
    return int(text)


class FlagParser(argparse.ArgumentParser):
    """Underscores stand for dashes, dotted keys build a JSON object, and --config supplies defaults.

    This needs a table of the flags, which argparse does not publish. So add flags only through
    `add_argument`, `group` and `exclusive_group`, which record them.
    """

    def __init__(self, common: Collection[str] = (), **keywords: Any) -> None:
        """The help shows the `common` flags first, whichever group they are added to."""
        self._flags: dict[str, argparse.Action] = {}
        self._common = common
        super().__init__(formatter_class=argparse.RawDescriptionHelpFormatter, **keywords)

    def add_argument(self, *names: Any, **keywords: Any) -> argparse.Action:
        return self._recording(super().add_argument)(*names, **keywords)

    def group(self, title: str, description: str | None = None) -> AddFlag:
        """Begin a section of the help, and return the function that adds a flag to it."""
        return self._recording(self.add_argument_group(title, description).add_argument)

    def exclusive_group(self) -> AddFlag:
        """Return a function that adds flags of which at most one may be given."""
        return self._recording(self.add_mutually_exclusive_group().add_argument)

    def _recording(self, add_argument: AddFlag) -> AddFlag:
        def add_flag(*names: Any, **keywords: Any) -> argparse.Action:
            add = super(FlagParser, self).add_argument if names[-1] in self._common else add_argument
            action = add(*names, **keywords)
            self._flags.update(dict.fromkeys(action.option_strings, action))
            return action

        return add_flag

    def error(self, message: str) -> NoReturn:
        """Complain in one line, without the usage, which for most commands fills the screen."""
        if not self.exit_on_error:
            raise StartupError(message)
        advice = "" if message.endswith("?") else f"; see {self.prog} --help"
        self.exit(2, f"{self.prog}: error: {message}{advice}\n")

    def parse_command_line(self, words: list[str]) -> argparse.Namespace:
        """Parse the words after the command's name. A flag among them wins over the --config file."""
        end = words.index("--") if "--" in words else len(words)
        flags, after_dashes = words[:end], words[end:]
        given = self._parse_once(flags, after_dashes, {})
        if not getattr(given, "config", None):
            return given
        objects: _JsonFlags = {}  # The command line's keys are added to the file's.
        file_words = config_to_words(read_config_file(given.config), self._flags, given.config)
        from_file = self._parse_once(file_words, [], objects)
        given = self._parse_once(flags, after_dashes, objects)
        if given.positional_model:
            from_file.model = None
        typed = {self._flags[name].dest for name in map(_flag_name, flags) if name in self._flags}
        kept = {name: value for name, value in vars(from_file).items() if name not in typed}
        return argparse.Namespace(**vars(given) | kept | {"positional_model": given.positional_model})

    def parse_config(self, config: dict[str, Any], source: str) -> argparse.Namespace:
        """Parse keys and values as they would stand in a --config file. Messages call that `source`."""
        try:
            return self.parse_command_line(config_to_words(config, self._flags, source))
        except argparse.ArgumentError as error:
            raise StartupError(str(error)) from None

    def _parse_once(
        self, words: list[str], after_dashes: list[str], objects: _JsonFlags
    ) -> argparse.Namespace:
        """Where a command takes keys, a stray word is refused without being quoted."""
        if "--api-key" not in self._flags:
            return self.parse_args([*self._normalise(words, objects), *after_dashes])
        self._refuse_stray_keys(words)
        given, extra = self.parse_known_args([*self._normalise(words, objects), *after_dashes])
        if extra:
            typed = [word.replace("_", "-") for word in [*words, *after_dashes]]
            before = typed[: typed.index(extra[0].replace("_", "-"))]
            flags = [name for name in map(_flag_name, before) if name in self._flags]
            self.error(
                f"a word {f'after {flags[-1]}' if flags else 'before the first flag'} is neither a flag nor "
                "a flag's value; it is not shown, as it may be a key"
            )
        return given

    def _refuse_stray_keys(self, words: list[str]) -> None:
        """Refuse a key that would be taken for a flag or for another flag's value, and quoted as such."""
        last_flag = ""
        for word in words:
            name = _flag_name(word)
            is_flag = name in self._flags or (word[:2] in self._flags and word[2:].isdecimal())  # -O3
            if last_flag in _KEY_FLAGS and word.startswith("-") and not is_flag:
                self.error(
                    f"unknown flag after {last_flag} (a key that begins with a dash is written "
                    f"{last_flag}=KEY){suggestion(name, self._flags)}"
                )
            if is_flag:
                last_flag = name
            if last_flag not in _KEY_FLAGS and _HOLDS_KEY.search(word):
                self.error(
                    f"a key seems to be out of place{f' after {last_flag}' if last_flag else ''}; write "
                    "--api-key KEY as two words, or in a file `api-key: KEY` on an unindented line"
                )

    def _normalise(self, words: list[str], objects: _JsonFlags) -> list[str]:
        """Write each flag with dashes, and gather the pieces of JSON flags into `objects`."""
        plain: list[str] = []
        remaining = iter(words)
        for word in remaining:
            if not (match := _FLAG.fullmatch(word)):
                plain.append(word)
                continue
            name, keys, value = _flag_name(word), match[2], match[3]
            if name.startswith("--") and name not in self._flags:
                self.error(f"unknown flag {name}{suggestion(name, self._flags)}")
            if name in self._flags and (keys or self._flags[name].metavar == "JSON"):
                if value is None:
                    value = next(remaining, None)
                if value is None:
                    self.error(f"{word} needs a value")
                if keys or isinstance(_json_or_text(value), dict):
                    _set_dotted(objects.setdefault(self._flags[name].option_strings[-1], {}), keys, value)
                    continue
            plain.append(name + keys + ("" if value is None else f"={value}"))
        return [*(f"{name}={json.dumps(content)}" for name, content in objects.items()), *plain]


def _flag_name(word: str) -> str:
    """The flag that a word begins with, spelled with dashes, or nothing."""
    match = _FLAG.fullmatch(word)
    return match[1].replace("_", "-") if match else ""


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return text


def _set_dotted(into: dict[str, Any], keys: str, text: str) -> None:
    """Store a value under keys such as ".audio.count". Without keys, the value is an object to merge."""
    if not keys:
        into.update(_json_or_text(text))
        return
    *outer, last = keys[1:].replace("-", "_").split(".")
    for key in outer:
        if not isinstance(into.get(key), dict):
            into[key] = {}
        into = into[key]
    into[last] = _json_or_text(text)
