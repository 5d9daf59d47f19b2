"""Good and bad requests from many clients, while the engine is being killed: python -m benchmarks.soak"""

import argparse
import asyncio
import json
import random
import re
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp
import psutil

from benchmarks.engines.engine import Launch
from benchmarks.engines.stapes import EXECUTABLE
from benchmarks.server import Server, run_server
from benchmarks.traffic import JOBS, LIMIT_FLAGS, LIVE, Case, Traffic

# The run is cut into this many parts, whose peaks of memory are compared.
_PHASES = 5
_TIMEOUT_SECONDS = 600
# Caches and allocators settle early on. After that, memory has levelled off if it stays within this.
_MAX_GROWTH = 1.1
# A slower health check means that something has blocked the event loop.
_MAX_HEALTH_SECONDS = 1
_LEVELS = {"MB of the web process": 1e6, "MB of all processes": 1e6, "open files": 1, "kB of jobs": 1e3}


@dataclass
class Tally:
    sent: Counter[str] = field(default_factory=Counter)
    wrong: list[str] = field(default_factory=list)
    kills: int = 0
    health_seconds: list[float] = field(default_factory=list)
    # The requests done, and then the `_LEVELS`.
    memory: list[tuple[int, ...]] = field(default_factory=list)

    @property
    def done(self) -> int:
        return self.sent.total()

    def peaks(self) -> list[tuple[int, ...]]:
        """Of each of the levels, in each phase."""
        phases = [[m for m in self.memory if m[0] * _PHASES // (self.done + 1) == i] for i in range(_PHASES)]
        return [tuple(map(max, zip(*phase, strict=True)))[1:] for phase in phases if phase]


async def answer_to(http: aiohttp.ClientSession, case: Case) -> str:
    """Its text if it succeeds, and otherwise its status."""
    if case.route.startswith(LIVE):
        return await _live_answer(http, case)
    async with http.post(case.route, data=case.body, headers={"content-type": case.content_type}) as reply:
        body = await reply.text()
        if reply.status != 200:
            return f"HTTP {reply.status}"
    if case.route == JOBS:
        return await _job_answer(http, f"{JOBS}/{json.loads(body)['id']}")
    frames = [json.loads(line[6:]) for line in body.splitlines() if line.startswith("data: {")]
    if failures := [frame["error"] for frame in frames if "error" in frame]:
        return f"HTTP 200 with {failures[0]}"
    if frames:
        return "".join(choice["delta"]["content"] for frame in frames for choice in frame["choices"])
    whole = json.loads(body)
    return str(whole["text"] if "text" in whole else whole["choices"][0]["message"]["content"])


async def _job_answer(http: aiohttp.ClientSession, route: str) -> str:
    """A job that is given up is deleted too."""
    try:
        while (job := await (await http.get(route)).json())["finished_at"] is None:
            await asyncio.sleep(0.5)
        return str(job["error"] or (await (await http.get(f"{route}/result")).json())["text"])
    finally:
        (await http.delete(route)).release()


async def _live_answer(http: aiohttp.ClientSession, case: Case) -> str:
    """Only its words, since the punctuation depends on the timing. A refusal asks for another try."""
    while True:
        async with http.ws_connect(case.route) as socket:
            with suppress(ConnectionError):
                await socket.send_str("START")
                await socket.send_bytes(case.body)
                await socket.send_str("STOP")
            async for message in socket:
                if (frame := message.json()).get("is_final"):
                    return " ".join(
                        re.findall(r"\w+", " ".join(s["text"] for s in frame["sentences"]).lower())
                    )
        if socket.close_code != aiohttp.WSCloseCode.TRY_AGAIN_LATER:
            return f"closed with {socket.close_code}"
        await asyncio.sleep(0.5)


async def _client(
    http: aiohttp.ClientSession, plan: list[tuple[str, Case, float]], wanted: dict[Case, str], tally: Tally
) -> None:
    while plan:
        kind, case, timeout = plan.pop()
        try:
            async with asyncio.timeout(timeout):
                found = await answer_to(http, case)
        except (TimeoutError, aiohttp.ClientError) as error:
            left = kind == "cancelled" and isinstance(error, TimeoutError)
            found = wanted[case] if left else repr(error)
        if found != wanted[case]:
            tally.wrong.append(f"{kind} ({case.name}): {found!r} instead of {wanted[case]!r}")
        tally.sent[kind] += 1


async def _kill(
    server: psutil.Process, http: aiohttp.ClientSession, moments: list[int], tally: Tally
) -> None:
    for moment in moments:
        while tally.done < moment or not await _is_healthy(http):
            await asyncio.sleep(0.05)
        engines = [child for child in server.children() if _is_engine(child)]
        engine = random.Random(moment).choice(engines)
        engine.kill()
        tally.kills += 1
        while engine.is_running():
            await asyncio.sleep(0.05)


def _is_engine(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return "stapes.engine.worker" in process.cmdline()
    return False


async def _is_healthy(http: aiohttp.ClientSession) -> bool:
    async with http.get("/health") as reply:
        return reply.ok


async def _watch(server: psutil.Process, http: aiohttp.ClientSession, data_dir: Path, tally: Tally) -> None:
    while True:
        start = time.perf_counter()
        await _is_healthy(http)
        tally.health_seconds.append(time.perf_counter() - start)
        with suppress(psutil.Error, FileNotFoundError):
            sizes = [process.memory_info().rss for process in (server, *server.children())]
            files = sum(process.num_fds() for process in (server, *server.children()))
            stored = sum(path.stat().st_size for path in data_dir.rglob("*"))
            tally.memory.append((tally.done, sizes[0], sum(sizes), files, stored))
        await asyncio.sleep(0.2)


async def _delete_left_jobs(http: aiohttp.ClientSession, data_dir: Path, tally: Tally) -> None:
    """A client that left before it had read its job's id could not delete it."""
    left = 0
    while jobs := (await (await http.get(JOBS)).json())["data"]:
        left += sum(job["status"] == "completed" for job in jobs)
        for job in jobs:
            (await http.delete(f"{JOBS}/{job['id']}")).release()
    files = [path for path in data_dir.rglob("*") if path.is_file()]
    size = sum(path.stat().st_size for path in files)
    print(f"After deleting {left} jobs that nobody fetched, {size} bytes are stored")
    tally.wrong += [f"{path.name} is left on disk" for path in files if path.suffix != ".sqlite"]


async def soak(
    server: Server, data_dir: Path, traffic: Traffic, requests: int, clients: int, kills: int
) -> Tally:
    draws, tally, process = random.Random(0), Tally(), psutil.Process(server.pid)
    cases = traffic.cases()
    plan = [
        (kind, draws.choice(cases[kind]), draws.expovariate(2) if kind == "cancelled" else _TIMEOUT_SECONDS)
        for kind in draws.choices([*cases], [traffic.shares[kind] for kind in cases], k=requests)
    ]
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(server.url, connector=connector, timeout=timeout) as http:
        wanted = {case: "HTTP 400" for kind in ("malformed", "oversized") for case in cases[kind]}
        for case in dict.fromkeys(case for kind in cases for case in cases[kind] if case not in wanted):
            wanted[case] = await answer_to(http, case.same_as or case)
            if wanted[case].startswith(("HTTP ", "closed ")):
                raise SystemExit(f"{case.name} fails even on an idle server: {wanted[case]}")
        moments = [requests * (kill + 1) // (kills + 1) for kill in range(kills)]
        watching = asyncio.create_task(_watch(process, http, data_dir, tally))
        await asyncio.gather(
            _kill(process, http, moments, tally),
            *(_client(http, plan, wanted, tally) for _ in range(clients)),
        )
        if watching.done():
            watching.result()
        watching.cancel()
        await _delete_left_jobs(http, data_dir, tally)
    return tally


def report(tally: Tally, seconds: float) -> bool:
    """Print the figures, and say whether the server passed."""
    peaks = tally.peaks()
    print(f"{tally.done} requests in {seconds:.0f} s: {dict(tally.sent)}; {tally.kills} kills")
    print(f"Wrong or failed: {len(tally.wrong)}", *tally.wrong[:10], sep="\n  ")
    slowest, median = max(tally.health_seconds), statistics.median(tally.health_seconds)
    print(f"Health: median {median * 1000:.0f} ms, slowest {slowest * 1000:.0f} ms")
    columns = list(zip(*peaks, strict=True))
    for (name, unit), column in zip(_LEVELS.items(), columns, strict=False):
        print(f"Peak {name}, by phase:", *(round(peak / unit) for peak in column))
    # Files and jobs come and go with the requests that happen to be under way.
    growths = _MAX_GROWTH, _MAX_GROWTH, 1.5, 1.5
    level = all(
        column[-1] <= growth * max(column[:2]) for column, growth in zip(columns, growths, strict=False)
    )
    return not tally.wrong and level and slowest < _MAX_HEALTH_SECONDS


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--chat", action="store_true", help="also send chats, for an audio language model")
    parser.add_argument("--extra-model", help="a second model, which gets a third of the work")
    parser.add_argument("--good-share", type=float, default=50, help="the valid requests in a hundred")
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--kills", type=int, default=10)
    parser.add_argument("--log", type=Path, default=Path(__file__).parent / "results" / "soak.log")
    arguments = parser.parse_args(argv)
    arguments.log.parent.mkdir(parents=True, exist_ok=True)
    # In int8 a text is the same in any batch, so any difference is a fault.
    command = [str(EXECUTABLE), "serve", arguments.model, "--quantization", "int8", *LIMIT_FLAGS]
    command += ["--extra-models", arguments.extra_model] if arguments.extra_model else []
    traffic = Traffic(arguments.chat, arguments.extra_model, arguments.good_share)
    sizes = arguments.requests, arguments.clients, arguments.kills
    with (
        tempfile.TemporaryDirectory() as folder,
        run_server(Launch([*command, "--data-dir", folder], "soak"), arguments.log) as server,
    ):
        start = time.perf_counter()
        tally = asyncio.run(soak(server, Path(folder), traffic, *sizes))
    return 0 if report(tally, time.perf_counter() - start) else 1


if __name__ == "__main__":
    sys.exit(main())
