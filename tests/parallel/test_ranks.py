"""Two ranks on the CPU, beside one."""

import asyncio
import os
import pickle
import shlex
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from itertools import cycle, islice
from subprocess import Popen

import pytest
import torch

from stapes import LLM, StartupError
from stapes.config.engine_args import make_settings
from stapes.engine.client.async_engine import AsyncEngine
from stapes.models.files import ModelFiles
from stapes.models.registry import open_family
from stapes.ops.backend import Precision
from stapes.ops.group import Group
from stapes.ops.reference import ReferenceBackend
from tests.mixed_requests import FAMILIES, assert_alike, mixed_requests
from tests.parallel.rank import direct_answers
from tests.random_llms import save_text
from tests.server.faults import CLIPS, FIELDS, SEED_OF, faulty_serving, streamed_text
from tests.server.monitoring import SERVE, events_of, run_profiled_benchmark
from tests.server.running import MODEL, all_ended, post, wait_for
from tests.spoken import KEYS, RIVER, words

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="binds and inspects processes")


def answers(folder, **settings):
    """What `direct_answers` gives, but through the client and the engine's own processes."""

    async def last(engine, request):
        return [report async for report in engine.generate(request)][-1]

    async def run():
        chosen = make_settings(model=folder, enable_prefix_caching=False, **settings)
        engine = AsyncEngine(chosen, 0 if chosen.processes > 1 else None)
        requests = mixed_requests(open_family(ModelFiles(str(folder))).spec)
        try:
            await engine.start()
            return [
                *await asyncio.gather(*(last(engine, r) for r in requests)),
                await last(engine, requests[0]),
            ]
        finally:
            await engine.close()
            engine.wait()

    return asyncio.run(run())


def float32_settings(saved, name):
    fold = "on" if name == "whisper" else "auto"
    return make_settings(model=saved(name)[0], dtype="float32", fold=fold, enable_prefix_caching=False)


@pytest.fixture(scope="module")
def sharded_answers(saved, tmp_path_factory, pytestconfig):
    """For each family, the answers of both ranks."""
    models = [float32_settings(saved, name).to_json() for name in FAMILIES]
    folder = tmp_path_factory.mktemp("sharded")
    with ExitStack() as stack:
        ranks = []
        for index in range(2):
            command = [
                sys.executable,
                "-m",
                "tests.parallel.rank",
                str(index),
                folder / "rendezvous",
                *models,
            ]
            output = stack.enter_context((folder / str(index)).open("wb"))
            ranks.append(stack.enter_context(Popen(command, cwd=pytestconfig.rootpath, stdout=output)))
            stack.callback(ranks[-1].kill)  # It would wait for ever for a rank that has failed.
        wait_for(lambda: any(statuses := [each.poll() for each in ranks]) or None not in statuses)
        assert [each.returncode for each in ranks] == [0, 0]
    first, second = (pickle.loads((folder / str(index)).read_bytes()) for index in range(2))
    return dict(zip(FAMILIES, zip(first, second, strict=True), strict=True))


@pytest.mark.parametrize("name", FAMILIES)
def test_float32_tokens_and_times_equal_one_ranks(saved, sharded_answers, name):
    first, second = sharded_answers[name]
    assert first == second
    assert_alike(first, direct_answers(float32_settings(saved, name)))


def test_the_plain_twins_exchange_through_gloo(saved, monkeypatch):
    settings = {"dtype": "float32", "fold": "on"}
    wanted = answers(saved("whisper")[0], **settings)
    monkeypatch.setenv("STAPES_ISA", "reference")
    assert_alike(answers(saved("whisper")[0], tensor_parallel_size=2, **settings), wanted)


@pytest.mark.slow
def test_three_ranks_share_sizes_that_do_not_divide(tmp_path):
    save_text("qwen3", tmp_path, num_attention_heads=6, num_key_value_heads=3, intermediate_size=100)
    exact = {"dtype": "float32"}
    assert_alike(answers(tmp_path, tensor_parallel_size=3, **exact), answers(tmp_path, **exact))


@pytest.mark.slow
@pytest.mark.parametrize("quantization", ["auto", "int8"])
def test_ranks_run_the_self_check_and_int8_has_the_same_bits_in_any_batch(saved, quantization):
    first, *_, alone = answers(saved("qwen3-asr")[0], tensor_parallel_size=2, quantization=quantization)
    assert first.tokens == alone.tokens
    assert quantization == "auto" or replace(first, id=0) == replace(alone, id=0)


