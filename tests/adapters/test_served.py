"""What needs a server: streams, storage, forks and follow-ups."""

import asyncio
import threading

import pytest

from planbus import App
from support.agents import agent_for
from support.model_server import Says
from support.parts import stored
from support.scripted import call
from support.services import asked, eventually


@pytest.fixture
def shop(framework, model):
    app = App("shop")
    app.looked, app.gate = [], threading.Event()

    def lookup(order: int) -> str:
        """Look an order up."""
        app.looked.append(order)
        return f"order {order} is shipped. " * 8

    def refund(order: int) -> str:
        """Refund an order."""
        app.looked.append(-order)
        return f"refunded {order}" if app.gate.wait(60) else ""

    app.agent(agent_for(framework, model.url, lookup, refund), effects={"lookup": "read"})
    return app


async def stored_bytes(client):
    kept = [each for area in ("log", "claim", "blob") for each in await stored(client._bus, area)]
    return sum(len(each.data) for each in kept)


async def test_the_answer_is_streamed_as_the_model_writes_it(shop, model, client):
    model.script = [
        call("lookup", order=1),
        Says("It is on its way to you.", pause=(gate := threading.Event())),
    ]
    async with shop.serve():
        run, texts, events = await client.submit("Where?", app="shop"), [], []
        async for chunk in run.stream():
            if chunk.kind == "text":
                texts.append(chunk.text)
                gate.set()
            events += [chunk.event] if chunk.kind == "event" else []
    assert "".join(texts) == "It is on its way to you." and len(texts) > 1
    assert "checkpointed" in [each.kind for each in events] and "You are the shop" not in str(events)


async def test_a_message_waits_for_the_call_that_has_started(shop, model, client):
    model.script = [call("refund", order=1) + call("refund", order=2), "Too late for one."]
    async with shop.serve():
        run = await (thread := client.thread("t", app="shop")).send("Refund both")
        await run.approve((await asked(run, 2))[0], by="dana")
        await eventually(lambda: shop.looked)
        await thread.send("Stop")

        async def dropped():
            return not (await run.status()).questions

        await eventually(dropped)
        shop.gate.set()
        assert (await run.result(30)).reply == "Too late for one."
    told = [each["content"] for each in model.requests[1].body["messages"][-3:]]
    assert (told, shop.looked) == (
        ["refunded 1", "Error: this call was aborted, so it could not be done.", "Stop"],
        [-1],
    )


async def test_a_fork_goes_on_from_the_turn_that_it_is_cut_at(shop, model, client):
    model.script = [call("lookup", order=1), call("lookup", order=2), "Both.", "Again.", "Only one."]
    async with shop.serve():
        await (run := await client.submit("Where?", app="shop")).result(30)
        assert (await (await run.fork()).result(30)).answer == "Again."
        assert model.requests[3].text == model.requests[2].text and shop.looked == [1, 2]
        assert (await (await run.fork(before="s1")).result(30)).answer == "Only one."
        assert model.requests[4].text == model.requests[1].text and shop.looked == [1, 2, 1]


async def test_a_run_that_follows_another_is_told_its_words_and_its_effects(shop, model, client):
    model.script = [call("refund", order=1), "Paid.", "Yes."]
    shop.gate.set()
    async with shop.serve():
        run = await client.submit("Refund 1", app="shop")
        await run.approve((await asked(run))[0], by="dana")
        await run.result(30)
        await (await client.submit("Really?", app="shop", follows=run.id)).result(30)
    assert "Paid." in model.requests[2].text and 'refund {"order": 1}: done' in model.requests[2].text


async def test_the_arguments_of_another_apps_calls_are_kept_from_the_agent(shop, model, client):
    model.script, bank = ["Yes."], App("bank")

    @bank.tool(effect="write")
    def wire(account: str) -> str:
        return "sent"

    plan = {"steps": [{"id": "a", "tool": "wire", "args": {"account": "DE-4711"}}]}
    async with shop.serve(), bank.serve():
        await (run := await client.submit(plan=plan, app="bank")).result(30)
        await (await client.submit("Really?", app="shop", follows=run.id)).result(30)
    assert "wire: done" in model.requests[0].text and "DE-4711" not in model.requests[0].text


async def test_a_deleted_run_leaves_the_agents_memory_of_its_thread(shop, model, client):
    model.then = "OK."
    async with shop.serve():
        thread, runs = client.thread("t", app="shop"), []
        for text in "apples", "pears":
            runs.append(await thread.send(text))
            await runs[-1].result(30)
        await runs[0].delete()
        await (await thread.send("plums")).result(30)
    told = model.requests[-1].text
    assert "apples" not in told and told.count("pears") == told.count("You are the shop") == 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["calls", "messages"])
async def test_100_turns_store_about_ten_times_what_10_do(shop, model, client, kind):
    sizes = [0]
    async with shop.serve(), asyncio.timeout(110):
        for turns in 10, 100:
            thread = client.thread(f"t{turns}", app="shop")
            calls = [call("lookup", order=n) for n in range(turns)]
            scripts = [[*calls, "Done."]] if kind == "calls" else [[each, "Done."] for each in calls]
            for number, script in enumerate(scripts):
                model.script = script
                assert (await (await thread.send(f"Where is {number}?")).result(100)).reply == "Done."
            sizes.append(await stored_bytes(client) - sum(sizes))
    print(f"{kind}: {sizes[1]:,} and {sizes[2]:,} bytes, {sizes[2] / sizes[1]:.1f} times")
    assert sizes[2] < 11 * sizes[1]
    # The system prompt, the 50 runs that a planner is given, and this one.
    assert kind == "calls" or len(model.requests[-1].body["messages"]) == 1 + 50 * 4 + 3
