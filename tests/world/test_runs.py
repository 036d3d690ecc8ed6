"""Runs and the world on a real server: assumptions, disputes that a run settles, and deletion."""

import json
import subprocess
import sys

import pytest

import planbus
from planbus import Answer, App, Context, Plan, Step
from support.parts import stored
from support.services import Services, asked, events, eventually, plan, step

SOME = {"type": "integer", "minimum": 1}


@pytest.fixture
async def client(nats):
    async with planbus.connect(author="airline") as client:
        yield client


async def test_a_seat_sells_out_while_its_booking_waits_and_the_planner_revises(client):
    app, booked, changes = App(), [], []

    @app.tool
    def book(flight: str) -> str:
        booked.append(flight)
        return flight

    @app.planner(facts=["seats/*"])
    def choose(state):
        changes.extend(trigger.change for trigger in state.triggers if trigger.change)
        key = min(key for key, fact in state.facts.items() if fact.value)
        return Plan([Step("b", "book", {"flight": key[6:]}, assumes={key: SOME})], answer="${b}")

    await client.world.put_many({"seats/early": 1, "seats/late": 9})
    async with app.serve():
        run = await client.submit("fly")
        [first] = await asked(run)
        await client.world.put("seats/early", 0)
        await eventually(lambda: events(run, "step_failed"))
        [second] = await asked(run)
        with pytest.raises(planbus.PlanbusError, match="no longer asked"):
            await run.approve(first)
        await run.approve(second)
        assert (await run.result(30)).answer == "late"
    assert (first.args, booked) == ({"flight": "early"}, ["late"])
    assert [(c.key, c.before.value, c.after.value, c.after.author) for c in changes] == [
        ("seats/early", 1, 0, "airline")
    ]
    [dispatch] = await events(run, "dispatched")
    assert [(relied.key, relied.version) for relied in dispatch.relied_on] == [("seats/late", 1)]
    assert not [each for each in await stored(client._bus, "claim") if ".watch." in each.subject]


@pytest.mark.slow
async def test_a_change_made_while_every_router_is_down_still_wakes_the_run(client, tmp_path):
    services = Services(tmp_path)
    try:
        services.start()
        await client.world.put("seats", 1)
        run = await client.submit(plan=plan(step("a", "wire", name="a") | {"assumes": {"seats": SOME}}))
        await asked(run)
    finally:
        services.kill_all()
    await client.world.put("seats", 0)
    command = [
        sys.executable,
        "-m",
        "planbus",
        "wait",
        run.id,
        "--app",
        services.processes[1].args[5],
        "--json",
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, json.loads(done.stdout)["error"]["code"]) == (1, "contradiction")


@pytest.mark.slow
async def test_a_change_withdraws_a_call_that_waits_for_a_slot(client, tmp_path):
    services = Services(tmp_path)
    try:
        services.start(flags=["--concurrency", 1])
        blocker = await client.submit(plan=plan(step("a", "charge", name="blocker", gated=True)))
        await eventually(services.entries)
        await client.world.put("seats", 1)
        run = await client.submit(
            plan=plan(step("a", "charge", name="queued") | {"assumes": {"seats": SOME}})
        )
        await eventually(lambda: events(run, "dispatched"))
        await run.world.put("seats", 0)
        assert "changed from 1 to 0" in (await run.result(30)).error.message
        services.open_gate("blocker")
        await blocker.result(30)
        await (await client.submit(plan=plan(step("a", "charge", name="probe")))).result(30)
        assert [entry["name"] for entry in services.entries("start")] == ["blocker", "probe"]
    finally:
        services.kill_all()


async def disagree(world, key="depth"):
    await world.propose(key, 10, author="sonar")
    return await world.propose(key, 20, author="chart")


async def settled(world, key="depth"):
    async def look():
        return (fact := await world.get(key)).settled and fact

    return await eventually(look)


async def test_an_apps_function_settles_what_a_client_disputes_even_before_any_router_ran(client):
    app = App()
    app.declare("depth", rule=lambda beliefs: sum(each.value for each in beliefs) / len(beliefs))
    async with app.serve(router=False):
        open_dispute = await disagree(client.world)
    assert (open_dispute.value, open_dispute.disputed, open_dispute.settled) == (10, True, False)
    async with app.serve():
        fact = await settled(client.world)
    assert (fact.value, [each.value for each in fact.beliefs], fact.version) == (15, [10, 20], 3)
    assert fact.reason.startswith("function") and fact.trace_id == open_dispute.trace_id


