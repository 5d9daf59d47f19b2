"""Whole engines on the pretend GPU, beside the CPU."""

import gc
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from benchmarks.gpu.ours import LOGPROB_TOLERANCES, logprob_error, run_all, small_answers
from stapes import StartupError
from stapes.config.engine_args import make_settings
from stapes.engine.decoder.overlap import OverlappedStepper
from stapes.engine.decoder.sampler import Sampled
from stapes.engine.decoder.sequence import Sequence
from stapes.engine.messages import GenerateRequest
from stapes.engine.sampling import Sampling
from stapes.engine.startup.loader import load_engine
from stapes.engine.stepper import FatalEngineError
from stapes.models.files import ModelFiles
from stapes.models.prompt import Audio, Tokens
from stapes.models.registry import open_family
from stapes.ops.backend import Precision
from stapes.ops.cpu.backend import CpuBackend
from stapes.ops.reference import ReferenceBackend
from tests.gpu.pretend import CPU, DEVICE
from tests.mixed_requests import FAMILIES, assert_alike, mixed_requests
from tests.spoken import RIVER

# The interpreter also computes the beams that a kernel masks off.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")


@pytest.fixture
def start(saved):
    def start(name, device, **settings):
        usual = {"dtype": "float32", "max_num_seqs": 6, "max_model_len": 128, "max_num_batched_tokens": 100}
        usual["fold"] = "on" if name == "whisper" else "auto"
        return load_engine(make_settings(model=saved(name)[0], device=device, **usual | settings))

    return start


@pytest.fixture(autouse=True)
def made_on_the_cpu(saved):
    for name in FAMILIES:
        saved(name)


@pytest.fixture
def light_trial(monkeypatch):
    """The interpreter would take minutes over full windows."""
    monkeypatch.setattr("stapes.engine.startup.memory_sizing.heaviest_requests", lambda *_: [])


def slowly(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "device"),
    [
        *((name, "xpu") for name in FAMILIES),
        *(slowly(name, "cuda") for name in FAMILIES[:-1]),
        (FAMILIES[-1], "cuda"),
    ],
)
def test_every_family_gives_what_the_cpu_gives(gpu, light_trial, start, name, device):
    plain, _ = start(name, "cpu")
    wanted = run_all(plain, requests := mixed_requests(plain.spec))
    engine, info = start(name, device)
    assert_alike(run_all(engine, requests), wanted)
    has_kernels = device == "cuda"
    assert (info.backend, info.graphs) == ("cuda" if has_kernels else "reference", has_kernels)
    assert isinstance(engine, OverlappedStepper)
    assert (gpu.launches > 0, gpu.replays > 5) == (has_kernels, has_kernels)


@pytest.mark.parametrize(("device", "dtype"), [("cuda", "float32"), ("xpu", "bfloat16")])
def test_parakeet_gives_what_the_cpu_gives(gpu, device, dtype):
    wanted = small_answers("parakeet", "cpu", "float32")
    assert logprob_error(small_answers("parakeet", device, dtype), wanted) < LOGPROB_TOLERANCES[dtype]


@pytest.mark.parametrize("name", ["whisper", "qwen3-asr", "fun-asr-ctc"])
@pytest.mark.slow
def test_no_step_waits_for_the_device_and_decoding_launches_only_graphs(gpu, light_trial, start, name):
    engine, _ = start(name, "cuda", dtype="float16" if name != "fun-asr-ctc" else "float32")
    waits = gpu.waits
    for id, request in enumerate(mixed_requests(engine.spec)[1:5]):
        engine.add(replace(request, id=id, timed=name == "whisper", max_tokens=4))
    engine.step(), engine.step()
    launches = gpu.launches
    while engine.busy:
        assert all(report.finish_reason == "length" for report in engine.step())
    assert (gpu.waits, gpu.launches) == (waits, launches)


def test_clips_that_are_encoded_and_timed_together_get_what_each_gets_alone(gpu, light_trial, start):
    plain, _ = start("whisper", "cpu")
    shapes = [(700, 1), (6000, 9), (21000, 4), (21000, 12), (9000, 9)]
    requests = [
        GenerateRequest(
            [Audio(RIVER.pcm(samples), True), Tokens((7, 8, 9))], tokens, timed=True, tokens_per_report=99
        )
        for samples, tokens in shapes
    ]
    wanted = [run_all(plain, [request])[0] for request in requests]
    assert_alike(run_all(start("whisper", "xpu")[0], requests), wanted)


