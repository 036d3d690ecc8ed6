"""Threads on a real server."""

import asyncio
import json

import pytest

from planbus import BadInput, Continue, Message, Plan, Step
from planbus.client.submit import submit
from planbus.hosting.app import definition_of
from planbus.hosting.roles import Roles, host
from planbus.runs.conversation import MAX_MESSAGES
from planbus.testing import simulate
from planbus_bus.stores.threads import Threads
from planbus_schemas.messages import Submit, ThreadLink
from support.depot import subjects_in
from support.parts import stored
from support.services import asked, events, eventually

ACME = {"tenant": "acme"}


def thread_of(client, name="t", principal=ACME):
    return client.thread(name, app="chat", principal=principal)


async def reply(thread, text, **options):
    return (await (await thread.send(text, **options)).result(30)).reply


async def test_each_message_starts_a_run_that_knows_the_ones_before(client, chat):
    thread = thread_of(client)
    async with chat.serve():
        assert [await reply(thread, text) for text in ("Hi", "fail", "Bye")] == [
            "You said: Hi",
            "Sorry.",
            "You said: Bye",
        ]
    said = ["Hi", "You said: Hi", "fail", "Sorry.", "Bye", "You said: Bye"]
    assert await thread.messages() == [Message(("user", "assistant")[n % 2], it) for n, it in enumerate(said)]
    state = chat.states[-1]
    assert ([each.content for each in state.messages], state.messages_before, state.thread) == (
        said[:5],
        4,
        "t",
    )


async def test_messages_has_the_reply_of_a_run_that_is_seen_to_have_ended(client, chat, monkeypatch):
    append, asked_for = Threads.append, asyncio.Event()

    async def late(self, thread, entry):
        if entry.final:
            await asked_for.wait()
            await asyncio.sleep(0.1)
        return await append(self, thread, entry)

    monkeypatch.setattr(Threads, "append", late)
    thread = thread_of(client)
    async with chat.serve():
        async for _ in (await thread.send("Hi")).stream():
            pass
        asked_for.set()
        assert [each.content for each in await thread.messages()] == ["Hi", "You said: Hi"]


async def test_a_first_message_needs_no_router_and_its_id_sends_it_once(client, chat):
    thread = thread_of(client, "a/b.*>")
    run = await thread.send("credit 17", id="m.1>")
    assert (await run.status()).status == "planning"
    assert await thread.messages() == [Message("user", "credit 17")]
    async with chat.serve():
        assert (await client.run(run.id).result(30)).reply == "Credited 17."
        await reply(thread, "Hi")
        assert (await thread.send("credit 17", id="m.1>")).id == run.id
        with pytest.raises(BadInput, match="another text"):
            await thread.send("credit 18", id="m.1>")
    assert (chat.paid, (await run.status()).thread, len(await thread.messages())) == ([17], thread.id, 4)


async def test_a_change_of_mind_voids_the_approval_that_was_waiting(client, chat):
    thread = thread_of(client)
    async with chat.serve():
        run = await thread.send("pay 17")
        [first] = await asked(run)
        assert (await thread.send("pay 18")).id == run.id
        await eventually(lambda: _asks_about(run, 18))
        with pytest.raises(BadInput, match="no longer asked"):
            await run.approve(first)
        await run.approve()
        assert ((await run.result(30)).reply, chat.paid) == ("Paid 18.", [18])


async def _asks_about(run, order):
    return [question.args for question in (await run.status()).questions] == [{"order": order}]


async def test_a_change_of_mind_withdraws_a_queued_call(client, chat):
    app, thread = definition_of(chat), thread_of(client)
    async with host(Roles(app=app, executor=True), None, None):
        pass
    async with host(Roles(app=app, planner=True, router="service"), None, None):
        run = await thread.send("credit 17")
        await eventually(lambda: events(run, "dispatched"))
        await thread.send("credit 18")
        async with host(Roles(app=app, executor=True), None, None):
            assert ((await run.result(30)).reply, chat.paid) == ("Credited 18.", [18])


