"""Agents on bare NATS clients, which do what docs/protocol.md says and no more."""

import asyncio
import json
import secrets
import shutil
from pathlib import Path

import pytest
from nats.js.errors import NotFoundError

import planbus
from planbus.hosting.loading import load_app
from support.services import asked, events, eventually, plan, step

EXAMPLE = Path(__file__).parents[2] / "examples/javascript"
TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"


async def store(nc, subject, sender, kind, payload, about, **more):
    envelope = {"v": 1, "id": secrets.token_hex(8), "from": sender, "to": "router", "type": kind}
    envelope |= {"trace_id": about["trace_id"], "run_id": about.get("run_id"), "payload": payload, **more}
    await nc.jetstream().publish(subject, json.dumps(envelope).encode())


async def consulted(nc, name, decide, **registration):
    pool, js = f"shop:{name}", nc.jetstream()
    entry = {"v": 1, "tool": {"app": "shop", "name": name}, **registration}
    await js.publish(f"{nc.root}.registry.{pool}", json.dumps(entry).encode())
    consumer = pool.replace(":", "~"), f"planbus_{nc.namespace}_CALL"
    pulls = await js.pull_subscribe_bind(*consumer)
    while True:
        beat = {"id": "mine", "role": "planner", "serves": [pool]}
        await nc.publish(f"{nc.root}.presence.mine", json.dumps(beat).encode())
        try:
            await js.consumer_info(*consumer[::-1])
            (message,) = await pulls.fetch(1, timeout=1)
        except (TimeoutError, NotFoundError):
            await asyncio.sleep(0.05)
            continue
        request = json.loads(message.data)
        reply = {"request": request["id"], **decide(request["payload"])}
        await store(nc, request["reply_to"], pool, "result", reply, request)
        await message.ack()


async def test_a_foreign_submitter_planner_check_approver_and_observer_share_a_run(nc, client):
    app, records, checked = planbus.App("shop"), [], []

    @app.tool
    async def refund(usd: int) -> str:
        return f"paid {usd}"

    def decide(consult):
        state = consult["state"]
        if "r" in state["results"]:
            return {"kind": "decided", "intent": {"intent": "answer", "value": state["results"]["r"]}}
        args = {"usd": state["facts"][f"orders/{state['goal']}"]["value"]}
        steps = [{"id": "r", "tool": next(iter(state["tools"])), "args": args}]
        return {"kind": "decided", "intent": {"intent": "plan", "plan": {"steps": steps}}}

    def check(consult):
        checked.append(consult["plan"]["steps"][0]["tool"])
        return {"kind": "checked"}

    async def approve(message):
        request = json.loads(message.data)
        verdict = {"kind": "verdict", "question": request["payload"]["question"]["id"], "approved": True}
        subject = f"{nc.root}.inbox.approval.bot.{message.subject.split('.')[3]}"
        await store(nc, subject, "bot", "result", {**verdict, "by": "bot"}, request)

    async def observe(message):
        records.append(json.loads(message.data))

    await client.world.put("orders/17", 40)
    await nc.subscribe(f"{nc.root}.question.*.*", cb=approve)
    await nc.subscribe(f"{nc.root}.events.*", cb=observe)
    outcomes = await nc.subscribe(f"{nc.root}.outcome.r%2E1")
    serving = asyncio.gather(
        consulted(nc, "@planner", decide, facts=["orders/*"]), consulted(nc, "@check", check)
    )

    async def both_registered():
        await client.tools()
        return len(client._bus.registry.needs_state) == 2

    await eventually(both_registered)
    async with app.serve():
        submit, run = {"kind": "submit", "app": "shop", "goal": "17"}, {"trace_id": TRACE, "run_id": "r.1"}
        await store(nc, f"{nc.root}.inbox.submit.me.r%2E1", "me", "request", submit, run)
        outcome = json.loads((await outcomes.next_msg(60)).data)["payload"]["outcome"]
    serving.cancel()
    await asyncio.wait([serving])
    assert (outcome["answer"], outcome["trace_id"], checked) == ("paid 40", TRACE, ["refund"])
    await eventually(lambda: records[-1]["status"] == "succeeded")
    seen = [event for record in records for event in record["events"]]
    assert {"event": "question_closed", "question": "q1", "how": "approved", "by": "bot"} in seen
    assert {"event": "step_succeeded", "step": "r", "value": "paid 40"} in seen
    assert await client._bus.dead_letters.newest(9) == []