@pytest.mark.slow
def test_a_short_prompt_shares_the_graph_of_a_decoding_step(gpu, light_trial, start):
    requests = [
        GenerateRequest([Tokens(ids)], 4, tokens_per_report=99) for ids in [(7, 8, 9), (5,), (3, 4, 5, 6)]
    ]
    wanted = run_all(start("llama3", "cpu")[0], requests)
    engine, _ = start("llama3", "cuda")
    launches = gpu.launches
    assert_alike(run_all(engine, requests), wanted)
    assert gpu.launches == launches


@pytest.mark.parametrize(
    "flags", [{"enforce_eager": True}, {"compilation_config": {"cudagraph_mode": "NONE"}}]
)
def test_graphs_can_be_turned_off(gpu, light_trial, start, flags):
    assert not start("llama3", "cuda", **flags)[1].graphs
    assert gpu.launches and not gpu.replays


@pytest.mark.parametrize(
    ("name", "asked", "dtype"),
    [
        ("whisper", "auto", "float16"),
        ("qwen3-asr", "auto", "bfloat16"),
        ("fun-asr-ctc", "float16", "bfloat16"),
    ],
)
def test_sixteen_bits_are_chosen_by_family(gpu, light_trial, start, name, asked, dtype):
    _, info = start(name, "xpu", dtype=asked, fold="auto")
    assert (info.dtype, info.quantization) == (dtype, "none")


@pytest.mark.parametrize("name", ["whisper", "qwen2-audio"])
@pytest.mark.slow
def test_the_pool_takes_the_share_that_the_heaviest_step_leaves(gpu, start, name):
    if name == "whisper":
        gpu.total = 256 << 20  # The features of six full windows alone take more than the usual size.
    for share in (0.6, 0.9):
        engine, _ = start(
            name, "xpu", gpu_memory_utilization=share, max_model_len=448 if name == "whisper" else 900
        )
        gpu.reset_peak_memory_stats()
        window = replace(request := mixed_requests(engine.spec)[0], max_tokens=2).prompt[0]
        prompt = [replace(window, pcm=(window.pcm * 30)[: 4 * 480000]), *request.prompt[1:]]
        run_all(engine, [replace(request, prompt=prompt, max_tokens=2)] * 7)
        assert share - 0.1 < gpu.max_memory_reserved() / gpu.total <= share
        del engine
        gc.collect()


@pytest.mark.parametrize(
    ("total", "settings", "complaint"),
    [
        (1 << 18, {}, "does not fit the memory"),
        (1 << 26, {"gpu_memory_utilization": 0.01}, "raise --gpu-memory-utilization"),
        (1 << 26, {"quantization": "int8"}, "only on a CPU"),
    ],
)
def test_what_cannot_run_is_refused_with_the_remedy(gpu, start, total, settings, complaint):
    gpu.total = total
    with pytest.raises(StartupError, match=complaint):
        start("llama3", "xpu", **settings)


def test_a_lack_of_memory_fails_a_request_and_a_fault_ends_the_engine(gpu, start):
    engine, _ = start("qwen2-audio", "xpu")
    requests = mixed_requests(engine.spec)
    gpu.total, total = gpu.memory_reserved() + 1000, gpu.total
    with pytest.raises(RuntimeError, match="out of memory"):
        run_all(engine, requests[:1])
    gpu.total = total
    assert run_all(engine, requests[:1])[0].finish_reason == "length"
    gpu.broken = True
    with pytest.raises(FatalEngineError):
        run_all(engine, requests)


@pytest.mark.slow
def test_the_measured_pool_and_the_graphs_go_together(gpu, start):
    engine, info = start("llama3", "cuda", max_num_batched_tokens=16, max_num_seqs=2)
    assert run_all(engine, mixed_requests(engine.spec)[:2])[0].finish_reason == "length"
    assert info.graphs and 0.8 < gpu.max_memory_reserved() / gpu.total <= 0.92


def test_a_device_that_is_not_there_is_named(start):
    with pytest.raises(StartupError, match="finds no cuda device"):
        start("llama3", "cuda:1")


@pytest.mark.parametrize(
    ("device", "dtype"), [*(("xpu", dtype) for dtype in LOGPROB_TOLERANCES), slowly("cuda", "float16")]
)
@pytest.mark.parametrize("model", ["whisper-large-v3", "qwen2-audio"])
def test_the_gpu_commands_own_check_passes(gpu, light_trial, model, device, dtype):
    wanted = small_answers(model, "cpu", "float32")
    assert 0 < logprob_error(small_answers(model, device, dtype), wanted) <= LOGPROB_TOLERANCES[dtype]


