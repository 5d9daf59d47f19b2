import threading

import pytest

from benchmarks.load import send_clips
from tests.benchmarks.mock_server import MockServer


@pytest.fixture
def server():
    with MockServer() as mock:
        threading.Thread(target=mock.serve_forever, args=(0.01,), daemon=True).start()
        yield mock
        mock.shutdown()


def test_each_clip_is_sent_once_greedily_in_english(server, make_clip):
    load = send_clips(server.url, [make_clip(name) for name in ("ant", "bee", "cat")], clients=2)
    assert [reply.text for reply in load.outcomes] == ["ant", "bee", "cat"]
    assert len(server.bodies) == 3
    assert all(b'name="language"\r\n\r\nen\r\n' in body for body in server.bodies)
    assert all(b'name="temperature"\r\n\r\n0\r\n' in body for body in server.bodies)


def test_clients_send_at_the_same_time(server, make_clip):
    server.gate = threading.Barrier(3)
    load = send_clips(server.url, [make_clip(name) for name in ("ant", "bee", "cat")], clients=3)
    assert len(load.answered) == 3


def test_one_client_does_not_count_its_queue_as_latency(server, make_clip):
    load = send_clips(server.url, [make_clip(name) for name in ("ant", "bee", "cat", "dog")], clients=1)
    assert 0 < sum(reply.latency for reply in load.outcomes) <= load.seconds


@pytest.mark.parametrize("failure", ["refused", "error-body", "error-event", "hang-up"])
def test_a_failure_counts_towards_neither_throughput_nor_latency(server, make_clip, failure):
    load = send_clips(server.url, [make_clip(failure, duration=100), make_clip("ant", duration=2)], clients=1)
    assert len(load.errors) == 1
    assert load.outcomes[0].text == ""
    assert load.rtfx == pytest.approx(2 / load.seconds)
    assert load.median_latency == load.outcomes[1].latency


def test_nothing_answered_gives_no_speed(server, make_clip):
    load = send_clips(server.url, [make_clip("refused")], clients=1)
    assert (load.rtfx, load.median_latency) == (0, None)
