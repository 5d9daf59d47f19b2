"""The manual's examples run, and those that cannot be run here are well formed."""

import ast
import json
import pkgutil
import re
import shlex
import shutil
from importlib import import_module
from pathlib import Path

import pytest
import yaml

import stapes
from stapes.audio.manifest import load_manifest
from stapes.models.names import full_name
from tests import manual
from tests.manual import CONTRIBUTOR_PAGES, PAGES, ROOT, make_targets, resolves, source_text, variables_in
from tests.manual_runner import (
    TINY,
    Runner,
    parse_module,
    parse_stapes,
    spoken_in,
    write_example_files,
)
from tests.server.running import parse_flags, serving_in_process
from tests.spoken import DOOR, words

EXAMPLES = [example for page in PAGES for example in manual.examples(page)]

# Every example is run, unless a pattern here matches its code. Those are checked as far as they can be.
NOT_RUN = {
    r"^(\w+=\S+ )?stapes serve ": "It never ends. The examples that call a server get one, on a small model.",
    r"^stapes batch ": "It names folders and clusters that are not here. tests/cluster runs it.",
    r"^applications:": "It needs a Ray cluster.",
    r"^(PYTHONPATH=src )?python -m benchmarks\.": "It takes minutes, and needs a corpus or a GPU.",
    r"^python tools/": "It measures large checkpoints, and rewrites files of the package.",
    r"^make ": "It installs packages, or runs these tests.",
    r"^(pip install|apt-get install|python3 -m venv|source) ": "It changes the environment.",
    r"^export STAPES_API_KEY=": "It only sets a variable for the next command.",
    r"^docker ": "It needs Docker.",
    r"from (livekit|pipecat|agents)\b": "The client is not installed. tests/server sends the same requests.",
}

# An example must print, or write to a file, what its recording says. These must give something else.
_NO_ERRORS = r"(?s)Failed requests: +0\b.*WER \(%\): +0\.00"
EXPECTED = {
    "stapes bench serve": _NO_ERRORS,
    "--profile": "stapes::int8_linear",
    "--save-result": '"stapes_format": 1',
    "stapes collect-env": rf"(?s){re.escape(stapes.__version__)}.*torch",
    "--speakers": rf"^Speaker A: {DOOR.text}",
    "--num-speakers": r"^Speaker A: Please",
    "-o meeting.srt": rf"^1\n00:00:0\d,\d+ --> 00:00:0\d,\d+\n{DOOR.text}",
    "response_format=srt": rf"^1\n00:00:0\d,\d+ --> 00:00:0\d,\d+\n{DOOR.text}",
    "--format text,vtt": rf"(?s)Channel 0: {DOOR.text}.*WEBVTT",
    "timestamp_granularities[]=word": r'"word": "door\.", "start": \d',
    "stream=true": rf'(?s)transcript\.text\.delta.*"text": "{DOOR.text}".*data: \[DONE\]',
    "temperature=warm": r'"param": "temperature"',
    "/metrics": r"(?m)^stapes:audio_seconds_total\{",
    "/openapi.json": r'"/v1/audio/transcriptions"',
    '"vllm": stapes': r"stapes\.inputs\.TextPrompt",
    # Models with random weights say something, but nothing in particular.
    "chat.completions.create": r"\S",
    "llm.chat": r"\S",
}


def is_run(example):
    if example.language not in ("sh", "python"):
        return False
    # The code on these pages is taken out of its context, or is a sketch.
    if example.language == "python" and example.page in CONTRIBUTOR_PAGES:
        return False
    return not any(re.search(pattern, example.code) for pattern in NOT_RUN)


@pytest.fixture(scope="module")
def example_files(tmp_path_factory):
    write_example_files(folder := tmp_path_factory.mktemp("examples"))
    return folder


@pytest.fixture
def folder(example_files, tmp_path, monkeypatch):
    """A fresh copy of the examples' files, as the current folder."""
    monkeypatch.chdir(shutil.copytree(example_files, tmp_path / "example"))
    return Path.cwd()


@pytest.fixture
def own_server(example, folder, saved, tmp_path):
    """The server that the example's page has told the reader to start, with a small model."""
    [*_, command] = [
        each.code
        for each in manual.examples(example.page)
        if each.code.startswith("stapes serve") and each.line < example.line
    ]
    match shlex.split(command)[2:]:
        case ["Qwen/Qwen2-Audio-7B-Instruct" as name]:
            flags = [saved("qwen2-audio")[0], "--served-model-name", name, "--dtype", "float32"]
        case flags:
            flags = [TINY, *flags]
    with serving_in_process(tmp_path, *flags) as server:
        yield server


