"""A submission's `world`: on every path, a run reaches only the shared keys that it is given."""

import asyncio
import subprocess
import sys

import pytest

import planbus
from planbus import Answer, App, BadInput, Context, Continue, Plan, PlanbusError, State, Step, SyncContext
from planbus.history.descendants import TimelineReader
from planbus.history.reader import History
from planbus.insight.explanation import explain
from planbus.policy.key_acl import visible_facts
from planbus.runs.world_keys import common_keys, covers
from planbus.testing import simulate, simulate_triggers, sync_context
from planbus_schemas.messages import WorldKeys
from support.services import asked, eventually
from support.world_tools import app, call, calling

ACME = {"read": ["prices/*"], "write": ["acme/*"]}
FACTS = {"prices/a": 10, "acme/a": 1, "globex/a": "hunter2"}
VISIBLE = ["acme/a", "prices/a"]
REFUSAL = 'the run\'s `world` does not let it read the shared key "globex/a"'


@pytest.fixture
async def client(nats):
    async with planbus.connect() as client:
        await client.world.put_many(FACTS)
        yield client


def shop():
    made = App("shop")

    @made.tool(effect="read")
    def keys(ctx: SyncContext) -> list[str]:
        return [fact.key for fact in ctx.world.list()]

    @made.tool(effect="read")
    async def peek(key: str, ctx: Context) -> object:
        return (await ctx.world.get(key)).value

    @made.tool(effect="write", idempotent=True)
    def note(key: str, ctx: SyncContext) -> None:
        ctx.run_world.put(key, "mine")

    @made.tool
    def pay() -> str:
        return "paid"

    return made


def listing_shop():
    """Its planner answers with the keys that a tool sees, after an approval if the goal is "pay"."""
    made = shop()

    @made.planner
    def plan(state: State):
        first = [Step("pay", "pay")] if state.goal == "pay" else []
        return Continue() if state.plan else Plan([*first, Step("k", "keys")], answer="${k}")

    return made


async def answer(run):
    outcome = await run.result(30)
    assert outcome.status == "succeeded", outcome.error
    return outcome.answer


async def cause_of(run):
    await run.result(30)
    log = await TimelineReader.load(run._bus.log, run.id)
    assert "hunter2" not in repr(log.records)
    return explain({run.id: log.timeline}, run.id, 0).failure


@pytest.mark.parametrize("kind", ["async", "plain", pytest.param("isolated", marks=pytest.mark.slow)])
async def test_a_tool_reaches_only_the_given_keys_and_the_runs_own(client, kind):
    before = await client.world.revision()
    listings = [
        call("list"),
        call("scan"),
        call("watch", take=2),
        call("watch", after=0, take=2),
        call("diff", 0),
    ]
    reads = [call("get", "globex/a"), call("get", "globex/a", at=before), call("history", "globex/a")]
    reads += [call("get_many", ["prices/a", "globex/a"])]
    writes = [call(method, "prices/a", 0) for method in ("put", "propose", "settle")]
    writes += [
        call("put_many", {"acme/a": 0, "prices/a": 0}),
        call("update", "prices/a"),
        call("delete", "prices/a"),
    ]
    for each in reads + writes:
        each["options"]["catch"] = True
    allowed = [call("put", "acme/b", 2), call("put", "globex/a", 3, own=True), call("list", own=True)]
    step = calling("a", kind, *listings, *reads, *writes, call("list", "globex/"), *allowed)
    async with app.serve():
        replies = await answer(await client.submit(plan={"steps": [step], "answer": "${a}"}, world=ACME))
    assert [sorted(fact["key"] for fact in each) for each in replies[:5]] == [VISIBLE] * 5
    assert [each["message"] for each in replies[5:9]] == [REFUSAL] * 4
    assert all(each["message"].endswith('write the shared key "prices/a"') for each in replies[9:15])
    assert (replies[15], [fact["value"] for fact in replies[-1]]) == ([], [3])
    assert [change.key for change in await client.world.diff(before)] == ["acme/b"]


async def test_both_the_grant_and_the_runs_keys_hold(client):
    grant = {"tools": {"*": {}}, "world": {"read": ["acme/*", "globex/*"]}}
    async with listing_shop().serve(grant=grant):
        assert await answer(await client.submit("list", app="shop", world=ACME)) == ["acme/a"]
        assert await answer(await client.submit("list", app="shop", world={})) == []


