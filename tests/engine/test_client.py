"""The supervisor's rules, against engines that only play their part."""

import asyncio
import socket
import threading
from contextlib import suppress

import pytest

from stapes.engine.client import EngineClient
from stapes.engine.journal import Journal
from stapes.engine.messages import Progress, Ready
from stapes.engine.wire import HEADER_BYTES, frame, parse
from stapes.errors import InvalidRequestError, UnavailableError
from tests.engine.scripted import request


class PlayedHost:
    """Given a request, it dies with `running` in its journal, or answers if that is None."""

    def __init__(self, running):
        self.connection, theirs = socket.socketpair()
        self.journal = Journal()
        threading.Thread(target=self._play, args=[theirs, running], daemon=True).start()

    def _play(self, connection, running):
        with suppress(ConnectionError), connection, connection.makefile("rb") as stream:
            connection.sendall(frame([Ready("cpu", None, "", "", True, 1, 448, 4)]))
            while header := stream.read(HEADER_BYTES):
                [message] = parse(stream.read(int.from_bytes(header)))
                if running is not None:
                    return self.journal.note(running)
                connection.sendall(frame([Progress(message.id, [int(message.apart)], [0.0], finish="stop")]))

    def wait(self):
        return "played"


def ran_apart(deaths):
    async def main():
        remaining = iter(deaths)
        client = EngineClient(lambda: PlayedHost(next(remaining, None)))
        await client.start()
        try:
            return [progress.tokens async for progress in client.generate(request(0))] == [[1]]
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
