"""The supervisor's rules, against engines that only play their part."""

import asyncio
import socket
import threading
from contextlib import suppress

import pytest

from stapes.engine.client.supervisor import Supervisor
from stapes.engine.client.transport import HEADER_BYTES, frame, parse
from stapes.engine.messages import Abort, EngineInfo, EngineOutput
from stapes.engine.metrics.shared_state import SharedState
from stapes.errors import InvalidRequestError, UnavailableError
from tests.engine.scripted import request


class PlayedHost:
    """Given a request, it dies with `running` in its journal, or answers if that is None, or as it says."""

    def __init__(self, running):
        self.connection, theirs = socket.socketpair()
        self.journal = SharedState()
        threading.Thread(target=self._play, args=[theirs, running], daemon=True).start()

    def _play(self, connection, running):
        with suppress(ConnectionError), connection, connection.makefile("rb") as stream:
            connection.sendall(frame([EngineInfo("cpu", None, "", "", True, 1, 448, 4)]))
            while header := stream.read(HEADER_BYTES):
                [message] = parse(stream.read(int.from_bytes(header)))
                if running == "garbage":
                    connection.sendall(b"\0\0\0\1\xc1")
                    continue
                if running == "hang":
                    if isinstance(message, Abort):
                        return None
                    self.journal.note([message.id])
                    continue
                if running == "a token":
                    connection.sendall(frame([EngineOutput(message.id, [5], [0.0])]))
                    return self.journal.note([message.id])
                if running is not None:
                    return self.journal.note(running)
                connection.sendall(
                    frame([EngineOutput(message.id, [int(message.apart)], [0.0], finish="stop")])
                )

    def wait(self):
        return "played"


async def ask(client):
    return [progress.tokens async for progress in client.generate(request(0))][-1] == [1]


def ran_apart(deaths, scenario=ask):
    async def main():
        remaining = iter(deaths)
        client = Supervisor(lambda: PlayedHost(next(remaining, None)))
        await client.start()
        try:
            return await asyncio.wait_for(scenario(client), 60)
        finally:
            await client.close()

    return asyncio.run(main())


def test_a_request_that_was_only_waiting_outlives_any_number_of_deaths():
    assert not ran_apart([[7]] * 10)


def test_a_request_is_blamed_only_for_a_third_death_and_only_if_it_ran_alone():
    assert ran_apart([[1], [1]])
    assert ran_apart([[1, 7]] * 5)
    with pytest.raises(InvalidRequestError, match="3 times"):
        ran_apart([[1, 7], [1], [1]])


def test_nobody_waits_for_ever_on_engines_that_die_before_they_run_anything():
    assert not ran_apart([[]] * 4)
    with pytest.raises(UnavailableError, match="keeps dying"):
        ran_apart([[]] * 5)


def test_a_request_that_gets_further_each_time_is_not_blamed():
    assert ran_apart(["a token"] * 6)


def test_a_request_that_has_finished_is_suspected_no_more():
    async def twice(client):
        return await ask(client), await ask(client)

    assert ran_apart([[1], [1]], twice) == (True, False)


def test_deaths_add_up_though_the_client_gives_up_each_time():
    async def impatient(client):
        for _ in range(3):
            host, asking = client.host, asyncio.create_task(ask(client))
            while not host.journal.ids:
                await asyncio.sleep(0.001)
            asking.cancel()
            while client.host is host or not client.healthy:
                await asyncio.sleep(0.001)
        await ask(client)

    with pytest.raises(InvalidRequestError, match="a short while ago"):
        ran_apart(["hang"] * 3, impatient)


def test_an_engine_whose_reports_cannot_be_read_is_replaced():
    assert not ran_apart(["garbage"])