@pytest.mark.parametrize("name", FAMILIES)
def test_each_rank_holds_half_of_every_layer(saved, name):
    def sizes(group):
        ops, found = ReferenceBackend(Precision(), torch.device("cpu"), group), []
        ops.linear = lambda load, key="": found.append(load().weight.numel())
        family = open_family(ModelFiles(str(saved(name)[0])))
        family.build(family.checkpoint(), ops)
        return found

    whole, first, second = (sizes(Group(*place)) for place in ((0, 1), (0, 2), (1, 2)))
    assert first == second
    assert {full // part for full, part in zip(whole, first, strict=True)} <= {1, 2}
    # Filters, convolutions and projectors stay whole.
    assert sum(full == part for full, part in zip(whole, first, strict=True)) <= 7 < len(whole)


def test_heads_that_do_not_divide_are_refused_with_the_sizes_that_do(saved):
    with pytest.raises(StartupError, match=r"3 does not divide the 2 attention heads.*choose from 1, 2,"):
        LLM(saved("whisper")[0], tensor_parallel_size=3, quantization="int8", fold="on")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    cpus = list(islice(cycle(sorted(os.sched_getaffinity(0))), 2))
    folder = tmp_path_factory.mktemp("ranks")
    flags = [*shlex.split(SERVE.replace("FOLDER", str(folder / "traces"))), "-tp", "2", "-q", "int8"]
    variables = {"VLLM_CPU_OMP_THREADS_BIND": f"{cpus[0]}|{cpus[1]}", "OMP_NUM_THREADS": "32"}
    with faulty_serving(folder, MODEL, *flags, variables=variables) as running:
        running.cpus = cpus
        running.ranks = lambda: [running.engine(), *running.engine().children()]
        running.wanted = [post(running, clip, **FIELDS).json()["text"] for clip in CLIPS]
        yield running


@pytest.mark.slow
@pytest.mark.all_cores
def test_each_rank_is_bound_listens_only_on_loopback_and_leaves_a_trace(server, tmp_path):
    assert list(map(words, server.wanted[:2])) == [words(RIVER.text), words(KEYS.text)]
    assert [rank.cpu_affinity() for rank in server.ranks()] == [[cpu] for cpu in server.cpus]
    assert {link.laddr.ip for rank in server.ranks() for link in rank.net_connections()} <= {
        "127.0.0.1",
        "::1",
    }
    assert all(any("stapes-ranks" in region.path for region in r.memory_maps()) for r in server.ranks())
    version = server.http.get("/version").json()
    assert (version["threads"], version["tensor_parallel_size"]) == (1, 2)
    run_profiled_benchmark(server, tmp_path)
    for rank in range(2):
        [trace] = (server.folder / "traces").glob(f"rank{rank}.*.gz")
        first = next(event["args"] for event in events_of(trace) if event.get("name") == "stapes::attention")
        assert first["Input Dims"][0][1] == 384 // 2


@pytest.mark.all_cores
@pytest.mark.parametrize("rank", [1, pytest.param(0, marks=pytest.mark.slow)])
def test_killing_a_rank_loses_no_request(server, rank):
    ranks, struck = server.ranks(), server.folder / "struck-pause"
    deaths = server.log.read_text().count("The engine died")
    struck.touch()
    with ThreadPoolExecutor() as pool:
        replies = [
            pool.submit(post, server, c, **FIELDS, seed=SEED_OF["pause"], stream="true") for c in CLIPS
        ]
        wait_for(lambda: server.held()[0] == len(CLIPS))
        ranks[rank].send_signal(signal.SIGKILL)
        assert [streamed_text(reply.result()) for reply in replies] == server.wanted
    assert all_ended(ranks)
    assert server.log.read_text().count("The engine died") == deaths + 1


@pytest.mark.slow
@pytest.mark.all_cores
def test_a_request_that_fails_on_the_ranks_is_singled_out(server):
    (server.folder / "struck-exception").touch()
    with ThreadPoolExecutor() as pool:
        neighbours = [pool.submit(post, server, clip, **FIELDS, seed=SEED_OF["pause"]) for clip in CLIPS]
        reply = post(server, **FIELDS, seed=SEED_OF["exception"])
        assert [each.result().json()["text"] for each in neighbours] == server.wanted
    assert (reply.status_code, "one of its ranks failed" in reply.text) == (400, True)