async def test_a_foreign_client_asks_a_named_agent_and_broadcasts(nc, client):
    reply_to, about = f"{nc.root}.reply.twice.me.1", {"trace_id": TRACE}
    replies = await nc.subscribe(reply_to)
    async with client.serve("twice", lambda n: 2 * n), client.subscribe("a.b") as notices:
        request = {"kind": "request", "id": "1", "body": {"n": 4}}
        await store(
            nc, f"{nc.root}.request.twice.me", "me", "request", request, about, to="twice", reply_to=reply_to
        )
        assert json.loads((await replies.next_msg(30)).data)["payload"]["value"] == 8
        notice = {"kind": "notice", "topic": "a.b", "body": 1}
        await store(nc, f"{nc.root}.topic.a%2Eb.me", "me", "result", notice, about, to="broadcast")
        assert (await anext(notices)).body == 1


@pytest.mark.skipif(
    not (shutil.which("node") and (EXAMPLE / "node_modules").exists()),
    reason="needs Node, and `npm install` in examples/javascript",
)
async def test_the_javascript_executor_serves_a_python_plan_in_its_trace_and_repeats_nothing(
    nc, client, tmp_path
):
    assert len((EXAMPLE / "executor.js").read_text().splitlines()) < 100
    bus, pool = client._bus, "js:append_note"

    async def submit(text):
        return await client.submit(plan=plan(step("a", pool, text=text)))

    async def dispatched(run):
        return (await eventually(lambda: events(run, "dispatched")))[0].call

    async def start():
        return await asyncio.create_subprocess_exec("node", EXAMPLE / "executor.js", cwd=tmp_path)

    node = await start()
    try:
        await eventually(client.tools)
        async with load_app(str(EXAMPLE / "app.py")).serve():
            await bus.js.store(bus.subjects.of("call", pool), b"[junk")
            run = await client.submit("keep a note", app="notes", input={"text": "buy more tea"})
            assert (await run.result(60)).answer == "Noted 3 words"
            assert [each.work.agent[:3] for each in await events(run, "worked")] == ["pla", "js-"]
            assert (await (await submit("x" * 300_000)).result(60)).error.code == "too_large"
            node.kill()
            await node.wait()

            # One call is withdrawn, and the test plays an executor that claims another and dies.
            lost = await submit("lost")
            call = await dispatched(lost)
            pulls = await nc.jetstream().pull_subscribe_bind("js~append_note", bus.subjects.stream("call"))
            while call.encode() not in (message := (await pulls.fetch(1, timeout=30))[0]).data:
                await message.term()
            await nc.jetstream().publish(message.headers["Planbus-Claim"], b'{"v":1}')
            await message.nak()
            await dispatched(cancelled := await submit("cancelled"))
            await cancelled.cancel()
            await cancelled.result(60)
            node = await start()
            assert (await asked(lost))[0].kind == "unknown_outcome"
            await (await submit("last")).result(60)
    finally:
        if node.returncode is None:
            node.kill()
        await node.wait()
    first, last = (tmp_path / "notes.txt").read_text().splitlines()
    assert first.startswith(run.trace_id) and last.endswith('"last"')


async def test_a_foreign_planner_gets_only_the_facts_of_the_runs_world(nc, client):
    def decide(consult):
        return {"kind": "decided", "intent": {"intent": "answer", "value": list(consult["state"]["facts"])}}

    async def registered():
        await client.tools()
        return client._bus.registry.needs_state

    await client.world.put_many({"orders/acme/1": 1, "orders/globex/1": 2})
    serving = asyncio.create_task(consulted(nc, "@planner", decide, facts=["orders/*"]))
    await eventually(registered)
    async with planbus.App("shop").serve():
        run = await client.submit("list", app="shop", world={"read": ["orders/acme/*"]})
        outcome = await run.result(30)
    serving.cancel()
    await asyncio.wait([serving])
    assert outcome.answer == ["orders/acme/1"]
