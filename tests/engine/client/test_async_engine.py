"""Routing, restarts and replay, against fake engines that die on cue."""

import asyncio
import socket
import threading
from contextlib import asynccontextmanager, suppress

import pytest

from stapes.config.engine import EngineSettings
from stapes.engine.client.async_engine import AsyncEngine
from stapes.engine.messages import Abort, AudioRequest, CannotStart, EngineInfo, EngineOutput
from stapes.engine.metrics.shared_state import SharedState
from stapes.engine.serialization import encode_frame, read_frame
from stapes.errors import EngineError, InvalidRequestError, UnavailableError
from stapes.models.prompt import Audio
from tests.engine.scripted import request


class FakeHost:
    """Its `script` says what it does with a request. A list of ids: it dies while running those."""

    def __init__(self, script):
        self.connection, theirs = socket.socketpair()
        self.shared_state = SharedState()
        self.received = []
        threading.Thread(target=self._serve, args=[theirs, script], daemon=True).start()

    def _serve(self, connection, script):
        def send(message):
            connection.sendall(encode_frame([message]))

        with suppress(ConnectionError), connection, connection.makefile("rb") as stream:
            if script == "cannot start":
                return send(CannotStart("no weights"))
            if script == "slow start":
                self.shared_state.stats["prompt_tokens"] = 3
            else:
                send(EngineInfo("cpu", None, "", "", True, 1, 448, 4))
            while messages := read_frame(stream):
                [message] = messages
                self.received.append(message)
                match script:
                    case "answer":
                        send(EngineOutput(message.id, (9,), (0.0,), finish_reason="stop"))
                    case "garbage":
                        connection.sendall(b"\0\0\0\1\xc1")
                    case "hang" if isinstance(message, Abort):
                        return None
                    case "hang":
                        self.shared_state.set_running([message.id])
                    case "a token":
                        send(EngineOutput(message.id, (5,), (0.0,)))
                        return self.shared_state.set_running([message.id])
                    case _:
                        return self.shared_state.set_running(script)

    def wait(self):
        return "as scripted"


@asynccontextmanager
async def running(*scripts):
    """Each replica's engines follow its list of scripts, and then answer."""
    remaining = [iter(own) for own in scripts]
    settings = EngineSettings(data_parallel_size=len(scripts))
    engine = AsyncEngine(settings, None, lambda own: FakeHost(next(remaining[own.replica], "answer")))
    await engine.start()
    try:
        async with asyncio.timeout(60):
            yield engine
    finally:
        await engine.close()


async def ask(engine, asked=None):
    return [token async for output in engine.generate(asked or request(0)) for token in output.tokens]


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


def last_received(scripts, asked=None, times=1):
    """The request as the engine that answered it got it, each time that it is asked."""

    async def main():
        async with running(scripts) as engine:
            for _ in range(times):
                await ask(engine, asked)
            return engine.replicas[0].host.received

    return asyncio.run(main())


def ran_isolated(scripts):
    [received] = last_received(scripts)
    return received.isolated


def test_a_request_that_was_only_waiting_outlives_any_number_of_deaths():
    assert not ran_isolated([[7]] * 10)


def test_a_request_is_refused_only_at_a_third_death_and_only_if_it_ran_alone():
    assert ran_isolated([[1], [1]])
    assert ran_isolated([[1, 7]] * 5)
    with pytest.raises(InvalidRequestError, match="3 times"):
        ran_isolated([[1, 7], [1], [1]])


def test_nobody_waits_for_ever_on_engines_that_die_before_they_run_anything():
    assert not ran_isolated([[]] * 4)
    with pytest.raises(UnavailableError, match="keeps dying"):
        ran_isolated([[]] * 5)


def test_a_request_that_gets_further_each_time_goes_on_after_its_tokens():
    [received] = last_received(["a token"] * 6, request(0, forced=(4,), draft=(5,) * 8))
    assert (received.isolated, received.forced, received.draft) == (True, (4, *[5] * 6), (5, 5))


def test_a_request_without_a_prompt_is_sent_again_as_it_was():
    asked = AudioRequest(Audio(bytes(8)), max_tokens=7)
    [received] = last_received([[1]], asked)
    assert (received.audio, received.max_tokens) == (asked.audio, 7)


def test_a_request_that_has_finished_is_suspected_no_more():
    assert [received.isolated for received in last_received([[1], [1]], times=2)] == [True, False]


def test_deaths_add_up_though_the_client_gives_up_each_time():
    async def main():
        async with running(["hang"] * 3) as engine:
            [replica] = engine.replicas
            for attempt in range(3):
                asked = request(0, group=attempt, seed_key=(attempt,), retry_key=attempt)
                asking = asyncio.create_task(ask(engine, asked))
                await until(lambda: replica.host.shared_state.running)
                asking.cancel()
                await until(lambda attempt=attempt: replica.deaths > attempt and replica.healthy)
            await ask(engine)

    with pytest.raises(InvalidRequestError, match="a short while ago"):
        asyncio.run(main())


def test_an_engine_whose_reports_cannot_be_read_is_replaced():
    assert not ran_isolated(["garbage"])


def test_a_request_that_was_only_waiting_moves_to_another_replica_at_once():
    async def main():
        async with running([[7], "slow start"], []) as engine:
            assert await ask(engine) == [9]
            assert [replica.healthy for replica in engine.replicas] == [False, True]

    asyncio.run(main())


def test_a_request_that_crashes_one_replica_never_reaches_the_other():
    async def main():
        async with running([[1]] * 3, []) as engine:
            with pytest.raises(InvalidRequestError, match="3 times"):
                await ask(engine)
            with pytest.raises(InvalidRequestError, match="a short while ago"):
                await ask(engine)
            assert engine.replicas[1].host.received == []
            assert [replica.stats()["error"] for replica in engine.replicas] == [1, 0]

    asyncio.run(main())


def test_a_running_request_moves_on_once_its_replica_cannot_be_restarted():
    async def main():
        async with running(["a token", *["cannot start"] * 9], []) as engine:
            assert await ask(engine) == [5, 9]
            assert [received.forced for received in engine.replicas[1].host.received] == [(5,)]

    asyncio.run(main())


def test_requests_fail_once_no_replica_can_be_restarted():
    with pytest.raises(UnavailableError, match="cannot be restarted yet: no weights"):
        ran_isolated([[7], *["cannot start"] * 9])


def test_counts_outlast_a_death_and_leave_out_the_next_warm_up():
    async def main():
        async with running([[7], "slow start"]) as engine:
            [replica] = engine.replicas
            replica.host.shared_state.stats["prompt_tokens"] = 100
            asking = asyncio.create_task(ask(engine))
            await until(lambda: replica.host.shared_state.stats["prompt_tokens"] == 3)
            assert engine.stats()["prompt_tokens"] == 100
        with pytest.raises(EngineError, match="shut down"):
            await asking

    asyncio.run(main())
