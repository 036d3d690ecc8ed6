"""Messages that race the ends of runs, while routers and planners are killed."""

import asyncio
import random
from itertools import pairwise

import pytest

from support import chat_app
from support.services import events

THREADS, EACH = 4, 50


@pytest.mark.slow
async def test_200_messages_each_reach_exactly_one_run_in_order(services, client):
    services.start(routers=2, planners=2, app=chat_app.__file__)
    chance, kills = random.Random(7), []

    async def kill():
        while True:
            await asyncio.sleep(chance.uniform(0.2, 0.8))
            role = ("router", "planner")[len(kills) % 2]
            victim = chance.choice([it for it in services.processes if it.role == role and it.poll() is None])
            victim.kill()
            kills.append(victim.wait())
            flags = ["--app", chat_app.__file__] * (role == "planner")
            await asyncio.to_thread(services.ready, services.spawn(role, *flags))

    async def talk(name):
        thread, runs = client.thread(name, app="chat"), []
        for number in range(EACH):
            runs.append(await thread.send(f"m{number}", id=f"m{number}", timeout=120))
            # A run takes a few milliseconds, so a short pause races its end.
            await asyncio.sleep(chance.choice((0, 0.005, 0.01, 0.02, 0.05, 1)))
        return thread, runs

    killer = asyncio.create_task(kill())
    try:
        talks = await asyncio.gather(*(talk(f"t{number}") for number in range(THREADS)))
    finally:
        killer.cancel()
    joined = 0
    for thread, told in talks:
        taken, spans = [], []
        for run in {each.id: each for each in told}.values():
            reply = (await run.result(120)).reply
            [started], later = await events(run, "run_started"), await events(run, "message_received")
            own = [started.submission.goal, *(each.text for each in later)]
            assert reply == f"You said: {' | '.join(own)}"
            taken += [(text, run.id) for text in own]
            spans.append(
                [
                    seq
                    async for seq, record in client._bus.log.read(run.id)
                    if record.events[0].__struct_config__.tag == "run_started" or record.status.ended
                ]
            )
            joined += len(later)
        assert taken == [(f"m{number}", run.id) for number, run in enumerate(told)]
        assert all(before[-1] < after[0] for before, after in pairwise(spans)), "two runs were live at once"
        assert [it.content for it in await thread.messages() if it.role == "user"] == [
            text for text, _ in taken
        ]
    runs = await client.runs(limit=500)
    assert len(runs) + joined == THREADS * EACH
    print(f"{len(kills)} kills, {len(runs)} runs, {joined} messages reached a live run")
    assert len(kills) >= 2 and joined