async def test_explain_blames_whatever_named_the_key(client):
    steps = {
        ("executor", "not_granted"): Step("a", "peek", {"key": "${input.key}"}),
        ("planner", "not_granted"): Step("a", "keys", assumes={"${input.key}": {"const": "x"}}),
        ("planner", "timeout"): {"id": "a", "wait": {"fact": "${input.key}", "timeout": 0.05}},
    }
    async with shop().serve():
        for expected, step in steps.items():
            plan = {"steps": [step]} if isinstance(step, dict) else Plan([step])
            run = await client.submit(plan=plan, input={"key": "globex/a"}, app="shop", world=ACME)
            found = await cause_of(run)
            assert (found.layer, found.cause) == expected
            assert REFUSAL in found.summary and "`world` of its token" in found.advice


@pytest.mark.parametrize("key", ["globex/a", "globex/absent"])
def test_a_hidden_fact_is_never_assumed_to_be_absent(key):
    plan = Plan([Step("a", "keys", assumes={key: {"type": "null"}})])
    run = simulate(shop(), plan=plan, facts=FACTS, world=ACME)
    assert (run.error.code, run.calls) == ("not_granted", [])


def test_a_plan_may_assume_given_keys_and_its_own():
    assumes = {"prices/a": {"const": 10}, "acme/absent": {"type": "null"}, "globex/a": {"const": "mine"}}
    steps = [Step("n", "note", {"key": "globex/a"}), Step("k", "keys", after=["n"], assumes=assumes)]
    assert simulate(shop(), plan=Plan(steps, answer="${k}"), facts=FACTS, world=ACME).answer == VISIBLE


async def test_only_the_runs_own_key_ends_a_wait_for_a_hidden_one(client):
    plan = {"steps": [{"id": "w", "wait": {"fact": "globex/a"}}], "answer": "${w}"}

    async def waits():
        return (await run.status()).status == "waiting"

    async with shop().serve():
        run = await client.submit(plan=plan, app="shop", world=ACME)
        await eventually(waits)
        log = await TimelineReader.load(run._bus.log, run.id)
        delay = explain({run.id: log.timeline}, run.id, log.records[-1].at + 3600).delay
        assert "Only the run's own key can end the wait" in " ".join(delay.evidence)
        await client.world.put("globex/a", "later")
        await run.world.put("globex/a", "mine")
        assert await answer(run) == "mine"


async def test_planners_and_checks_get_only_the_given_facts(client):
    made, seen = shop(), []

    @made.planner(facts=["*", "globex/a"])
    def plan(state: State):
        seen.append(sorted(state.facts))
        step = Step("k", "keys", assumes={"globex/a": {}})
        return Answer(None) if state.plan else Plan([step])

    made.check(lambda plan, state: seen.append(sorted(state.facts)))
    async with made.serve():
        await answer(await client.submit("go", app="shop", world=ACME))
    assert seen == [VISIBLE] * 3


async def test_children_forks_and_follow_ups_keep_the_keys(client):
    child = {"steps": [{"id": "c", "app": "shop", "goal": "list"}], "answer": "${c}"}
    async with listing_shop().serve():
        assert await answer(await client.submit(plan=child, app="shop", world=ACME)) == VISIBLE
        first = await client.submit("list", app="shop", world=ACME)
        assert await answer(first) == VISIBLE
        assert await answer(await first.fork(before="k")) == VISIBLE
        assert await answer(await client.submit("list", app="shop", follows=first.id)) == VISIBLE
        other = await client.submit("list", app="shop", follows=first.id, world={"read": ["acme/*"]})
        assert await answer(other) == ["acme/a"]


async def test_a_thread_keeps_its_keys_until_a_message_brings_others(client):
    async def seen(world):
        return await answer(await client.thread("t", app="shop", world=world).send("list"))

    async with listing_shop().serve():
        assert [await seen(ACME), await seen(None)] == [VISIBLE, VISIBLE]
        assert await seen({"read": ["*"]}) == sorted(FACTS)


