import asyncio
from dataclasses import replace

import pytest

from stapes.engine.decoder.scheduler import Limits
from stapes.engine.decoder.stepper import DecoderStepper
from stapes.ops.pages import slots_of
from stapes.utils.priority import LIVE, LONG, SHORT, PrioritySemaphore, priority_of
from tests.engine.scripted import MAX_LENGTH, ScriptedModel, Spec, collect, drain, expected_tokens, request


class Layered(ScriptedModel):
    """Its encoder has five layers. `work` lists the requests of each step or layer."""

    def __init__(self):
        super().__init__()
        self.work = []

    def run(self, step):
        self.work.append({item.sequence.request.id for item in step})
        return super().run(step)

    def encode_in_layers(self, sequence):
        for _ in range(5):
            self.work.append(sequence.request.id)
            yield
        self.pool |= dict.fromkeys(slots_of(sequence.cross_pages, 0, sequence.cross_rows), sequence)


def start(pages=100, sequences=8, pauses=True):
    model = Layered()
    limits = Limits(pages, sequences, 512, 32, pauses_less_urgent=pauses)
    return model, DecoderStepper(Spec(), model, limits, MAX_LENGTH)


def long(id):
    return request(id, output=30, rows=120, priority=LONG)


def test_urgent_work_comes_between_two_layers_and_the_window_then_goes_on():
    model, engine = start()
    requests = [long(1), request(2, output=2), request(3, output=2, priority=LIVE)]
    engine.add(requests[0])
    engine.step(), engine.step()
    engine.add(requests[1]), engine.add(requests[2])
    assert drain(engine) == {each.id: expected_tokens(each) for each in requests}
    assert model.work[:10] == [1, 1, {3}, {3}, {2}, {2}, 1, 1, 1, {1}]


@pytest.mark.parametrize("limits", [{"pages": 40}, {"sequences": 3}])
@pytest.mark.parametrize("pauses", [True, False])
def test_a_clip_does_not_wait_for_room(limits, pauses):
    _, engine = start(pauses=pauses, **limits)
    requests, results = (
        [*map(long, range(2)), replace(long(2), priority=3), request(9, output=2, rows=100)],
        {},
    )
    for each in requests[:-1]:
        engine.add(each)
    while engine.scheduler.can_admit or not engine.scheduler.num_running:
        collect(engine.step(), results)
    engine.add(requests[-1])
    for _ in range(6):
        collect(engine.step(), results)
    assert len(results[9]) == 2
    assert drain(engine, results) == {each.id: expected_tokens(each) for each in requests}


@pytest.mark.parametrize("limits", [{}, {"pages": 22}, {"sequences": 1}])
@pytest.mark.parametrize("pauses", [True, False])
def test_endless_urgent_work_starves_nobody(limits, pauses):
    _, engine = start(pauses=pauses, **limits)
    waiting, results = [long(0), request(1), request(2, priority=priority_of(0, 7))], {}
    for each in waiting:
        engine.add(each)
    for id in range(3, 900):
        engine.add(request(id, output=2, priority=LIVE, group=id))
        collect(engine.step(), results)
    assert [results.get(each.id) for each in waiting] == list(map(expected_tokens, waiting))


def test_the_callers_priority_orders_the_queue():
    _, engine = start(sequences=1)
    for id, asked in enumerate([3, -2, 0, 1]):
        engine.add(request(id, output=20, priority=priority_of(5, asked)))
    assert list(drain(engine)) == [1, 2, 3, 0]


def test_the_semaphore_serves_by_priority_with_a_share_for_the_rest_and_survives_cancelling():
    async def main():
        semaphore, order = PrioritySemaphore(1), []

        async def work(priority):
            async with semaphore.held(priority):
                order.append(priority)

        await semaphore.acquire(SHORT)
        tasks = [asyncio.create_task(work(priority)) for priority in [LONG, *[SHORT] * 11]]
        await asyncio.sleep(0)
        tasks[1].cancel()
        semaphore.release()
        tasks[2].cancel()
        await asyncio.wait(tasks, timeout=5)
        return order

    assert asyncio.run(main()) == [*[SHORT] * 5, LONG, *[SHORT] * 4]
