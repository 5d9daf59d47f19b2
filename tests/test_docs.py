"""The manual is true: its links lead somewhere, and the names in it exist."""

import argparse
import inspect
import re
from functools import cache
from importlib import import_module

import pytest

import stapes
from stapes.cli.main import main
from stapes.cli.parser import FlagParser
from tests import manual
from tests.manual import CONTRIBUTOR_PAGES, PAGES, ROOT, make_targets, resolves, source_text, variables_in
from tests.server.running import parse_flags, post
from tests.spoken import DOOR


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


def test_the_index_and_the_code_point_to_the_pages():
    listed = {f"docs/{link}" for link in manual.links("docs/README.md")}
    assert set(PAGES) - listed == {"README.md", "docs/README.md"}
    assert "docs/README.md" in manual.links("README.md")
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
    commands = ("serve", "transcribe", "render", "batch", "bench")
    ours = {flag for command in commands for action in flags_of(command) for flag in action.option_strings}
    of_benchmarks = set(re.findall(r'"(--[\w-]+)"', source_text("benchmarks", "tools")))
    of_other_programs = {"--build-arg", "--entrypoint", "--shm-size", "--time", "--no-deps", "--help"}
    pages = [page for page in PAGES if page not in CONTRIBUTOR_PAGES]
    documented = spans(r"(?<![\w-])--[a-z][\w-]*\w(?![\w*-])", pages)
    assert documented - ours - of_benchmarks - of_other_programs == set()


@pytest.mark.parametrize("command", ["serve", "transcribe", "render", "batch"])
def test_every_flag_is_documented(command):
    documented = spans(r"--[\w-]+")
    shown = [action.option_strings for action in flags_of(command) if action.help != argparse.SUPPRESS]
    assert [flags for flags in shown if not documented.intersection(flags)] == []


@pytest.mark.parametrize("command", ["serve", "transcribe", "render", "batch", "bench serve", "collect-env"])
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
        "transcribe_segments": "audio on_progress",
        "transcribe_async": "audio on_progress",
        "detect_language": "audio",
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
    documented = spans(r"^(?:GET |POST )?(/[\w./-]*)$", ["docs/http-api.md"])
    websockets, absent = {"/v1/realtime", "/ws"}, {"/docs", "/redoc"}  # The examples use both WebSockets.
    served = {path.format(name="NAME", id="ID") for path in openapi["paths"] if not path.startswith("/page/")}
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
