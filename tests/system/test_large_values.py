"""A large value is stored once and is in memory once, and what a router holds is bounded in bytes."""

import asyncio
import gc
import sys
from contextlib import aclosing
from types import SimpleNamespace

import pytest

from planbus.client.client import Client
from planbus.history.cache import RunCache
from planbus.history.reader import History
from planbus.router import memory
from planbus.router.service import Router
from planbus.runs.state import Run
from planbus_bus.encoding.codec import MalformedMessage
from planbus_bus.encoding.sharing import SharedValues
from planbus_schemas.codes import Code
from planbus_schemas.messages import Clarify, Envelope, Failed, Returned
from planbus_schemas.outcomes import Failure
from planbus_schemas.tools import ToolSpec
from support.parts import a_bus, envelope, stored
from support.services import asked, events, eventually, plan, step

TEXT = "x" * 300_000


@pytest.fixture
async def bus(nats):
    async with a_bus() as bus:
        await bus.registry.register([ToolSpec(name="mail", effect="irreversible")])
        yield bus


def mails(body, count=12):
    return plan(step("m", "mail", for_each=list(range(count)), to="${item}", body=body))


async def blob_bytes(bus):
    return sum(len(each.data) for each in await stored(bus, "blob"))


@pytest.mark.parametrize(
    ("value", "body", "find"),
    [
        (TEXT, "${input.doc}", lambda body: body),
        (TEXT[:30_000], "${input.doc}", lambda body: body),
        (
            TEXT,
            {"for": "${item}", "parts": [{"text": "${input.doc}"}]},
            lambda body: body["parts"][0]["text"],
        ),
        (list(range(50_000)), ["${item}", "${input.doc}"], lambda body: body[1]),
    ],
    ids=["whole", "mid-sized", "nested", "a list"],
)
async def test_questions_share_one_copy_of_a_value_in_the_store_and_in_a_replay(bus, value, body, find):
    async with Router(bus).running():
        run = await Client(bus).submit(plan=mails(body), input={"doc": value})
        questions = await asked(run, 12)
    copies = [find(args["body"]) for q in questions for args in (q.args, q.calls[0].args)]
    assert copies[0] == value and len(set(map(id, copies))) == 1
    assert [question.args["to"] for question in questions] == list(range(12))
    size = len(str(value))
    # One more is in the submission's input.
    kept = await blob_bytes(bus) + sum(len(each.data) for each in await stored(bus, "log"))
    assert kept < 2 * size + 20_000
    listed = await stored(bus, "question")
    assert max(len(each.data) for each in listed) < 2000
    assert (await bus.codec.decode(listed[0].data, Envelope)).payload.question == questions[0]


async def test_a_router_keeps_one_copy_of_equal_texts_that_it_built(bus):
    router = Router(bus)
    async with router.running():
        run = await Client(bus).submit(plan=mails("Hello. ${input.doc}"), input={"doc": TEXT})
        await asked(run, 12)
        processor = await eventually(lambda: router._waiting.get(run.id))
    assert len({id(question.args["body"]) for question in processor.run.questions.values()}) == 1


async def test_approved_calls_get_the_whole_value_from_a_router_that_took_over(bus):
    body = {"for": "${item}", "text": "${input.doc}"}
    async with Router(bus).running():
        run = await Client(bus).submit(plan=mails(body, 3), input={"doc": TEXT})
        questions = await asked(run, 3)
    before = await blob_bytes(bus)
    async with Router(bus).running():
        await asyncio.gather(*map(run.approve, questions))
    calls = [(await bus.codec.decode(each.data, Envelope)).payload for each in await stored(bus, "call")]
    assert {call.args["to"]: call.args["body"] for call in calls} == {
        n: {"for": n, "text": TEXT} for n in range(3)
    }
    assert await blob_bytes(bus) == before


async def test_one_turn_works_on_few_large_arguments(bus):
    async with Router(bus).running():
        run = await Client(bus).submit(plan=mails("${input.doc}", 20), input={"doc": TEXT})
        await asked(run, 20)
    kinds = [[type(e).__name__ for e in record.events] async for _, record in bus.log.read(run.id)]
    assert [each.count("QuestionAsked") for each in kinds] == [7, 7, 6]


