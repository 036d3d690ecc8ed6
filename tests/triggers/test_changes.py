"""What becomes of a trigger when things around it change, on a real server."""

import time

import pytest
from pydantic import SecretStr

from planbus import Context
from planbus.history.secrets import SecretCollector
from planbus.plans.secrets import Mask
from planbus.triggers import control, states
from planbus.triggers.firings import by_hand
from planbus_schemas.errors import BadInput
from planbus_schemas.triggers import RunTrigger, Source, TriggerState
from support.services import eventually
from support.triggered import answers, publish, router, service, shop, state_of


async def test_too_many_runs_pause_it_until_someone_resumes_it(client, docs):
    async with service(shop(intake={"subject": f"{docs}.new", "max_per_hour": 2}), router=True):
        with pytest.raises(BadInput, match="is not paused"):
            await control.resume(client._bus, "shop:intake", discard=True)
        await publish(client, f"{docs}.new", 1, 2)
        await state_of(client, "intake", lambda state: state.paused_by == "max_per_hour (2)")
        await publish(client, f"{docs}.new", 3)
        await control.resume(client._bus, "shop:intake")
        assert await answers(client, 3, "data") == [1, 2, 3]


async def test_a_secret_in_a_fact_is_masked_in_the_run_that_it_starts(client):
    app = shop(copy={"fact": "cred"})

    @app.tool(effect="write")
    async def keep(token: SecretStr, ctx: Context) -> None:
        await ctx.world.put("cred", token.get_secret_value())

    async with service(app, router=True):
        steps = [{"id": "k", "tool": "keep", "args": {"token": "hunter2-hunter2"}}]
        await client.submit(plan={"steps": steps, "answer": 1}, app="shop")
        fired = client.run((await state_of(client, "copy", lambda state: state.last)).last.run_id)
        value = (await fired.result(30)).answer["value"]
        await SecretCollector(client._bus.log, client._bus.registry, mask := Mask()).collect(fired.id)
    assert (value, mask.value(value)) == ("hunter2-hunter2", "***")


async def test_a_subject_may_change_to_one_that_overlaps_it_and_what_is_lost_is_recorded(client, docs):
    async with router():
        async with service(shop(orders={"subject": f"{docs}.eu.*"})):
            await control.pause(client._bus, "shop:orders", "ann")
            await publish(client, f"{docs}.eu.old", 1)
        async with service(shop(orders={"subject": f"{docs}.*.new"})):
            await control.resume(client._bus, "shop:orders")
            await publish(client, f"{docs}.us.new", 2)
            assert await answers(client, 1, "data") == [2]
            assert f"unread messages on {docs}.eu.*" in (await state_of(client, "orders")).skips[0].reason


async def test_a_users_stream_can_be_made_again(client, docs):
    js, config = client._bus.js, {"name": f"MINE{docs}", "subjects": [f"{docs}.>"], "allow_direct": True}
    await js.api(f"STREAM.CREATE.MINE{docs}", config)
    async with service(shop(mine={"subject": f"{docs}.a"}), router=True):
        await js.api(f"STREAM.DELETE.MINE{docs}")
        await state_of(client, "mine", lambda state: "no longer holds" in (state.problem or ""))
        await js.api(f"STREAM.CREATE.MINE{docs}", config)
        await state_of(client, "mine", lambda state: not state.problem)
        await publish(client, f"{docs}.a", 1)
        assert await answers(client, 1, "data") == [1]


async def test_a_renamed_file_is_warned_of_the_triggers_that_it_left(nats, caplog):
    async with router():
        async with service(shop(bell={"fact": "bell"}), file="old.py"):
            assert "still fires" not in caplog.text
        async with service(shop(), file="new.py"):
            await eventually(lambda: "planbus triggers remove shop:bell" in caplog.text)


def test_a_run_that_is_fired_by_hand_does_not_hide_the_scheduled_one():
    trigger, now = RunTrigger(app="a", name="t", source=Source(cron="* * * * *"), goal="Go"), time.time()
    state = states.after_times(trigger, TriggerState(nonce="", position=int(now) - 60), now, at_work=None)
    after = states.after_reading(state, 0, [by_hand(trigger, {}, "x", None)], now)
    assert states.last_runs(after) == [state.last.run_id, "a:t@hand-x"]