@pytest.fixture
def runner(example, request, monkeypatch, shared_llm):
    def load_model(model=TINY, **settings):
        stand_in = TINY if full_name(model).startswith("openai/whisper-") else "qwen3"
        return shared_llm(stand_in, **settings)

    def get_server():
        needs_its_own = "chat.completions" in example.code or "--profile" in example.code
        return request.getfixturevalue("own_server" if needs_its_own else "tiny_server")

    return Runner(monkeypatch, load_model, get_server)


@pytest.mark.parametrize("example", [*filter(is_run, EXAMPLES)], ids=str)
def test_an_example_runs(example, folder, runner, capfd):
    if example.code.startswith("curl") and not shutil.which("curl"):
        pytest.skip("needs curl")
    given = set(folder.rglob("*"))
    runner.run(example)
    printed = capfd.readouterr().out
    written = [path for path in sorted(set(folder.rglob("*")) - given) if path.is_file()]
    result = "".join([printed, *(path.read_text() for path in written if path.suffix != ".gz")])

    if patterns := [pattern for sign, pattern in EXPECTED.items() if sign in example.code]:
        assert all(re.search(pattern, result) for pattern in patterns), result
    else:
        assert " ".join(words(spoken_in(example))) in " ".join(words(result))
    if (shown := example.shown_output) and shown.startswith("{"):
        assert json.loads(printed) == json.loads(shown)
    elif shown:
        assert words(printed) == words(shown)


@pytest.mark.parametrize("example", [example for example in EXAMPLES if not is_run(example)], ids=str)
def test_an_example_that_is_not_run_is_well_formed(example, folder, monkeypatch):
    match example.language:
        case "sh":
            check_command(shlex.split(example.code), monkeypatch)
        case "python":
            imports = [node for node in ast.walk(ast.parse(example.code)) if isinstance(node, ast.ImportFrom)]
            for node in imports:
                if node.module.startswith("stapes"):
                    assert all(resolves(f"{node.module}.{alias.name}") for alias in node.names)
        case "json":  # A line of a manifest.
            Path("manifest.jsonl").write_text(example.code)
            [clip] = load_manifest("manifest.jsonl")
            assert Path(clip.audio).samefile("calls/1.flac")
        case "yaml":
            flags, ray = yaml.safe_load(example.code), []
            if applications := flags.get("applications"):
                assert callable(pkgutil.resolve_name(applications[0]["import_path"]))
                flags, ray = applications[0]["args"], ["--ray"]
            Path("config.yaml").write_text(yaml.safe_dump(flags))
            assert parse_stapes(["serve", "--config", "config.yaml", *ray]).model == flags["model"]
        case language:
            pytest.fail(f"there is no check for {language}")


def check_command(command, monkeypatch):
    """Give the command to its own argument parser, or else look for the files that it names."""
    while re.match(r"[A-Z_]+=", command[0]):
        variable = command.pop(0).partition("=")[0]
        assert variable == "PYTHONPATH" or variable in variables_in(source_text())
    match command:
        case ["stapes", *arguments]:
            Path("cert.pem").touch(), Path("key.pem").touch()
            parse_stapes(arguments)
        case ["python", "-m", "benchmarks.kernels"]:  # It has no arguments, so it would start at once.
            assert callable(import_module("benchmarks.kernels").main)
        case ["python", "-m", module, *arguments]:
            parse_module(module, arguments, monkeypatch)
        case ["python", script, *_] | ["docker", "build", "-f", script, *_]:
            assert (ROOT / script).is_file()
        case ["docker", "run", *arguments]:  # The images' entry point is `stapes serve`.
            assert parse_flags(arguments[-1])[0].model == arguments[-1]
        case ["make", target, *variables]:
            assert target in make_targets()
            if target == "bench":
                flags = dict(variable.split("=", 1) for variable in variables).get("ARGS", "")
                parse_module("benchmarks.compare", shlex.split(flags), monkeypatch)
        case ["pip", "install", pinned, *_] if "==" in pinned:
            assert pinned in (ROOT / "constraints.txt").read_text().splitlines()
        case ["export", assignment, *_]:
            assert assignment.partition("=")[0] in variables_in(source_text())
        case _:
            assert command[0] in ("pip", "apt-get", "python3", "source")


def test_no_exception_outlives_its_example():
    codes = [example.code for example in EXAMPLES]
    assert [pattern for pattern in NOT_RUN if not any(re.search(pattern, code) for code in codes)] == []
    run = [example.code for example in EXAMPLES if is_run(example)]
    assert [sign for sign in EXPECTED if not any(sign in code for code in run)] == []
