"""Each rule of the shell's ordering. The test plays the executor, and injects the faults."""

import gc
import time

import msgspec
import pytest

from planbus import App
from planbus.client.client import Client
from planbus.history.reader import History
from planbus.router import processor
from planbus.router.accounting import Auditor
from planbus.router.cluster_view import ClusterView
from planbus.router.core import results
from planbus.router.core.decide import Arrival
from planbus.router.outbox import Outbox
from planbus.router.service import Router
from planbus.runs.tasks import Task
from planbus_bus.provisioning.partitions import transform
from planbus_bus.transport.consumer_api import list_consumers
from planbus_schemas.errors import BadInput
from planbus_schemas.messages import Envelope, Returned, Submit
from planbus_schemas.tools import ToolSpec
from support.calls import serving
from support.parts import a_bus, envelope, pulling, stored
from support.services import asked, eventually, plan, step

POOL = "default:t"
SUBMIT = envelope(Submit(plan=plan(step("a", "t"), step("b", "t", after=["a"]), answer="${b}")))


class FakeDelivery:
    """Stands in for a delivery, to see whether it is acknowledged."""

    acked = False
    subject, data, stored_at = "inbox", b"", time.time()

    async def ack(self):
        self.acked = True


@pytest.fixture
async def bus(nats):
    async with a_bus() as bus:
        await bus.registry.register([ToolSpec(name="t", effect="write")])
        yield bus


def a_processor(bus):
    return processor.RunProcessor(bus, ClusterView(bus), "r")


async def deliver(to, message, delivery=None):
    delivery = delivery or FakeDelivery()
    await to.handle([processor.InboxMessage(delivery, Arrival(message))])
    return delivery


async def calls(bus):
    return [await bus.codec.decode(each.data, Envelope) for each in await stored(bus, "call")]


def result(call, value=1):
    return call.reply(Returned(call=call.id, value=value), "result")


async def run_of(bus):
    history = History(bus.log, "r")
    await history.catch_up()
    return history.run


async def die(*_):
    raise ConnectionError("the router died here")


async def test_nothing_is_sent_or_acknowledged_before_the_append(bus, monkeypatch):
    monkeypatch.setattr(bus.log, "append", die)
    with pytest.raises(ConnectionError):
        await deliver(a_processor(bus), SUBMIT, delivery := FakeDelivery())
    assert not delivery.acked and await calls(bus) == []


async def test_the_next_router_sends_what_a_dead_one_stored_and_did_not_send(bus, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ConnectionError):
        patch.setattr(Outbox, "collect", die)
        await deliver(a_processor(bus), SUBMIT, delivery := FakeDelivery())
    assert not delivery.acked and await calls(bus) == []
    for _ in range(2):
        assert (await deliver(a_processor(bus), SUBMIT)).acked
        assert [call.payload.step for call in await calls(bus)] == ["a"]
    assert len(await stored(bus, "log")) == len(await stored(bus, "timer")) == 1


async def test_a_stale_router_checks_the_log_before_it_drops_a_result_that_it_does_not_know(bus):
    stale = a_processor(bus)
    await deliver(stale, SUBMIT)
    await deliver(a_processor(bus), result((await calls(bus))[0]))
    assert (await deliver(stale, result((await calls(bus))[1], "kept"))).acked
    assert (await run_of(bus)).end.answer == "kept"


async def test_a_stale_router_cannot_fork_the_history(bus):
    stale = a_processor(bus)
    await deliver(stale, SUBMIT)
    [first] = await calls(bus)
    await deliver(a_processor(bus), result(first, "first"))
    assert (await deliver(stale, result(first, "again"))).acked
    assert (await run_of(bus)).tasks["a"].value == "first"
    assert len(await stored(bus, "log")) == len(await calls(bus)) == 2


async def test_another_pool_cannot_complete_a_call(bus):
    await deliver(a_processor(bus), SUBMIT)
    [first] = await calls(bus)
    await deliver(a_processor(bus), envelope(Returned(call=first.id), sender="default:other"))
    assert (await run_of(bus)).tasks["a"].status == "running"


@pytest.mark.parametrize(("crashes", "status"), [(1, "running"), (99, "failed")])
async def test_only_a_message_that_keeps_crashing_the_core_fails_its_run(bus, monkeypatch, crashes, status):
    await deliver(a_processor(bus), SUBMIT)
    real, left = results.on_result, [None] * crashes

    def crash(*args):
        real(*args)
        if left:
            raise KeyError(left.pop())

    monkeypatch.setattr(results, "on_result", crash)
    assert (await deliver(a_processor(bus), result((await calls(bus))[0]))).acked
    run = await run_of(bus)
    assert run.status == status
    assert (run.end.error.layer == "router") if run.end else (run.tasks["a"].status == "succeeded")


async def test_a_message_of_a_newer_version_is_left_for_a_newer_router(bus, caplog):
    async with Router(bus).running():
        await bus.inbox.send(msgspec.structs.replace(SUBMIT, v=2))
        await eventually(lambda: "newer planbus" in caplog.text)
    assert len(await stored(bus, "inbox")) == 1
    assert await stored(bus, "log") == await stored(bus, "aside") == []