async def test_a_planner_may_investigate_a_dispute_and_its_answer_must_fit_the_schema(client):
    app = App("survey")
    app.declare("depth", rule="planner", schema={"type": "integer"})

    @app.tool(effect="read")
    def measure() -> int:
        return 19

    @app.planner
    def judge(state):
        if state.reason == "dispute":
            return Plan([Step("m", "measure")])
        if state.reason == "finished":
            return Answer("about twenty")
        beliefs = state.facts[state.input["key"]].beliefs
        return Answer(min((each.value for each in beliefs), key=lambda v: abs(v - state.results["m"])))

    async with app.serve():
        await disagree(client.world)
        fact = await settled(client.world)
    assert (fact.value, fact.reason) == (20, 'planner: app "survey" chose it')
    assert len(await events(client.run(fact.run_id), "plan_rejected")) == 1


async def test_a_belief_that_a_disputes_own_run_adds_starts_no_other(client):
    app, soundings = App("survey"), []
    app.declare("depth", rule="planner")

    @app.tool(effect="write")
    async def measure(ctx: Context) -> int:
        soundings.append(await ctx.world.propose("depth", 19))
        return 19

    @app.planner
    def judge(state):
        return Plan([Step("m", "measure"), Step("n", "measure", after=["m"], delay=0.2)], answer="${n}")

    async with app.serve():
        first = await disagree(client.world)
        fact = await settled(client.world)
    assert (fact.value, len(soundings)) == (19, 2)
    assert [summary.run_id for summary in await client.runs()] == [f"dispute-{first.revision}"]


async def test_a_dispute_waits_for_a_planner_that_has_never_been_served(client):
    app = App("survey")
    app.planner(lambda state: Answer(20))
    await client.world.declare("depth", rule="planner", app="survey")
    async with App().serve():
        run = client.run(f"dispute-{(await disagree(client.world)).revision}")
        await eventually(client.runs)
        await eventually(lambda: events(run, "consulted"))
        async with app.serve(router=False):
            assert (await settled(client.world)).value == 20


async def test_an_answer_to_a_dispute_must_fit_every_schema_of_its_key(client):
    await client.world.declare("depth", rule="person", schema={"type": "integer"})
    await client.world.declare("d*", schema={"$ref": "#/$defs/low", "$defs": {"low": {"maximum": 50}}})
    async with App().serve():
        questions = client.questions()
        await disagree(client.world)
        question = await anext(questions)
        await questions.aclose()
        for unfit in (99, 1.5):
            with pytest.raises(planbus.PlanbusError, match="does not fit"):
                await client.run(question.run_id).answer(question, unfit)
        await client.run(question.run_id).answer(question, 20)
        assert (await settled(client.world)).value == 20


async def test_a_person_settles_a_dispute_and_a_newer_belief_replaces_the_question(client):
    await client.world.declare("depth", rule="person", schema={"type": "integer"})
    async with App().serve():
        questions = client.questions()
        await disagree(client.world)
        first = await anext(questions)
        assert "sonar says 10; chart says 20" in first.text
        await client.world.propose("depth", 30, author="diver")
        second = await anext(questions)
        await questions.aclose()
        assert (await client.run(first.run_id).result(30)).status == "cancelled"
        with pytest.raises(planbus.PlanbusError, match="does not fit"):
            await client.run(second.run_id).answer(second, "deep")
        await client.run(second.run_id).answer(second, 30, by="harbourmaster")
        fact = await settled(client.world)
    assert (fact.value, fact.reason, len(fact.beliefs)) == (30, "person: harbourmaster chose it", 3)


async def test_a_runs_own_keys_go_with_it_and_its_shared_ones_stay(client):
    app = App()

    @app.tool(effect="write")
    async def note(ctx: Context) -> str:
        big = await ctx.once("big", lambda: "x" * 400_000)
        await ctx.run_world.put("scratch", big)
        await ctx.world.put("kept", 1)
        return big

    async with app.serve():
        submission = {"plan": plan(step("a", "note")), "run_id": "r"}
        parked = await client.submit(plan=plan(step("a", "note") | {"delay": 1000}))
        with pytest.raises(planbus.PlanbusError, match="Cancel it"):
            await parked.delete()
        run = await client.submit(**submission)
        await run.result(30)
        assert await run.world.get("scratch")
        await run.delete(by="janitor")

        async def only_the_tombstone():
            return (
                len([each for each in await stored(client._bus, "log") if each.subject.endswith(".r")]) == 1
            )

        await eventually(only_the_tombstone)
        assert await run.world.history("scratch") == await stored(client._bus, "blob") == []
        assert [summary.run_id for summary in await client.runs()] == [parked.id]
        with pytest.raises(planbus.PlanbusError, match="deleted by janitor"):
            await (await client.submit(**submission)).result(30)
    assert (await client.world.get("kept")).version == 1