async def test_questions_with_large_values_of_their_own_are_asked_as_others_are_answered(bus, monkeypatch):
    monkeypatch.setattr("planbus.router.core.turn._MAX_QUESTION_BYTES", 2 * len(TEXT) + 1000)
    monkeypatch.setattr("planbus.router.core.dispatch._TURN_BYTES", 1000)
    client = Client(bus)
    async with Router(bus).running(), aclosing(client.questions()) as questions:
        run = await client.submit(plan=mails("Dear ${item}, ${input.doc}", 5), input={"doc": TEXT})
        await asked(run, 3)
        await eventually(run._run.waits_for_person)
        assert len((await run.status()).questions) == 3
        for _ in range(5):
            await run.approve(await anext(questions))

        async def all_sent():
            return len(await events(run, "dispatched")) == 5

        await eventually(all_sent)


@pytest.mark.parametrize(("body", "whole"), [("Dear ${item}, ${input.doc}", 2), ("${input.doc}", 5)])
@pytest.mark.parametrize("kind", ["clarification", "unknown_outcome"])
async def test_questions_about_calls_that_were_made_leave_out_what_does_not_fit(
    bus, monkeypatch, kind, body, whole
):
    monkeypatch.setattr("planbus.router.core.turn._MAX_QUESTION_BYTES", 2 * len(TEXT) + 1000)
    await bus.registry.register([ToolSpec(name="mail", effect="write")])
    async with Router(bus).running():
        run = await Client(bus).submit(plan=mails(body, 5), input={"doc": TEXT})

        async def all_queued():
            return len(calls := await stored(bus, "call")) == 5 and calls

        calls = [await bus.codec.decode(each.data, Envelope) for each in await eventually(all_queued)]
        for call in calls:
            assert await bus.claims.start(call.to, run.id, call.id, 1, 1) is None
        for call in calls:
            doubt = Failed(call=call.id, failure=Failure(Code.TIMEOUT, "no reply"), took_effect="maybe")
            result = Clarify(call=call.id, text="Which?") if kind == "clarification" else doubt
            await bus.inbox.send(call.reply(result, f"{call.id}-result"))
        questions = await asked(run, 5)
    assert {(question.kind, question.args["to"]) for question in questions} == {(kind, n) for n in range(5)}
    bodies = [question.args["body"] for question in questions]
    assert sum(each.endswith(TEXT) for each in bodies) == whole
    assert bodies.count("(300,010 bytes, left out)") == 5 - whole


async def test_the_review_of_a_plan_lists_calls_up_to_a_size(bus, monkeypatch):
    monkeypatch.setattr("planbus.router.core.review._MAX_LISTED_BYTES", 3 * len(TEXT))
    await bus.policies.set(None, {"review_plan": True}, by="test", source="test")
    async with Router(bus).running():
        [question] = await asked(await Client(bus).submit(plan=mails("${input.doc}"), input={"doc": TEXT}))
    assert [(call.step, bool(call.digest)) for call in question.calls] == [
        ("m[0]", True),
        ("m[1]", True),
        ("m", False),
    ]


async def test_settling_a_question_reads_only_the_records_that_are_new(bus, monkeypatch):
    async with Router(bus).running(), a_bus() as own:
        client, decoded, decode = Client(own), [], own.codec.decode
        questions = await asked(run := await Client(bus).submit(plan=mails("hi", 10)), 10)
        monkeypatch.setattr(
            own.codec, "decode", lambda data, *rest: decoded.append(data) or decode(data, *rest)
        )
        for question in questions:
            await client.run(run.id).approve(question)
    assert len(decoded) == len(await stored(bus, "log")) == 11


async def test_a_router_forgets_large_runs_before_it_has_too_many_bytes(bus):
    router, client = Router(bus), Client(bus)
    router._waiting = RunCache(100, 3 * len(TEXT))
    async with router.running():
        runs = [await client.submit(plan=mails("hi", 1), input={"doc": doc}) for doc in ["", *[TEXT] * 6]]
        for run in runs:
            await asked(run)
        await eventually(lambda: not router._pending)
        last = await client.submit(plan=mails("hi", 1), input={"doc": TEXT})
        await eventually(lambda: router._waiting.get(last.id))
    assert len(router._waiting) <= 3 and router._waiting.get(runs[0].id)


def test_a_long_run_is_not_pushed_out_between_two_of_its_steps():
    cache, long = RunCache(10, 100), SimpleNamespace(tasks=range(100_000))
    for key, run in (("long", long), ("short", Run("short")), ("latest", Run("latest"))):
        cache.put(key, key, run, 1000)
    assert [cache.get(key) for key in ("long", "short", "latest")] == ["long", None, "latest"]


