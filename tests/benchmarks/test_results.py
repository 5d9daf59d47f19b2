from benchmarks.machine import describe_machine
from benchmarks.results import Comparison, EngineResult, Phase, Ratio


def result(name, rtfx, latency, is_peer=True):
    phase = Phase(1, "", rtfx, latency, 0, 1, 1, 1, [])
    return EngineResult(name, is_peer, throughput=phase, latency=phase)


def test_each_ratio_is_against_the_best_peer_for_that_measure():
    engines = [
        result("ours", 40, 0.25, is_peer=False),
        result("batcher", 10, 2),
        result("sprinter", 5, 0.5),
        result("all-requests-failed", 0, None),
        EngineResult("uninstallable", is_peer=True, error="no wheel"),
    ]
    comparison = Comparison("", describe_machine(), "model", "clips", 1, 1, 1, 1, engines)
    assert comparison.ratios() == [
        Ratio("ours", "throughput", "batcher", 4),
        Ratio("ours", "latency", "sprinter", 2),
    ]