async def test_a_message_does_not_steer_a_run_that_has_more_keys(client):
    confined = client.thread("t", app="shop", world=ACME)
    async with listing_shop().serve():
        wide = await client.thread("t", app="shop").send("pay")
        (question,) = await asked(wide)
        with pytest.raises(TimeoutError, match="lacks"):
            await confined.send("list", id="m", timeout=0.05)
        await wide.approve(question)
        await answer(wide)
        later = await confined.send("list", id="m")
        assert later.id != wide.id and await answer(later) == VISIBLE


async def test_a_disputes_run_gets_the_keys_that_all_its_believers_have(client):
    made = listing_shop()
    made.declare("shared/*", rule="planner")

    @made.tool(effect="write", idempotent=True)
    def believe(value: int, ctx: SyncContext) -> None:
        ctx.world.propose("shared/k", value, author=str(value))

    async def settled():
        return (fact := await client.world.get("shared/k")).settled and fact

    async with made.serve():
        for value, tenant in enumerate(["acme", "globex"]):
            world = {"read": ["prices/*"], "write": [f"{tenant}/*", "shared/*"]}
            plan = Plan([Step("b", "believe", {"value": value})])
            await answer(await client.submit(plan=plan, app="shop", world=world))
        assert (await eventually(settled)).value == ["prices/a", "shared/k"]
        # The latest belief is not from a run, and the tenants still read the answer.
        await client.world.propose("shared/k", 3)
        fact = await eventually(settled)
    assert fact.value == ["prices/a", "shared/k"]
    assert (await History.load(client._bus.log, fact.run_id)).run.submission.world


def test_a_triggers_runs_get_its_keys_and_fire_only_on_those():
    made, plan = shop(), Plan([Step("k", "keys")], answer="${k}")
    made.trigger("all", fact="*/new", plan=plan)
    made.trigger("acme", fact="*/new", plan=plan, world=ACME)
    with simulate_triggers(made, facts=FACTS) as served:
        served.world.put_many({"globex/new": 1, "acme/new": 1})
        runs = [(run.input["trigger"]["name"], len(run.answer)) for run in served.advance(1).runs]
    assert sorted(runs) == [("acme", 3), ("all", 5), ("all", 5)]


@pytest.mark.slow
async def test_a_served_trigger_keeps_to_its_keys_also_when_fired_by_hand(client):
    made = shop()
    made.trigger("t", fact="*/a", plan=Plan([Step("k", "keys")], answer="${k}"), world=ACME)
    fire = [sys.executable, "-m", "planbus", "triggers", "fire", "t", "--key", "globex/a"]
    async with made.serve():
        await client.world.put("globex/a", 2)
        await client.world.put("acme/a", 2)
        (started,) = await eventually(client.runs)
        assert await answer(client.run(started.run_id)) == VISIBLE
        refused = await asyncio.to_thread(subprocess.run, fire, capture_output=True, text=True)
    assert refused.returncode == 2 and 'does not let it read "globex/a"' in refused.stderr


def test_a_test_context_takes_keys():
    with pytest.raises(PlanbusError, match="globex/a"):
        sync_context(facts=FACTS, world=ACME).world.get("globex/a")


@pytest.mark.parametrize(
    "world", ["acme/*", {"read": "acme/*"}, {"reads": []}, {"read": [1]}, {"write": ["a"] * 101}]
)
def test_a_malformed_world_is_refused(world):
    with pytest.raises(BadInput):
        simulate(shop(), "go", world=world)


def test_one_world_covers_another_only_if_it_allows_all_of_it():
    wide, narrow = WorldKeys(("p/*",), ("a/*",)), WorldKeys(("a/x*", "p/1"), ("a/*/b",))
    assert covers(wide, narrow) and covers(None, wide)
    assert not (covers(narrow, wide) or covers(wide, None) or covers(wide, WorldKeys((), ("p/1",))))
    assert common_keys([wide, narrow]) == narrow


async def test_a_listing_reads_no_further_than_the_given_keys(client):
    store, prefixes = client._bus.facts, []

    class Recording:
        moment = store.moment

        async def scan(self, scope, prefix, *args):
            prefixes.append(prefix)
            return await store.scan(scope, prefix, *args)

    visible = visible_facts(Recording(), WorldKeys(("acme/*", "acme/b/*")))
    page = await visible.scan(None, "", await client.world.revision(), None)
    assert (prefixes, [fact.key for fact in page.facts]) == (["acme/"], ["acme/a"])
