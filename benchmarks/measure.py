"""Measuring one engine: a throughput phase and a latency phase, each on a fresh server."""

import logging
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.engines.engine import Engine, Launch
from benchmarks.errors import EngineError
from benchmarks.load import send_clips
from benchmarks.results import EngineResult, Phase, Request
from benchmarks.server import run_server
from benchmarks.warm_up import write_altered_copies
from stapes.audio.manifest import Clip
from stapes.bench.scoring import error_rate

logger = logging.getLogger(__name__)

MIN_WARM_UP_REQUESTS = 2


@dataclass(frozen=True)
class Workload:
    clips: Sequence[Clip]
    clients: int
    latency_clips: int


def measure_engine(engine: Engine, workload: Workload, log_folder: Path) -> EngineResult:
    """The server restarts between the phases, so that no cache has seen a clip that is timed."""
    result = EngineResult(engine.name, engine.is_peer)
    try:
        engine.prepare()
        clients = min(workload.clients, len(workload.clips))
        log = log_folder / f"{engine.name}-throughput.log"
        result.throughput, result.version = _run_phase(engine.launch(clients), workload.clips, clients, log)
        if timed := workload.clips[: workload.latency_clips]:
            log = log_folder / f"{engine.name}-latency.log"
            result.latency, _ = _run_phase(engine.launch(1), timed, 1, log)
    except Exception as error:  # Whatever goes wrong with one engine, the others are still worth measuring.
        result.error = str(error) if isinstance(error, EngineError) else f"{type(error).__name__}: {error}"
        logger.error("%s failed: %s", engine.name, result.error)
    return result


def _run_phase(
    launch: Launch, clips: Sequence[Clip], clients: int, log: Path
) -> tuple[Phase, dict[str, object]]:
    logger.info("%s: starting the server", log.stem)
    with run_server(launch, log) as server:
        _warm_up(server.url, clips[0], max(MIN_WARM_UP_REQUESTS, launch.replicas), clients)
        logger.info("%s: sending %d clips, %d at a time", log.stem, len(clips), clients)
        load = send_clips(server.url, clips, clients, launch.fields)
    texts = [reply.text for reply in load.outcomes]
    phase = Phase(
        clients=clients,
        settings=launch.settings,
        rtfx=load.rtfx,
        median_latency_seconds=load.median_latency,
        word_error_rate=error_rate(clips, texts) if launch.gives_text else None,
        startup_seconds=server.startup_seconds,
        peak_rss_bytes=server.memory.rss,
        peak_pss_bytes=server.memory.pss,
        requests=[Request(r.sample.name, r.latency, r.text, r.error or None) for r in load.outcomes],
    )
    return phase, server.version


def _warm_up(url: str, source: Clip, requests: int, clients: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        load = send_clips(url, write_altered_copies(source, requests, Path(folder)), clients)
    if load.errors:
        raise EngineError(f"the warm-up request failed: {load.errors[0]}")