async def test_large_turns_wait_for_each_other_and_small_ones_never_wait():
    budget = memory.MemoryBudget()
    first, second, third, medium, small = (memory.Reservation(budget) for _ in range(5))
    await first.grow(20 << 20)
    await second.grow(20 << 20)
    waiting = asyncio.create_task(third.grow(20 << 20))
    await asyncio.sleep(0)
    async with asyncio.timeout(5):
        await medium.grow(12 << 20)
        await small.grow(100_000)
        await first.grow(1 << 30)
        assert not waiting.done()
        first.release()
        await waiting


async def test_a_router_reads_few_large_values_at_a_time(bus, monkeypatch):
    monkeypatch.setattr(memory, "_BUDGET_BYTES", len(TEXT) * 3 // 2)
    runs = [await Client(bus).submit(plan=mails("hi", 1), input={"doc": TEXT}) for _ in range(8)]
    async with a_bus() as own:
        get, reading, most = own.blobs.get, set(), []

        async def counted(run_id, blob):
            reading.add(run_id)
            most.append(len(reading))
            data = await get(run_id, blob)
            reading.remove(run_id)
            return data

        monkeypatch.setattr(own.blobs, "get", counted)
        async with Router(own).running():
            for run in runs:
                await asked(run)
    assert len(most) == 8 and max(most) <= 2


async def test_a_message_cannot_change_a_value_that_its_run_shares(bus):
    shared, message = SharedValues(), envelope(Returned(call="c", value=[[TEXT]]))
    data = await bus.codec.encode(message)
    value = (await bus.codec.decode(data, Envelope, shared)).payload.value
    head, _, part = data[:-2].partition(b'"blobs":[')
    inner = part.replace(b'"value"]', b'"value",0]')
    again = await bus.codec.decode(head + b'"blobs":[' + inner + b"," + part + b"]}", Envelope, shared)
    assert again.payload.value == [[[TEXT]]] and value == [[TEXT]]
    with pytest.raises(MalformedMessage):
        await bus.codec.decode(data.replace(b'"value"]', b'"value",-1]'), Envelope, shared)


async def test_a_history_counts_each_value_of_its_open_questions_once(bus):
    async with Router(bus).running():
        run = await Client(bus).submit(plan=mails("${input.doc}", 2), input={"doc": TEXT})
        history, sizes = History(bus.log, run.id), []
        for question in [None, *await asked(run, 2)]:
            if question:
                await run.approve(question)
            await history.catch_up()
            sizes.append(history.question_bytes)
    assert sizes == [len(TEXT) + 2, len(TEXT) + 2, 0]


async def test_a_run_that_leaves_the_cache_frees_its_values_without_the_garbage_collector(bus):
    await bus.registry.register([ToolSpec(name="t", effect="write")])
    router, steps = Router(bus), (step("a", "t"), step("b", "t", text="${a}"))

    async def next_call(count):
        return (queued := await stored(bus, "call"))[count - 1 :] and queued[count - 1]

    async with router.running():
        run = await Client(bus).submit(plan=plan(*steps))
        call = await bus.codec.decode((await eventually(lambda: next_call(1))).data, Envelope)
        await bus.inbox.send(call.reply(Returned(call=call.id, value=TEXT), "result"))
        await eventually(lambda: next_call(2))
        value = (await eventually(lambda: router._active.get(run.id))).run.tasks["a"].value
        gc.disable()
        try:
            router._active.clear()
            # This function's name for it, and the argument.
            references = sys.getrefcount(value)
        finally:
            gc.enable()
    assert references == 2


async def test_a_record_fits_in_a_message_however_long_the_paths_of_its_large_values(bus):
    body = {"k" * 20_000: [TEXT[:17_000]] * 30}
    async with Router(bus).running():
        run = await Client(bus).submit(plan=mails("${input.doc}", 2), input={"doc": body})
        questions = await asked(run, 2)
    assert [question.args["body"] for question in questions] == [body] * 2
    with pytest.raises(MalformedMessage, match="missing or damaged"):
        listed = (await stored(bus, "question"))[0].data
        await bus.codec.decode(listed.replace(b'"sha256":"', b'"sha256":"0'), Envelope)
