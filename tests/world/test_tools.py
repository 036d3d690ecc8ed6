"""The world as tools and planners see it, on a real server."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from planbus import Answer, Context, Plan, Retry, Step, SyncContext
from planbus.world.relay import SyncWorld
from planbus.world.world import World
from support.services import asked, eventually, plan, step
from support.world_tools import KINDS, call, calling, finished, new_app, results

QUICK = {"retries": {"attempts": 3, "backoff": 0}}


@pytest.fixture
def app():
    return new_app()


def values(facts):
    return [fact["value"] for fact in facts]


async def written(world, key):
    return [fact.value for fact in await world.history(key)]


def test_a_plain_tool_has_every_method_that_a_tool_may_use():
    public = [{name for name in vars(each) if not name.startswith("_")} for each in (World, SyncWorld)]
    assert public[0] - public[1] == {"declare"}


@pytest.mark.parametrize("kind", KINDS)
async def test_every_method_works_and_each_version_says_where_it_came_from(app, client, kind):
    then = (await client.world.put("old", "before")).revision
    calls = {
        "put": call("put", "k/a", 1, expect_version=0, evidence={"seen": "shelf"}, confidence=0.5, ttl=600),
        "update": call("update", "k/a"),
        "put_many": call("put_many", {"k/b": None, "old": "after"}),
        "propose": call("propose", "k/a", 7, author="audit"),
        "settle": call("settle", "k/a", 7, reason="counted twice"),
        "delete": call("delete", "k/b"),
        "get": call("get", "k/a"),
        "get earlier": call("get", "old", at=then),
        "get_many": call("get_many", ["k/a", "k/b"]),
        "list": call("list"),
        "scan": call("scan", "k/"),
        "history": call("history", "k/a"),
        "diff": call("diff", then),
        "watch": call("watch", "k/", after=then, take=6),
        "revision": call("revision"),
    }
    async with app.serve():
        report = await finished(client, calling("work", kind, *calls.values()))
    assert report.status == "succeeded", report.error
    got = dict(zip(calls, report.answer, strict=True))
    assert (got["put"]["evidence"], got["put"]["confidence"]) == ({"seen": "shelf"}, 0.5)
    assert got["put"]["expires_at"] == got["put"]["at"] + 600
    assert got["history"] == [got[name] for name in ("put", "update", "propose", "settle")]
    assert values(got["history"]) == [1, 2, 2, 7]
    assert (got["propose"]["disputed"], got["settle"]["reason"]) == (True, "counted twice")
    assert (got["get"], got["get earlier"]["value"]) == (got["settle"], "before")
    assert got["get_many"] == {"k/a": got["get"], "k/b": None}
    assert (got["list"], got["scan"]) == ([got["get"], got["put_many"]["old"]], [got["get"]])
    assert [(each["key"], each["after"]["value"]) for each in got["diff"]] == [("k/a", 7), ("old", "after")]
    assert got["watch"][-1] == got["delete"]
    assert got["revision"] == await client.world.revision()
    versions = [*await client.world.history("k/a"), *await client.world.history("k/b")]
    assert {(it.author, it.run_id, it.step, it.trace_id) for it in versions} == {
        (f"default:{kind}", report.run_id, "work", report.trace_id)
    }


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["plain", "isolated"])
async def test_large_values_and_errors_reach_a_tool_whole(app, client, kind):
    app.declare("stock/*", schema={"type": "integer"})
    large = "é\n" * 300_000
    await client.world.put("in", large)
    async with app.serve():
        read, _, stale, breach, after = await results(
            client,
            kind,
            call("get", "in"),
            call("put", "out", [large], evidence=large),
            call("put", "in", "", expect_version=5, catch=True),
            call("put_many", {"stock/a": 1, "stock/b": "many"}, catch=True),
            call("list", "stock/"),
        )
    out = await client.world.get("out")
    assert [read["value"], out.value, out.evidence] == [large, [large], large]
    assert stale["error"] == "StaleWrite" and "version 5, and it is now at 1" in stale["message"]
    assert breach["error"] == "BadInput" and 'schema declared for "stock/*"' in breach["message"]
    assert after == []


async def test_a_write_too_large_to_leave_an_isolated_tool_is_refused_clearly(app, client):
    async with app.serve(policy={"retries": {"attempts": 1}, "on_unknown": "assume_failed"}):
        report = await finished(client, step("a", "hoard"))
    assert "Split it, or leave out isolated=True" in report.steps["a"].error.message
    assert await client.world.list() == []


async def test_several_writes_to_one_key_each_apply_once_through_retries(app, client):
    attempts = []

    @app.tool(effect="write", idempotent=True)
    def count(ctx: SyncContext) -> None:
        # Each attempt gets one write further than the last.
        attempts.append([ctx.world.update("n", lambda n: n + 1, default=0).value for _ in [0, *attempts]])
        ctx.world.put("made", True, expect_version=0)
        ctx.run_world.update("n", lambda n: n + 1, default=100)
        if len(attempts) < 3:
            raise Retry()

    async with app.serve(policy=QUICK):
        report = await finished(client, step("a", "count"))
    assert (report.status, attempts) == ("succeeded", [[1], [1, 2], [1, 2, 3]])
    assert await written(client.world, "n") == [1, 2, 3]
    assert await written(client.world, "made") == [True]
    assert await written(client.run(report.run_id).world, "n") == [101]


@pytest.mark.parametrize("tool", ["tasks", "threads"])
async def test_concurrent_writes_to_one_key_each_apply_once_through_retries(app, client, tool):
    attempts = []

    def end(facts):
        attempts.append(sorted(fact.value for fact in facts))
        if len(attempts) < 3:
            raise Retry()

    @app.tool(effect="write", idempotent=True)
    async def tasks(ctx: Context) -> None:
        end(await asyncio.gather(*(ctx.world.update("n", lambda n: n + 1, default=0) for _ in range(8))))

    @app.tool(effect="write", idempotent=True)
    def threads(ctx: SyncContext) -> None:
        with ThreadPoolExecutor(8) as pool:
            end(pool.map(lambda _: ctx.world.update("n", lambda n: n + 1, default=0), range(8)))

    async with app.serve(policy=QUICK):
        await finished(client, step("a", tool))
    assert attempts == [await written(client.world, "n")] * 3 == [[*range(1, 9)]] * 3


async def test_a_write_before_a_question_is_not_repeated_when_the_tool_starts_again(app, client):
    @app.tool(effect="write")
    async def interview(ctx: Context) -> None:
        for question in ("first?", "second?"):
            await ctx.world.update("said", lambda said, text=question: [*said, text], default=[])
            answer = await ctx.ask(question)
            await ctx.world.update("said", lambda said, text=answer: [*said, text])

    async with app.serve():
        run = await client.submit(plan=plan(step("a", "interview")))
        for text in ("first?", "second?"):

            async def open_question(text=text):
                return next((each for each in await asked(run) if each.text == text), None)

            await run.answer(await eventually(open_question), text.upper())
        await run.result(30)
    fact = await client.world.get("said")
    assert (fact.value, fact.version) == (["first?", "FIRST?", "second?", "SECOND?"], 4)


async def test_the_same_write_from_other_items_steps_and_runs_is_no_repeat(app, client):
    add = call("update", "n", default=0)
    async with app.serve():
        for _ in range(2):
            await finished(
                client, calling("a", "async", add) | {"for_each": [0, 0]}, calling("b", "async", add)
            )
    assert await written(client.world, "n") == [1, 2, 3, 4, 5, 6]


async def test_a_plain_tool_that_waits_in_a_watch_is_let_go_when_it_times_out(app, client):
    ended = threading.Event()

    @app.tool(effect="read", timeout=0.2)
    def wait(ctx: SyncContext) -> None:
        try:
            next(ctx.world.watch("never"))
        finally:
            ended.set()

    async with app.serve(policy={"retries": {"attempts": 1}}):
        report = await finished(client, step("a", "wait"))
        await eventually(ended.is_set)
    assert report.steps["a"].error.code == "timeout"


@pytest.mark.parametrize("kind", ["async", "isolated"])
async def test_a_runs_own_keys_are_seen_by_its_later_steps_and_by_no_other_run(app, client, kind):
    looks = [call("get", "note", own=True), call("list", own=True), call("get", "note"), call("list")]
    async with app.serve():
        first = await finished(
            client,
            calling("a", "plain", call("put", "note", "mine", own=True)),
            calling("b", kind, *looks, after=["a"]),
        )
        assert await results(client, kind, *looks) == [None, [], None, []]
    note = first.answer[0]
    assert (note["value"], first.answer) == ("mine", [note, [note], None, []])
    assert (await client.run(first.run_id).world.get("note")).step == "a"


async def test_a_planner_sees_the_facts_that_it_asks_for_as_its_run_does(app, client):
    shared = dict.fromkeys(
        ["mode", "other", "gone", "stock/a", "stock/b", "stock/gone", "x/size", "x/y"], "shared"
    )
    await client.world.put_many(shared)
    for key in ("gone", "stock/gone"):
        await client.world.delete(key)
    own = call("put_many", dict.fromkeys(["mode", "stock/b", "stock/c", "unasked"], "own"), own=True)
    seen = []

    @app.planner(facts=["mode", "absent", "gone", "stock/*", "*/size"])
    def look(state):
        seen.append({key: fact.value for key, fact in state.facts.items()})
        return Answer(None) if state.results else Plan([Step("a", "async", {"calls": [own]})])

    async with app.serve():
        for _ in range(2):
            assert (await (await client.submit("look")).result(30)).status == "succeeded"
    before = dict.fromkeys(["mode", "stock/a", "stock/b", "x/size"], "shared")
    assert seen == [before, before | dict.fromkeys(["mode", "stock/b", "stock/c"], "own")] * 2


def lowest(beliefs):
    return min(beliefs, key=lambda belief: belief.value)


@pytest.mark.parametrize(
    ("rule", "second", "value", "reason"),
    [
        ("confidence", "plain", 5, "most confident"),
        ("confidence", "async", 5, "most confident"),
        (["default:iso*"], "isolated", 3, "most trusted"),
        (lowest, "plain", 3, "lowest"),
        (lowest, "async", 3, "lowest"),
    ],
)
async def test_parallel_steps_that_disagree_are_both_kept_and_the_rule_chooses(
    app, client, rule, second, value, reason
):
    app.declare("stock/*", rule=rule)
    async with app.serve():
        await finished(
            client,
            calling("a", "async", call("propose", "stock/x", 5, confidence=0.9)),
            calling("b", second, call("propose", "stock/x", 3, confidence=0.4)),
        )
    fact = await client.world.get("stock/x")
    assert (fact.value, fact.version, fact.disputed, fact.settled) == (value, 2, True, True)
    assert reason in fact.reason
    assert sorted((it.step, it.author, it.value) for it in fact.beliefs) == [
        ("a", "default:async", 5),
        ("b", f"default:{second}", 3),
    ]
