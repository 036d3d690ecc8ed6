import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from planbus import Answer, App, Context, Retry, SyncContext, ToolError
from planbus_bus.bus import open_bus
from planbus_schemas.errors import BadInput
from support.calls import eventually, one_step, outcome_of, question_of, serving

pytestmark = pytest.mark.usefixtures("nats")


@pytest.mark.parametrize("size", [1, 2_000_000])
async def test_answers_come_in_order_and_once_keeps_its_value_between_them(size):
    app, holds = App(), []

    async def hold():
        holds.append(1)
        return ("x" * size,)

    @app.tool
    async def book(ctx: Context) -> list:
        held = await ctx.once("hold", hold)
        return [held == ["x" * size], await ctx.ask("seats?", {"type": "integer"}), await ctx.ask("name?")]

    async with serving(app) as client:
        run = await client.submit(plan=one_step("book"))
        seats = await question_of(run)
        with pytest.raises(BadInput, match="integer"):
            await run.answer(seats, "two")
        await run.answer(seats, 2)
        await run.answer(await question_of(run), "Ada")
        assert (await run.result(60)).answer == [True, 2, "Ada"]
    assert holds == [1]


async def test_a_once_that_reports_that_nothing_happened_may_run_again():
    app, faults = App(), [Retry("busy"), ToolError("no")]

    def charge():
        if faults:
            raise faults.pop()
        return "paid"

    @app.tool
    def pay(ctx: SyncContext) -> str:
        try:
            return ctx.once("charge", charge)
        except ToolError:
            return ctx.once("charge", charge)

    async with serving(app) as client:
        assert (await outcome_of(client, "pay")).answer == "paid"


@pytest.mark.parametrize("hides_it", [False, True])
async def test_a_crash_inside_once_is_unknown_until_a_person_chooses_retry(hides_it):
    app, charges = App(), []

    def charge():
        charges.append(1)
        return 1 / (len(charges) - 1)

    @app.tool(idempotent=True)
    def pay(ctx: SyncContext) -> float:
        try:
            return ctx.once("charge", charge)
        except Exception as error:
            if not hides_it:
                raise
            if isinstance(error, ZeroDivisionError):
                raise Retry from error
            return -1

    async with serving(app) as client:
        run = await client.submit(plan=one_step("pay"))
        question = await question_of(run)
        assert (question.kind, charges) == ("unknown_outcome", [1])
        assert ("did not finish it" if hides_it else "ZeroDivisionError") in question.text
        await run.answer(question, "retry")
        assert (await run.result(60)).answer == 1


async def test_threads_and_tasks_that_share_a_once_get_one_effect():
    app, effects = App(), []

    def effect(name):
        effects.append(name)
        return name

    @app.tool
    def threads(ctx: SyncContext) -> list[str]:
        with ThreadPoolExecutor(16) as pool:
            return list(pool.map(lambda name: ctx.once(name, lambda: effect(name)), "aabb" * 8))

    @app.tool
    async def tasks(ctx: Context) -> list[str]:
        return await asyncio.gather(*(ctx.once("c", lambda: effect("c")) for _ in range(8)))

    async with serving(app) as client:
        assert (await outcome_of(client, "threads")).answer == list("aabb" * 8)
        assert (await outcome_of(client, "tasks")).answer == ["c"] * 8
    assert sorted(effects) == ["a", "b", "c"]


async def test_a_misused_once_is_explained():
    app = App()

    @app.tool(effect="write")
    def misuse(how: int, ctx: SyncContext):
        return ctx.once("a", ["a value", object, lambda: ctx.ask("?"), lambda: ctx.once("a", int)][how])

    async with serving(app, policy={"on_unknown": "fail"}) as client:
        for how, words in enumerate(["takes a function", "is not JSON", "Ask before", "inside itself"]):
            assert words in (await outcome_of(client, "misuse", {"how": how})).error.message


async def test_the_key_is_stable_across_attempts_and_distinct_across_items_and_runs():
    app, keys = App(), {}

    @app.tool
    async def send(n: int, ctx: Context) -> str:
        keys.setdefault(ctx.idempotency_key, []).append(n)
        if len(keys[ctx.idempotency_key]) == 1:
            raise Retry("busy")
        return ctx.idempotency_key

    async with serving(app) as client:
        for _ in range(2):
            await outcome_of(client, "send", {"n": "${item}"}, for_each=[7, 7])
    assert list(keys.values()) == [[7, 7]] * 4


async def test_principal_deps_spend_and_replan_reach_their_readers():
    app = App(lifespan=lambda: "the database")

    @app.tool(effect="read")
    def look(ctx: SyncContext) -> list:
        ctx.spend(usd=0.25, tokens=3)
        ctx.spend(usd=0.5)
        ctx.replan("prices moved")
        return [ctx.principal, ctx.deps]

    @app.planner
    def plan(state):
        return Answer([state.reason, state.triggers[0].message, *state.results["s"]])

    async with serving(app) as client:
        run = await client.submit(plan=one_step("look"), principal={"user": "ada"})
        assert (await run.result(60)).answer == ["replan", "prices moved", {"user": "ada"}, "the database"]
        cost = (await run.status()).cost
    assert (cost.usd, cost.tokens) == (0.75, 3)


async def test_the_latest_progress_is_received_and_a_cancel_is_seen():
    app, reports, saw_cancel = App(), [], threading.Event()

    @app.tool(effect="write")
    def work(ctx: SyncContext):
        for n in range(1, 101):
            ctx.progress("copying", done=n, total=100)
        for _ in range(6000):
            if ctx.cancelled:
                saw_cancel.set()
            if saw_cancel.wait(0.01):
                raise ToolError("stopped")

    async with serving(app) as client, open_bus(None, None, name="watcher", retry_timeout=20) as bus:
        await bus.notifications.on_progress(None, lambda each: reports.append(each.payload))
        await bus.connection.flush()
        run = await client.submit(plan=one_step("work"))
        await eventually(lambda: reports and reports[-1].done == 100)
        await run.cancel()
        await eventually(saw_cancel.is_set)
        assert (await run.result(60)).status == "cancelled"
    assert (reports[-1].step, reports[-1].message, reports[-1].total) == ("s", "copying", 100)