@pytest.mark.parametrize(
    ("model", "operation", "spoil"),
    [
        ("whisper-large-v3", "paged_attention", lambda q, *rest: (0 * q, *rest)),
        (
            "whisper-large-v3",
            "paged_attention",
            lambda q, keys, *rest: (q, replace(keys, biased=False), *rest),
        ),
        ("qwen2-audio", "attention", lambda q, k, v, *rest: (q, k, 0 * v, *rest)),
        ("qwen2-audio", "rotate_heads", lambda x, rope, norm: (x, rope[:1].expand_as(rope).clone(), norm)),
    ],
)
def test_the_gpu_commands_own_check_sees_a_fault(monkeypatch, model, operation, spoil):
    wanted, sound = small_answers(model, "cpu", "float32"), getattr(CpuBackend, operation)
    monkeypatch.setattr(CpuBackend, operation, lambda self, *given: sound(self, *spoil(*given)))
    assert logprob_error(small_answers(model, "cpu", "float32"), wanted) > max(LOGPROB_TOLERANCES.values())


@pytest.mark.slow
def test_the_gpu_command_needs_nothing_of_the_server(request):
    absent = [
        "av",
        "fastapi",
        "msgspec",
        "rich",
        "silero_vad",
        "stapes._native",
        "jiwer",
        "pydantic",
        "uvicorn",
        "librosa",
    ]
    code = (
        f"import sys, runpy; sys.modules.update(dict.fromkeys({absent}))\n"
        "sys.meta_path[:] = [f for f in sys.meta_path if 'editable' not in type(f).__module__]\n"
        "sys.path.insert(0, 'src'); runpy.run_module('benchmarks.gpu', run_name='__main__')"
    )
    flags = "--device cpu --small --clips 2 --batch 2 --eager-baseline --only whisper-large-v3 qwen2-audio"
    command = [sys.executable, "-c", code, *flags.split()]
    run = subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert [line.count("|") for line in run.stdout.splitlines()[-4:]] == [7] * 4


def test_sampling_takes_as_many_launches_for_many_rows_as_for_two(gpu, light_trial, start):
    engine, _ = start("llama3", "xpu")
    sampling = Sampling(temperature=1, top_k=9, top_p=0.9, repetition_penalty=1.2, presence_penalty=0.1)
    sequence = Sequence(GenerateRequest([Tokens((7,))], 9, sampling, logit_bias=((3, 1.0),)), engine.spec)

    def launches(rows):
        logits, before = torch.zeros(rows, 300, device=DEVICE), gpu.operations
        Sampled(logits, [(sequence, [7, 8])] * rows)
        return gpu.operations - before

    launches(1)  # The first uploads the banned tokens.
    assert launches(32) == launches(2) < 100


@pytest.mark.parametrize("name", ["whisper", "qwen3-asr", "fun-asr-ctc"])
def test_a_long_clip_takes_no_more_launches_than_a_short_one_and_no_fft(gpu, saved, name, monkeypatch):
    family = open_family(ModelFiles(str(saved(name)[0])))
    ops = ReferenceBackend(Precision(), DEVICE)
    model = family.build(family.checkpoint(), ops)
    monkeypatch.setattr(
        ops, "attention", lambda q, *_: q
    )  # The GPU's kernel is one launch, but not its twin.
    monkeypatch.delattr(torch.fft, "rfft")

    def launches(samples):
        before = gpu.operations
        model.encode([Audio(RIVER.pcm(samples), True)])
        return gpu.operations - before

    assert launches(90000) == launches(20000)


def test_constant_padding_gives_what_the_cpu_gives(gpu, saved):
    family = open_family(ModelFiles(str(saved("whisper")[0])))
    clips, rows = [Audio(RIVER.pcm(9000), True, ()), Audio(RIVER.pcm(50000), True, ((3000, 9000),))], []
    gpu.total = 1 << 30
    for device in (CPU, DEVICE):
        model = family.build(family.checkpoint(), ReferenceBackend(Precision(), device))
        model.use_constant_padding(Audio(RIVER.pcm(24000)), 1)
        rows.append(model.encode(clips).rows.cpu())
    torch.testing.assert_close(*rows, atol=1e-3, rtol=0)
