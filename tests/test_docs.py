"""The manual is true: its examples run, its links lead somewhere, and the names in it exist."""

import argparse
import ast
import inspect
import json
import pkgutil
import re
import shlex
import shutil
from functools import cache
from importlib import import_module
from pathlib import Path

import pytest
import yaml

import stapes
from stapes.audio.manifest import load_manifest
from stapes.cli.main import main
from stapes.cli.parser import FlagParser
from stapes.models.names import full_name
from tests import manual
from tests.manual import PAGES, ROOT
from tests.manual_runner import (
    TINY,
    Runner,
    parse_module,
    parse_stapes,
    spoken_in,
    write_example_files,
)
from tests.server.running import parse_flags, post, serving_in_process
from tests.spoken import DOOR, words

EXAMPLES = [example for page in PAGES for example in manual.examples(page)]
CONTRIBUTOR_PAGES = [
    f"docs/{name}.md" for name in ("architecture", "walk-through", "adding-a-model", "development")
]

# Every example is run, unless a pattern here matches its code. Those are checked as far as they can be.
NOT_RUN = {
    r"^(\w+=\S+ )?stapes serve ": "It never ends. The examples that call a server get one, on a small model.",
    r"^stapes batch ": "Starting Ray takes longer than all other examples together. tests/cluster runs it.",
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


@cache
def source_text(*folders):
    paths = [path for folder in folders or ["src/stapes"] for path in (ROOT / folder).rglob("*.py")]
    return "\n".join(path.read_text(encoding="utf-8") for path in paths if path != Path(__file__))


def variables_in(text):
    return set(re.findall(r"\b(?:STAPES|VLLM)_[A-Z_]+", text))


def make_targets():
    return re.findall(r"(?m)^([\w-]+):", (ROOT / "Makefile").read_text())


def resolves(name):
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True


def spans(pattern, pages=PAGES):
    """What `pattern` finds in the inline code of the pages."""
    return {
        found for page in pages for span in manual.code_spans(page) for found in re.findall(pattern, span)
    }


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_links_lead_to_files_and_headings(page):
    broken = []
    for link in manual.links(page):
        if "://" in link:
            continue
        path, _, anchor = link.partition("#")
        target = (ROOT / page).parent.joinpath(path).resolve() if path else ROOT / page
        if not target.exists() or (anchor and anchor not in manual.anchors(str(target.relative_to(ROOT)))):
            broken.append(link)
    assert broken == []


def test_the_readme_and_the_code_point_to_the_pages():
    assert set(PAGES) - set(manual.links("README.md")) == {"README.md"}
    assert set(re.findall(r"docs/[\w-]+\.md", source_text("src/stapes", "tests", "benchmarks"))) <= set(PAGES)


def test_paths_exist():
    """A path may leave out its leading folders, as `engine/core.py` does."""
    paths = [
        path for top in ("src", "tests", "benchmarks", "tools", "csrc") for path in (ROOT / top).rglob("*")
    ]
    known = "\n".join(f"{path}/" if path.is_dir() else str(path) for path in [*paths, *ROOT.iterdir()]) + "\n"
    named = spans(r"^[\w./-]+(?:\.py|\.pyi|\.cpp|\.h|/)$")
    made_later_or_elsewhere = {"benchmarks/.peers/", "benchmarks/results/", "Qwen3-0.6B/"}
    assert len(named) > 20
    assert [path for path in named - made_later_or_elsewhere if f"/{path}\n" not in known] == []


def test_dotted_names_and_classes_exist():
    dotted = spans(r"^(?:stapes|benchmarks)(?:[.:]\w+)+$") - spans(r"^stapes:\w+$") | {"stapes:ray_app"}
    assert [name for name in dotted if not resolves(name)] == []

    source = source_text("src/stapes", "tests")
    identifiers = set(re.findall(r"\w+", source))
    classes = spans(r"^[A-Z][a-z]+[A-Za-z]*(?:\.\w+)?(?=$|\()", [*CONTRIBUTOR_PAGES, "docs/glossary.md"])
    assert len(classes) > 20
    assert [name for name in classes if not set(name.split(".")) <= identifiers] == []


def test_the_glossary_says_where_each_name_is_defined():
    rows = re.findall(r"(?m)^\| (`.*`) \| `([\w/]+\.py)` \|", (ROOT / "docs/glossary.md").read_text())
    assert len(rows) > 20
    for names, path in rows:
        defined = re.findall(r"(?m)^class (\w+)", (ROOT / "src/stapes" / path).read_text())
        assert set(re.findall(r"\w+", names)) <= set(defined), path


@cache
def flags_of(command):
    parser = FlagParser()
    import_module(f"stapes.cli.{command}").add_arguments(parser)
    return [action for action in parser._actions if action.option_strings and action.dest != "help"]


def test_every_documented_flag_exists():
    commands = ("serve", "transcribe", "batch", "bench")
    ours = {flag for command in commands for action in flags_of(command) for flag in action.option_strings}
    of_benchmarks = set(re.findall(r'"(--[\w-]+)"', source_text("benchmarks", "tools")))
    of_other_programs = {"--build-arg", "--entrypoint", "--shm-size", "--time", "--no-deps", "--help"}
    pages = [page for page in PAGES if page not in CONTRIBUTOR_PAGES]
    documented = spans(r"(?<![\w-])--[a-z][\w-]*\w(?![\w*-])", pages)
    assert documented - ours - of_benchmarks - of_other_programs == set()


@pytest.mark.parametrize("command", ["serve", "transcribe", "batch"])
def test_every_flag_is_documented(command):
    documented = spans(r"--[\w-]+")
    shown = [action.option_strings for action in flags_of(command) if action.help != argparse.SUPPRESS]
    assert [flags for flags in shown if not documented.intersection(flags)] == []


@pytest.mark.parametrize("command", ["serve", "transcribe", "batch", "bench serve", "collect-env"])
def test_a_command_has_help(command, capsys):
    with pytest.raises(SystemExit) as exit:
        main([*command.split(), "--help"])
    assert exit.value.code == 0
    assert capsys.readouterr().out.startswith(f"usage: stapes {command}")


def test_make_has_the_documented_targets():
    assert {"serve", "test", "test-all", "bench"} <= spans(r"^make ([\w-]+)") <= set(make_targets())


def test_the_documented_variables_are_those_that_the_code_reads():
    documented = variables_in(" ".join(span for page in PAGES for span in manual.code_spans(page)))
    assert documented == variables_in(source_text())


# The others are read later, and have tests beside the code that reads them.
_READ_AFTER_THE_FLAGS = {
    "STAPES_CACHE",
    "STAPES_CACHE_WEIGHTS",
    "STAPES_CACHE_WEIGHTS_SIZE",
    "STAPES_ISA",
    "VLLM_LOGGING_LEVEL",
    "VLLM_MEDIA_URL_ALLOW_REDIRECTS",
}


@pytest.mark.parametrize("variable", sorted(variables_in(source_text()) - _READ_AFTER_THE_FLAGS))
def test_a_variable_changes_the_server(variable, monkeypatch):
    usual = parse_flags()
    monkeypatch.setenv(variable, "nobind" if variable == "VLLM_CPU_OMP_THREADS_BIND" else "7")
    assert parse_flags() != usual


def test_the_public_imports_work():
    names = """LLM SamplingParams render Transcript Segment Word RequestOutput CompletionOutput TextPrompt
        TokensPrompt EmbedsPrompt StapesError InvalidRequestError StartupError EngineError ray_app"""
    assert set(stapes.__all__) == set(names.split())
    assert all(callable(getattr(stapes, name)) for name in stapes.__all__)
    for name in ("TextPrompt", "TokensPrompt", "EmbedsPrompt"):
        assert getattr(import_module("stapes.inputs"), name) is getattr(stapes, name)
    for name in ("InvalidRequestError", "StartupError", "EngineError"):
        assert issubclass(getattr(stapes, name), stapes.StapesError)
    assert resolves("stapes._native")  # The Dockerfiles import it.


@pytest.mark.parametrize(
    ("method", "keywords"),
    {
        "__init__": "model",
        "transcribe": "audio",
        "transcribe_each": "audio",
        "streaming_generate": "audio chunk_ms rate",
        "generate": "prompts sampling_params use_tqdm lora_request",
        "chat": "messages sampling_params use_tqdm add_generation_prompt continue_final_message "
        "chat_template_kwargs chat_template lora_request",
        "get_tokenizer": "",
        "get_default_sampling_params": "",
        "start_profile": "profile_prefix delay_iterations max_iterations",
        "stop_profile": "",
        "close": "",
    }.items(),
)
def test_a_method_keeps_its_keywords(method, keywords):
    assert {"self", *keywords.split()} <= set(inspect.signature(getattr(stapes.LLM, method)).parameters)


def documented_attributes(page, name):
    return [span for span in manual.table_row(page, f"`{name}`") if span.islower()]


def test_a_transcript_has_its_documented_attributes(tiny):
    transcript = tiny.transcribe(DOOR.path)
    segment, word = transcript.segments[0], transcript.words[0]
    of_skipped = {"start", "end", "channel"}
    of_http_segments = set(manual.table_row("docs/http-api.md", "`segments`")) - {"verbose_json", "spk"}
    documented = {
        "Transcript": (transcript, set(documented_attributes("docs/usage.md", "Transcript")) - of_skipped),
        "Segment": (
            segment,
            {*documented_attributes("docs/usage.md", "Segment"), *of_http_segments} - {"id"},
        ),
        "Word": (word, documented_attributes("docs/usage.md", "Word")),
    }
    for name, (value, attributes) in documented.items():
        assert isinstance(value, getattr(stapes, name))
        assert [each for each in attributes if each.isidentifier() and not hasattr(value, each)] == []
    lists = [
        transcript.segments,
        transcript.words,
        transcript.skipped,
        transcript.warnings,
        transcript.tokens,
    ]
    assert {type(each) for each in [*lists, segment.words, segment.tokens, segment.logprobs]} == {list}


def test_a_completion_has_its_documented_attributes(shared_llm):
    llm = shared_llm("qwen3")
    [result] = llm.generate("Hello", stapes.SamplingParams(max_tokens=2))
    documented = [
        (result, documented_attributes("docs/chat.md", "RequestOutput")),
        (result.outputs[0], documented_attributes("docs/chat.md", "CompletionOutput")),
        (llm.get_tokenizer(), documented_attributes("docs/chat.md", "get_tokenizer()")),
    ]
    for value, attributes in documented:
        assert [each for each in attributes if not hasattr(value, each)] == []
    lists = [result.prompt_token_ids, result.warnings, result.outputs, result.outputs[0].token_ids]
    assert {type(each) for each in lists} == {list}


@pytest.fixture(scope="module")
def openapi(tiny_server):
    return tiny_server.http.get("/openapi.json").json()


def test_the_documented_routes_are_those_that_are_served(openapi):
    documented = spans(r"^(?:GET |POST )?(/[\w./]*)$", ["docs/http-api.md"])
    websockets, absent = {"/v1/realtime", "/ws"}, {"/docs", "/redoc"}  # The examples use both WebSockets.
    served = {re.sub("{.*}", "NAME", path) for path in openapi["paths"] if not path.startswith("/page/")}
    assert documented - websockets - absent == served


def fields_of(openapi, *schemas):
    return {field for name in schemas for field in openapi["components"]["schemas"][name]["properties"]}


def test_the_documented_fields_of_a_transcription_are_those_that_are_accepted(openapi):
    documented = {field.removesuffix("[]") for field in manual.first_column("docs/http-api.md", "Field")}
    assert documented == {field.partition("[")[0] for field in fields_of(openapi, "TranscriptionRequest")}


def test_the_fields_of_chat_and_completions_are_documented(openapi):
    accepted = fields_of(
        openapi, "ChatCompletionRequest", "CompletionRequest", "TokenizeTextRequest", "DetokenizeRequest"
    )
    assert set(manual.first_column("docs/chat.md", "Field")) <= accepted
    assert accepted - set(manual.code_spans("docs/chat.md")) == set()


def test_the_documented_headers_are_sent(tiny_server):
    reply = post(tiny_server, response_format="text", prompt="Too long. " * 200)  # It gets a warning.
    assert {header.lower() for header in spans(r"^X-[\w-]+$")} == {
        header for header in reply.headers if header.startswith("x-")
    }


def test_version_has_the_documented_keys(tiny_server):
    backends = {"cpu", "cuda", "reference"}
    documented = set(manual.table_row("docs/http-api.md", "`GET /version`")) - backends
    assert set(tiny_server.http.get("/version").json()) == documented


def test_the_documented_metrics_are_served(tiny_server):
    rows = {
        "`vllm:` gauges": "vllm:",
        "`vllm:` counters": "vllm:",
        "`vllm:` histograms": "vllm:",
        "`stapes:` counters": "stapes:",
        "Live sessions": "",
        "HTTP requests": "",
    }
    documented = set()
    for row, prefix in rows.items():
        for name in set(manual.table_row("docs/monitoring.md", row)) - {"finished_reason"}:
            start, variants, end = re.fullmatch(r"([^{]*)\{?([^}]*)\}?(.*)", name).groups()
            documented |= {f"{prefix}{start}{variant}{end}" for variant in variants.split(",")}
    served = set(re.findall(r"(?m)^# TYPE (\S+)", tiny_server.http.get("/metrics").text))
    assert len(documented) > 25
    assert [name for name in documented if not {name, f"{name}_total"} & served] == []
