"""Command lines, files and variables as they were written for vLLM."""

import os
import shlex
from types import SimpleNamespace

import pytest

from stapes import LLM, SamplingParams
from stapes.cli.main import main
from stapes.config import vllm_compat
from stapes.config.engine import EngineSettings


@pytest.fixture
def serve(monkeypatch, tmp_path, capsys, caplog):
    """The settings and options that a command line gives, or its complaint."""
    monkeypatch.chdir(tmp_path)

    def run(line="", config=None, **variables):
        found = SimpleNamespace()
        monkeypatch.setattr(
            "stapes.server.launcher.run_server", lambda s, o: vars(found).update(vars(s) | vars(o))
        )
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        if config is not None:
            (tmp_path / "c.yaml").write_bytes(config if isinstance(config, bytes) else config.encode())
            line += " --config c.yaml"
        try:
            main(["serve", *shlex.split(line)])
        except SystemExit as error:
            assert error.code == 2
        return found if vars(found) else capsys.readouterr().err

    return run


def test_underscores_dotted_keys_and_short_flags(serve, tmp_path):
    found = serve(
        "m --max_model_len=1K --limit_mm_per_prompt.audio.count 2 -tp=1 -q int8 -cc.mode=3 -O3 "
        "--api-key=a_b.c "
        """--profiler-config '{"profiler": "torch"}' --profiler-config.torch_profiler_dir t """
        "--profiler-config.torch-profiler-with-stack=False --no-enable-prefix-caching --tokenizer m"
    )
    assert (found.max_model_len, found.limit_mm_per_prompt, found.quantization) == (1024, 2, "int8")
    assert (found.keys, found.enable_prefix_caching) == (("a_b.c",), False)
    profiler = found.profiler_config
    assert (profiler.torch_profiler_dir, profiler.torch_profiler_with_stack) == (str(tmp_path / "t"), False)
    assert (
        EngineSettings.from_json(EngineSettings(profiler_config=profiler).to_json()).profiler_config
        == profiler
    )


CONFIG = """
model: from/file
port: 9000
max_num_seqs: 4
api-key: [0123, b]
served-model-name: 1.10
fold: off
enable-prompt-embeds: true
enable-prefix-caching: false
limit-mm-per-prompt: {audio: 3}
allowed-origins: ["http://a.test"]
revision:
"""


@pytest.mark.parametrize(
    "config", [CONFIG, CONFIG.replace("\n", "\r\n").encode("utf-8-sig"), CONFIG.encode("utf-16")]
)
def test_a_config_file_gives_way_to_the_command_line(serve, config):
    found = serve(config=config)
    assert (found.model, found.port, found.keys, found.names) == ("from/file", 9000, ("0123", "b"), ("1.10",))
    assert (found.fold, found.enable_prompt_embeds, found.enable_prefix_caching) == ("off", True, False)
    assert (found.limit_mm_per_prompt, found.cors.origins) == (3, ["http://a.test"])
    found = serve("other --port 8000 --api-key c --no-enable-prompt-embeds", config)
    assert (found.model, found.port, found.keys, found.enable_prompt_embeds) == ("other", 8000, ("c",), False)
    assert found.max_num_seqs == 4


@pytest.mark.parametrize(
    ("line", "config", "complaint"),
    [
        ("--max-model-length 5", None, "did you mean --max-model-len?"),
        ("--profiler-config.torch_profiler_dirs t", None, "did you mean torch_profiler_dir?"),
        ("--profiler-config.profiler cuda", None, "profiler must be torch"),
        ("--profiler-config", None, "needs a value"),
        ("--kv-cache-dtype fp8", None, "the type of --dtype"),
        ("--hf-token secret", None, "cannot be given; set HF_TOKEN"),
        ("--pipeline-parallel-size 2", None, "with tensor_parallel_size"),
        ("-dp 0", None, "from 1 to"),
        ("--device tpu", None, "auto, cpu, cuda"),
        ("-cc [1]", None, "a JSON object"),
        ("-cc.inductor_compile_config 1", None, "a JSON object"),
        ("", "max-num-seq: 4", "did you mean max-num-seqs?"),
        ("", "port: 1\nport: 2", "port twice"),
        ("", "port: [", "not valid YAML"),
        ("", "- port", "must hold flags"),
        ("", "enforce-eager: maybe", "true or false"),
        ("", "port: many", "invalid port value"),
    ],
)
def test_a_mistake_is_named(serve, line, config, complaint):
    assert complaint in serve(line, config)


@pytest.mark.parametrize("name", ["STAPES_API_KEY", "VLLM_API_KEY"])
@pytest.mark.parametrize("value", ["", " "])
def test_an_empty_key_variable_stops_the_start_unless_a_flag_wins(serve, name, value):
    assert f"{name} cannot be empty" in serve(**{name: value})
    assert serve("--api-key k").keys == ("k",)


@pytest.mark.parametrize(
    "config", ["api-key:", "api_key: []", "api-key: ''", "api-key: #abc", "api-key:\n -\n - a"]
)
def test_an_empty_key_in_a_config_file_stops_the_start(serve, config):
    assert "api-key cannot be empty" in serve("m", config)


