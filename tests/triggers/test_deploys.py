"""Declarations that change while facts, messages and times go on."""

import time
from contextlib import AsyncExitStack

import pytest
from msgspec.structs import replace

from planbus.triggers import states
from planbus_schemas.triggers import Source, TriggerState
from support.services import eventually
from support.triggered import answers, publish, router, service, shop, state_of


async def declares(client, **goals):
    async def is_so():
        await client._bus.registry.refresh()
        return {name: each.goal for name, each in client._bus.registry.triggers["shop"].items()} == goals

    await eventually(is_so)


async def test_a_rolling_deploy_and_its_rollback_lose_and_repeat_nothing(client, docs):
    old, new = (shop(intake={"subject": docs, "goal": goal}) for goal in ("old", "new"))
    async with router(), service(old):
        await publish(client, docs, 1)
        await answers(client, 1, "data")
        async with service(new):
            await declares(client, intake="new")
            await publish(client, docs, 2)
            await answers(client, 2, "data")
        await declares(client, intake="old")
        await publish(client, docs, 3)
        assert await answers(client, 3, "data") == [1, 2, 3]
    assert await answers(client, 3, "goal") == ["new", "old", "old"]


async def test_a_dropped_trigger_goes_with_its_last_service_and_a_rollback_finds_its_place(client, docs):
    old = shop(intake={"subject": docs}, stock={"fact": "a"})
    async with router(), AsyncExitStack() as new:
        async with service(old):
            await new.enter_async_context(service(shop()))
            await publish(client, docs, 1)
            await answers(client, 1, "data")
        await declares(client)
        await state_of(client, "stock", lambda state: state.retired_at)
        await publish(client, docs, 2)
        await client.world.put("a", 1)
        async with service(old):
            assert await answers(client, 3, "name") == ["intake", "intake", "stock"]


async def test_another_file_of_the_same_app_withdraws_nothing(client):
    async with service(shop(stock={"fact": "a"})):
        pass
    async with service(shop(), file="more_tools.py"):
        await declares(client, stock="Go")


async def test_an_undeclared_trigger_is_forgotten_with_its_subject(client, docs):
    bus = client._bus
    async with service(shop(intake={"subject": docs})):
        assert await bus.captures.captured() == [docs]
    async with service(shop(), router=True):
        state = await state_of(client, "intake", lambda state: state.retired_at)
        long_ago = replace(state, retired_at=time.time() - states.RETIRED_SECONDS)
        assert await bus.triggers.swap(
            "shop:intake", long_ago, (await bus.triggers.get("shop:intake")).version
        )

        async def is_gone():
            return not (await bus.triggers.get("shop:intake")).state and not await bus.captures.captured()

        await eventually(is_gone)


HOUR, NOON = 3600, 12 * 3600


@pytest.mark.parametrize(
    ("handled", "cron", "next_hour"),
    [
        # A time of the new schedule from before the change was never due.
        (8, "0 10 * * *", 34),
        # The old schedule's 08:00 is still owed, and the new one has it too.
        (0, "0 6,8 * * *", 8),
        (0, "0 6 * * *", 30),
    ],
)
def test_a_changed_schedule_fires_neither_for_the_past_nor_too_little(handled, cron, next_hour):
    state = TriggerState(nonce="", source=Source(cron="0 8 * * *"), position=handled * HOUR)
    after = states.set_up(state, source := Source(cron=cron), "", NOON, NOON)
    assert states.next_time(source, after.position) == next_hour * HOUR


def test_a_changed_pattern_keeps_the_place_and_a_changed_kind_starts_anew():
    state = TriggerState(nonce="", source=Source(fact="a"), position=5, paused_by="ada")
    assert states.set_up(state, Source(fact="b/*"), "", 9, 0).position == 5
    after = states.set_up(state, Source(subject="a"), "", 9, 0)
    assert (after.position, after.paused_by) == (9, "ada")
