"""What a comparison records, and the ratios that follow from it."""

from dataclasses import dataclass, field

from benchmarks.machine import Machine


@dataclass(frozen=True)
class Request:
    audio: str
    seconds: float
    text: str
    error: str | None


@dataclass(frozen=True)
class Phase:
    """One start of a server and one pass over the clips."""

    clients: int
    settings: str
    rtfx: float
    median_latency_seconds: float | None
    word_error_rate: float | None  # None for an engine that gives no text
    startup_seconds: float
    peak_rss_bytes: int
    peak_pss_bytes: int
    requests: list[Request]

    @property
    def failed_requests(self) -> int:
        return sum(request.error is not None for request in self.requests)


@dataclass
class EngineResult:
    """A phase is missing when the engine failed before finishing it; `error` then says why."""

    name: str
    is_peer: bool
    version: dict[str, object] = field(default_factory=dict)
    throughput: Phase | None = None
    latency: Phase | None = None
    error: str | None = None

    @property
    def phases(self) -> list[Phase]:
        return [phase for phase in (self.throughput, self.latency) if phase]

    @property
    def rtfx(self) -> float | None:
        return self.throughput.rtfx if self.throughput else None

    @property
    def median_latency_seconds(self) -> float | None:
        return self.latency.median_latency_seconds if self.latency else None

    @property
    def word_error_rate(self) -> float | None:
        return self.throughput.word_error_rate if self.throughput else None

    @property
    def startup_seconds(self) -> float | None:
        """The second start, because the first may also fill the page cache and compile caches."""
        return self.latency.startup_seconds if self.latency else None

    @property
    def peak_rss_gb(self) -> float | None:
        return max((phase.peak_rss_bytes / 1e9 for phase in self.phases), default=None)

    @property
    def peak_pss_gb(self) -> float | None:
        return max((phase.peak_pss_bytes / 1e9 for phase in self.phases), default=None) or None


@dataclass(frozen=True)
class Ratio:
    """How many times better than the best peer an engine is; below 1 it is worse."""

    engine: str
    measure: str
    peer: str
    times: float


@dataclass
class Comparison:
    started: str
    machine: Machine
    model: str
    manifest: str
    clips: int
    audio_seconds: float
    clients: int
    latency_clips: int
    engines: list[EngineResult] = field(default_factory=list)

    def ratios(self) -> list[Ratio]:
        peers = [engine for engine in self.engines if engine.is_peer]
        rates = {peer.name: peer.rtfx for peer in peers if peer.rtfx}
        delays = {peer.name: peer.median_latency_seconds for peer in peers if peer.median_latency_seconds}
        ratios = []
        for ours in (engine for engine in self.engines if not engine.is_peer):
            if rates and ours.rtfx:
                peer = max(rates, key=rates.__getitem__)
                ratios.append(Ratio(ours.name, "throughput", peer, ours.rtfx / rates[peer]))
            if delays and ours.median_latency_seconds:
                peer = min(delays, key=delays.__getitem__)
                ratios.append(Ratio(ours.name, "latency", peer, delays[peer] / ours.median_latency_seconds))
        return ratios