async def test_a_message_counts_before_an_approval_that_was_stored_after_it(client, chat):
    thread = thread_of(client)
    async with chat.serve():
        await asked(run := await thread.send("pay 17"))
    with pytest.raises(TimeoutError, match="is stored"):
        await thread.send("Stop", id="m2", timeout=0.1)
    await run.approve()
    async with chat.serve():
        assert (await thread.send("Stop", id="m2")).id == run.id
        assert ((await run.result(30)).reply, chat.paid) == ("You said: pay 17 | Stop", [])


async def test_a_message_approves_nothing_and_a_planner_may_reply_and_go_on(client, chat):
    thread = thread_of(client)
    async with chat.serve():
        [question] = await asked(run := await thread.send("pay 17"))
        await thread.send("wait yes, approved")
        await eventually(lambda: _has_said(thread, "Still waiting."))
        assert ((await run.status()).questions, chat.paid) == ([question], [])
        await run.approve()
        assert (await run.result(30)).reply == "Paid 17."


async def _has_said(thread, text):
    return (await thread.messages())[-1] == Message("assistant", text)


@pytest.mark.parametrize(
    ("asks", "text", "answers"),
    [("ask", "17", ["17"]), ("ask number", "17", [17]), ("ask number", "None", [])],
)
async def test_a_message_answers_the_planners_question_if_it_fits(client, chat, asks, text, answers):
    thread = thread_of(client)
    async with chat.serve():
        await asked(run := await thread.send(asks))
        assert await reply(thread, text) == f"You said: {asks} | {text}"
    assert (chat.states[-1].answers, len(await events(run, "message_received"))) == (answers, 1)
    assert [each.content for each in await thread.messages()][:3] == [asks, "Which order?", text]


async def test_a_message_after_a_cancel_starts_the_next_run(client, chat):
    thread = thread_of(client)
    async with chat.serve():
        await asked(run := await thread.send("pay 17"))
        await run.cancel()
        await run.result(30)
        assert await reply(thread, "Hi") == "You said: Hi"
    assert (await thread.messages())[1].content == "That was cancelled."


async def test_a_failed_runs_effect_is_not_repeated_later_in_the_thread(client, chat):
    thread = thread_of(client)
    async with chat.serve():
        assert [await reply(thread, text) for text in ("fail after a credit", "Hi")] == [
            "Sorry.",
            "You said: Hi",
        ]
        outcome = await (await thread.send("credit 1")).result(30)
    assert (outcome.error.code, chat.paid) == ("invalid_plan", [1])


async def test_a_thread_is_one_principals_even_when_two_begin_it_at_once(client, chat):
    threads = [thread_of(client, principal={"tenant": name}) for name in "ab"]
    async with chat.serve():
        sent = await asyncio.gather(
            *(it.send(f"I am {n}") for n, it in enumerate(threads)), return_exceptions=True
        )
        [winner] = [n for n, each in enumerate(sent) if not isinstance(each, BadInput)]
        assert (await sent[winner].result(30)).reply == f"You said: I am {winner}"
        for other in threads[1 - winner], client.thread("t", principal={"tenant": "ab"[winner]}):
            for request in other.messages, lambda other=other: other.send("Hi"):
                with pytest.raises(BadInput, match="another principal"):
                    await request()
        assert len(await threads[winner].messages()) == 2


@pytest.mark.parametrize(
    ("name", "text", "id", "says"),
    [
        ("a b", "Hi", None, "cannot be a thread id"),
        ("t", " \n", None, "is empty"),
        ("t", 17, None, "is text, not a int"),
        ("t", "x" * 32_001, None, "the most is 32,000"),
        ("t", "\ud800", None, "message"),
        ("t", "Hi", "", "cannot be a message id"),
    ],
    ids=range(6),
)
async def test_bad_input_is_refused_and_nothing_is_stored(client, name, text, id, says):
    with pytest.raises(BadInput, match=says):
        await client.thread(name).send(text, id=id)
    assert not [each for each in await subjects_in(client._bus) if each.startswith("claim.message")]