@pytest.mark.parametrize(
    ("line", "config"),
    [
        ("m --api-key=a s3cret", None),
        ("m", "max-num-seqs: 4\n  s3cret"),
        ("--model m --api-key=a s3cret", None),
        ("m --api-key --s3cret", None),
        ("m --api-key a -qs3cret", None),
        ("m -api-key s3cret", None),
        ("m -k s3cret", None),
        ("m --api-keys3cret", None),
        ("m --api-key:s3cret", None),
        ("'--api-key s3cret'", None),
        ("m VLLM_API_KEY=s3cret", None),
        ("m --port '80 --api-key s3cret'", None),
        ("", "api-key: 's3cret"),
        ("", "api-key: s3cret\n port: 1"),
        ("", "api-key: [s3cret\nport: 1"),
        ("", "api-key: @s3cret"),
        ("", "api-key: *s3cret"),
        ("", "api-key: !s3cret"),
        ("", "api-key: !!int s3cret"),
        ("", "api-key: {a: s3cret}"),
        ("", "{api-key:s3cret}"),
        ("", "{api-key: a, s3cret}"),
        ("", "api-key s3cret: 1"),
        ("", "port: 1\n  api-key:s3cret"),
        ("", "enforce-eager: true\n  api-key:s3cret"),
        ("", "limit-mm-per-prompt:\n  audio: x\n  api-key: s3cret"),
        ("", "api-key: s3cret # caf\xe9".encode("cp1252")),
    ],
)
def test_no_complaint_repeats_a_key(serve, line, config):
    complaint = serve(line, config)
    assert complaint.startswith("stapes")
    assert "s3cret" not in complaint


def test_a_complaint_says_where_the_mistake_is(serve):
    assert "line 2, column 10" in serve(config="port: 1\napi-key: @a")
    assert "a word after --port" in serve("m --host h --port 1 loose_word --seed 1")
    assert "did you mean --max-model-len?" in serve("m --api-key a --max-model-length 5")


def test_keys_may_begin_with_a_dash_or_precede_any_flag(serve):
    assert serve("m", "api-key: [-a, --b]").keys == ("-a", "--b")
    assert serve("m --api-key=-a -O3 --api_key b -tp 1 --served-model-name api-keys").keys == ("-a", "b")


def test_origins_and_hosts_are_taken_as_people_write_them(serve):
    found = serve(
        "m --allowed-origins HTTPS://App.test:443/,file:// --allowed-hosts A.test,b.test:8443 '[\"c\"]'"
    )
    assert found.cors.origins == ["https://app.test", "file://"]
    assert found.allowed_hosts == ("a.test", "b.test:8443", "c")
    assert serve("m", "allowed-hosts: [a.test, b.test]").allowed_hosts == ("a.test", "b.test")


def test_a_flags_help_has_its_fields_description_and_default(capsys):
    with pytest.raises(SystemExit):
        main(["transcribe", "--help"])
    text = " ".join(capsys.readouterr().out.split())
    assert "--beam-size N search with this many beams (default: 1)" in text
    assert "--no-vad-filter skip what is not speech (default: on)" in text
    assert "--channels {mix,separate}" in text


def test_each_flag_without_a_meaning_gets_one_line(serve, caplog):
    flags = [f"--{name}" for name in vllm_compat.SWITCHES] + [f"--{name} 1" for name in vllm_compat.VALUED]
    assert serve(" ".join(flags), VLLM_USE_V1="1").model
    notices = [record.getMessage() for record in caplog.records]
    assert "no effect here: VLLM_USE_V1" in notices[0]
    assert sorted(line.split()[0] for line in notices[1:]) == sorted(
        [*vllm_compat.SWITCHES, *vllm_compat.VALUED]
    )


def test_the_docs_list_every_such_flag(request):
    page = (request.config.rootpath / "docs/from-vllm.md").read_text()
    assert [name for name in vllm_compat.NAMES if f"`--{name.replace('_', '-')}`" not in page] == []


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs Linux")
def test_variables(serve):
    core = min(os.sched_getaffinity(0))
    found = serve(VLLM_CPU_OMP_THREADS_BIND=f"{core}-{core}", VLLM_CPU_KVCACHE_SPACE="1")
    assert (found.cores, found.kv_cache_memory_bytes) == (((core,),), 1 << 30)
    assert serve("--kv-cache-memory-bytes 2G").kv_cache_memory_bytes == 2 << 30
    for value, complaint in (
        (f"{core}|{core}", "one list for each rank"),
        ("4095", "may not use"),
        ("3-1", "a list like"),
    ):
        assert complaint in serve(VLLM_CPU_OMP_THREADS_BIND=value)


@pytest.mark.parametrize("caching", [True, False])
def test_the_engine_follows_its_flags(saved, caching):
    flags = {"enable_prefix_caching": caching, "max_num_batched_tokens": 50, "max_model_len": "1k"}
    with LLM(saved("qwen3")[0], dtype="float32", **flags) as llm:
        for _ in range(2):
            llm.generate([1] * 130, SamplingParams(max_tokens=1))
        stats = llm._engine.stats()
    assert (stats["prefix_cache_queries"], stats["prefix_cache_hits"]) == ((260, 128) if caching else (0, 0))
    assert stats.counts_up_to_bounds("iteration_tokens_total")[-1] == (4 if caching else 6)


def test_collect_env_names_the_kernels_and_hides_keys(capsys, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    monkeypatch.setenv("VLLM_ARGS", "--api-key secret")
    monkeypatch.setenv("RAY_JOB_HEADERS", '{"Authorization": "Bearer secret"}')
    monkeypatch.setenv("STAPES_ISA", "portable")
    assert main(["collect-env"]) == 0
    facts = dict(map(str.strip, line.split(":", 1)) for line in capsys.readouterr().out.splitlines())
    assert facts["Kernels in use"] == "portable"
    assert "VLLM_API_KEY=(hidden)" in facts["Variables"]
    assert not [fact for fact in facts.values() if "failed" in fact or "secret" in fact]


def test_dotted_keys_add_to_those_of_a_config_file(serve):
    config = "profiler-config: {torch_profiler_dir: t}\nprofiler_config.max_iterations: 3"
    found = serve("--profiler-config.delay_iterations 2", config).profiler_config
    assert (found.torch_profiler_dir[-1], found.max_iterations, found.delay_iterations) == ("t", 3, 2)
