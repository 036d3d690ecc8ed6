"""Each rule of the executor's ordering, with the test as the router."""

import time
from contextlib import nullcontext

import pytest

from planbus import App
from planbus_bus.transport.consumer import Delivery
from planbus_schemas.messages import Call, Envelope, Failed, Returned
from support.parts import a_bus, envelope, stored
from support.services import eventually


@pytest.fixture
async def bus(nats):
    async with a_bus() as bus:
        yield bus


@pytest.fixture
def app():
    app = App()
    app.ran = []
    for name, effect in (("write", "write"), ("read", "read")):

        @app.tool(name=name, effect=effect)
        async def tool(n: int = 0) -> int:
            app.ran.append(n)
            return n

    return app


async def send(bus, tool, id="c", **changes):
    now = time.time()
    fields = {"effect": tool, "idempotent": tool == "read", "sent_at": now, "not_after": now + 60, "args": {}}
    call = Call(id=id, step="s", tool=tool, attempt=1, idempotency_key="k", **fields | changes)
    message = await bus.calls.message(
        envelope(call, sender="router", to=f"default:{tool}", id=id), None, None
    )
    return await bus.js.store(message.subject, message.data)


async def replies(bus):
    """What the executor stored, once it has acknowledged every call."""

    async def drained():
        return not await stored(bus, "call")

    await eventually(drained)
    return [await bus.codec.decode(each.data, Envelope) for each in await stored(bus, "inbox")]


async def test_only_a_fresh_idempotent_read_skips_the_claim(bus, app, monkeypatch):
    # A read claims too once it has run for a while, which a starved machine could bring about.
    monkeypatch.setattr("planbus.executor.pool.FRESH_SECONDS", 30)
    async with app.serve(router=False):
        await send(bus, "read", "c1", sent_at=time.time() + 30)
        await send(bus, "write", "c2")
        assert len(await replies(bus)) == 2
    assert await bus.claims.find("default:write", "r", "c2")
    assert len(app.ran) == 2 and len(await stored(bus, "claim")) == 1


@pytest.mark.parametrize("tool", ["read", "write"])
async def test_a_withdrawn_call_never_starts(bus, app, tool):
    await send(bus, tool)
    assert await bus.claims.withdraw(f"default:{tool}", "r", "c")
    async with app.serve(router=False):
        assert await replies(bus) == []
    assert app.ran == []


async def test_a_second_copy_of_a_call_is_neither_run_nor_reported_lost(bus, app):
    for _ in range(2):
        await send(bus, "write")
    async with app.serve(router=False):
        assert [type(reply.payload) for reply in await replies(bus)] == [Returned]
    assert app.ran == [0]


async def test_anothers_claim_is_reported_lost_under_an_id_that_does_not_block_the_true_result(bus, app):
    seq = await send(bus, "write")
    await bus.claims.start("default:write", "r", "c", seq, 1)
    async with app.serve(router=False):
        [lost] = await replies(bus)
    assert (lost.payload.failure.code, lost.payload.took_effect, app.ran) == ("lost", "maybe", [])
    assert lost.id == "c-lost" != envelope(lost.payload, id="c").reply(lost.payload, "result").id


@pytest.mark.parametrize("tool", ["read", "write"])
async def test_a_stale_delivery_leaves_a_call_that_a_later_one_is_running(bus, app, tool):
    seq = await send(bus, tool)
    await bus.claims.start(f"default:{tool}", "r", "c", seq, 2)
    async with app.serve(router=False, concurrency=1):
        await send(bus, tool, "probe")
        await eventually(lambda: app.ran)
    assert [each.seq for each in await stored(bus, "call")] == [seq]


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"not_after": 1.0}, "unavailable"),
        ({"effect": "read"}, "tool_changed"),
        ({"idempotent": True}, "tool_changed"),
        ({"args": {"n": "5"}}, "invalid_arguments"),
    ],
)
async def test_a_call_that_is_late_or_was_reviewed_too_lightly_is_refused(bus, app, changes, code):
    await send(bus, "write", **changes)
    async with app.serve(router=False):
        [reply] = await replies(bus)
    assert isinstance(reply.payload, Failed)
    assert (reply.payload.failure.code, reply.payload.took_effect, app.ran) == (code, "no", [])


async def test_a_call_is_not_acknowledged_until_its_result_is_stored(bus, app):
    inbox = bus.subjects.stream("inbox")
    async with app.serve(router=False):
        config = (await bus.js.api(f"STREAM.INFO.{inbox}"))["config"]
        await bus.js.api(f"STREAM.DELETE.{inbox}")
        await send(bus, "write")
        await eventually(lambda: app.ran)
        # A withdrawn call is acknowledged with no result. Once it is gone, so would be one acked before it.
        assert await bus.claims.withdraw("default:write", "r", "probe")
        probe = await send(bus, "write", "probe")

        async def probe_is_gone():
            return probe not in [each.seq for each in await stored(bus, "call")]

        await eventually(probe_is_gone)
        queued = await stored(bus, "call")
        # Before the assertion, since the executor cannot shut down until it has stored its result.
        await bus.js.api(f"STREAM.CREATE.{inbox}", config)
        assert len(queued) == 1
        assert [type(reply.payload) for reply in await replies(bus)] == [Returned]


@pytest.mark.parametrize("elsewhere", [False, True])
async def test_a_finished_call_whose_ack_is_lost_is_not_reported_lost(bus, app, monkeypatch, elsewhere):
    ack = Delivery.ack

    async def lose(delivery):
        monkeypatch.setattr(Delivery, "ack", ack)
        if elsewhere:
            await delivery._queue.pause()
        await delivery.nak()

    monkeypatch.setattr(Delivery, "ack", lose)
    async with app.serve(router=False), app.serve(router=False) if elsewhere else nullcontext():
        await send(bus, "write")
        assert [type(reply.payload) for reply in await replies(bus)] == [Returned]
    assert app.ran == [0]