@pytest.mark.slow
async def test_a_long_thread_grows_linearly_and_its_planner_gets_only_the_end(client, chat):
    thread, sizes = thread_of(client), []
    async with chat.serve():
        for turn in range(60):
            await reply(thread, f"{turn:03} " + "word " * 20)
            if turn in (0, 10, 49, 59):
                kept = [each for area in ("log", "claim", "blob") for each in await stored(client._bus, area)]
                sizes.append(sum(len(each.data) for each in kept))
    assert sizes[3] - sizes[2] < 1.2 * (sizes[1] - sizes[0])
    assert (len(chat.states[-1].messages), len(await thread.messages())) == (MAX_MESSAGES + 1, 120)


async def test_a_follow_up_and_a_fork_of_a_threads_run_know_the_thread_and_stay_out_of_it(client, chat):
    thread = thread_of(client)
    async with chat.serve():
        await reply(thread, "Hi")
        await (run := await thread.send("Again")).result(30)
        await (await client.submit("More", app="chat", principal=ACME, follows=run.id)).result(30)
        assert [it.content for it in chat.states[-1].messages][::2] == ["Hi", "Again", "More"]
        await (await run.fork()).result(30)
        assert ([it.content for it in chat.states[-1].messages][::2], chat.states[-1].thread) == (
            ["Hi", "Again"],
            None,
        )
    assert len(await thread.messages()) == 4


async def test_no_client_can_put_a_run_into_a_thread(client, chat):
    link = ThreadLink(id="t", owner="", offset=0, message_id="m")
    async with chat.serve():
        run = await submit(client._bus, Submit(app="chat", goal="Hi", thread=link), f"t~{'0' * 16}")
        assert (await run.result(30)).error.code == "invalid_submission"
    assert await thread_of(client).messages() == []


async def test_any_nats_client_can_send_a_message_and_a_malformed_one_blocks_nothing(client, chat):
    bus, header = client._bus, {"Nats-Expected-Last-Subject-Sequence": "0"}
    payload = {"kind": "message", "text": "Hi", "app": "chat", "principal": ACME}
    envelope = {
        "v": 1,
        "id": "8f3a",
        "from": "client",
        "to": "router",
        "type": "request",
        "trace_id": "a" * 32,
    }
    for name, data in ("bad", b"{"), ("m1", json.dumps(envelope | {"payload": payload}).encode()):
        await bus.js.store(f"{bus.subjects.root}.claim.message.t.{name}", data, header)
    async with chat.serve():
        await eventually(lambda: _has_said(thread_of(client), "You said: Hi"))
        [letter] = await eventually(lambda: bus.dead_letters.newest(5))
    assert letter.subject.endswith("claim.message.t.bad")


async def test_a_deleted_run_takes_its_messages_along_and_the_thread_goes_on(client, chat):
    thread = thread_of(client)

    async def has(count):
        return len(await thread.messages()) == count

    async with chat.serve():
        runs = []
        for order in range(3):
            runs.append(await thread.send(f"credit {order}"))
            await runs[-1].result(30)
        await runs[0].delete()
        await runs[2].delete()
        await eventually(lambda: has(2))
        assert await reply(thread, "Hi") == "You said: Hi"
    assert [it.content for it in chat.states[-1].messages] == ["credit 1", "Credited 1.", "Hi"]
    assert chat.paid == [0, 1, 2]


@pytest.mark.parametrize(("then", "paid"), [("credit 18", [18]), ("Stop", []), ("wait", [17])])
async def test_a_child_runs_approval_counts_only_if_the_planner_still_wants_it(client, chat, then, paid):
    thread = thread_of(client)
    async with chat.serve():
        await asked(run := await thread.send("delegate 17"))
    with pytest.raises(TimeoutError):
        await thread.send(then, timeout=0.1)
    await run.approve()
    async with chat.serve():
        assert ((await run.result(30)).status, chat.paid) == ("succeeded", paid)
    assert (await run.status()).steps["s17"].status == ("succeeded" if then == "wait" else "cancelled")


def test_a_secret_in_a_reply_along_the_way_is_masked(chat):
    def plan(state):
        steps = [
            Step("in", "login", {"password": "hunter22"}),
            Step("pay", "pay", {"order": 1}, after=["in"]),
        ]
        return Continue("I used hunter22.") if state.plan else Plan(steps)

    definition_of(chat).planner = plan
    with simulate(chat, "Pay", thread="t") as run:
        assert run.send("How?").messages[-1].content == "I used ***."