async def test_routers_share_the_partitions_and_agree_on_whose_each_is(nats):
    async with a_bus() as one, a_bus() as two:
        routers = [Router(each) for each in (one, two)]
        async with routers[0].running():
            async with routers[1].running():
                ranks = [router._partitions.queues for router in routers]
                await eventually(
                    lambda: all(a.priority + b.priority == 1 for a, b in zip(*ranks, strict=True))
                )
            await eventually(lambda: not any(queue.priority for queue in ranks[0]))


async def test_a_router_adds_partitions_that_all_others_then_pull(bus, monkeypatch):
    monkeypatch.setattr("planbus.router.partitions._REVIEW_SECONDS", 0.05)
    first, inbox = Router(bus), bus.subjects.stream("inbox")
    async with first.running(), a_bus() as other:
        with monkeypatch.context() as patch:
            patch.setenv("PLANBUS_PARTITIONS", "24")
            async with Router(other).running():
                pass
        runs = [await Client(bus).submit(plan=plan(answer=number)) for number in range(40)]
        assert [(await run.result(30)).answer for run in runs] == [*range(40)]
    used = [info["name"] async for info in list_consumers(bus.js, inbox) if info["delivered"]["consumer_seq"]]
    assert len(used) > 8

    # As after a race with a router that chose fewer.
    config = (await bus.js.api(f"STREAM.INFO.{inbox}"))["config"]
    await bus.js.api(f"STREAM.UPDATE.{inbox}", config | {"subject_transform": transform(bus.subjects, 12)})
    assert await bus.inbox.review_partitions() == 24


async def test_a_routers_periodic_work_goes_on_after_an_unexpected_error(bus, monkeypatch):
    monkeypatch.setattr("planbus.router.partitions._REVIEW_SECONDS", 0.01)
    monkeypatch.setattr("planbus.router.accounting._AUDIT_SECONDS", 0.01)
    monkeypatch.setattr("planbus.router.scheduler._SEARCH_SECONDS", 0.01)
    monkeypatch.setattr("planbus.router.scheduler._TICK_SECONDS", 0.01)
    tries = dict.fromkeys(["review_partitions", "audit", "queues"], 0)

    def break_method(owner, name):
        async def broken(*_):
            tries[name] += 1
            raise KeyError(name)

        monkeypatch.setattr(owner, name, broken)

    async with Router(bus).running():
        break_method(type(bus.inbox), "review_partitions")
        break_method(Auditor, "audit")
        break_method(type(bus.calls.held), "queues")
        await eventually(lambda: min(tries.values()) >= 2)


@pytest.mark.parametrize("text", ["4", "65", "many", "16.0"])
async def test_a_bad_number_of_partitions_is_refused(bus, monkeypatch, text):
    monkeypatch.setenv("PLANBUS_PARTITIONS", text)
    with pytest.raises(BadInput, match="must be a number from 8 to 64"):
        async with Router(bus).running():
            pass


async def test_a_router_keeps_few_waiting_runs_in_memory_and_still_resumes_them_all(bus, monkeypatch):
    monkeypatch.setattr("planbus.router.service._CACHED_WAITING", 2)
    await bus.registry.register([ToolSpec(name="u", effect="irreversible")])
    router, client = Router(bus), Client(bus)
    async with router.running():
        runs = [await client.submit(plan=plan(step("a", "u"))) for _ in range(5)]
        for run in runs:
            await asked(run)
        await eventually(lambda: not router._pending)
        assert (len(router._waiting), len(router._active)) == (2, 0)
        for run in runs:
            await run.deny()
        assert {(await run.result(30)).error.code for run in runs} == {"denied"}


async def test_all_messages_of_a_run_reach_one_partition(bus):
    async with pulling(bus.inbox.partitions) as take:
        for run_id in map(str, range(40)):
            await bus.inbox.send(envelope(Submit(goal="g"), run_id=run_id))
            await bus.inbox.send(envelope(Returned(call="c"), sender=POOL, run_id=run_id))
        places = {tuple((await take()).subject.split(".")[3::3]) for _ in range(80)}
    assert len(places) == 40 and len({partition for partition, _ in places}) == 8


async def test_an_ended_run_is_freed_without_the_garbage_collector(nats):
    app = App()

    @app.tool(effect="read")
    async def pair(n: int) -> list[int]:
        return [n, n]

    def tasks():
        return [each for each in gc.get_objects() if type(each) is Task and each.key.startswith("freed")]

    steps = [
        {"id": "freed1", "tool": "pair", "args": {"n": 1}},
        {"id": "freed2", "tool": "pair", "for_each": "${freed1}", "args": {"n": "${item}"}},
    ]
    gc.disable()
    try:
        async with serving(app) as client:
            run = await client.submit(plan={"steps": steps})

            async def succeeded():
                # The handle's own copy of the run would count too.
                return (await client._bus.log.head(run.id))[1] == "succeeded"

            await eventually(succeeded)
            await eventually(lambda: not tasks())
    finally:
        gc.enable()
