"""The side effects of earlier runs that a follow-up is given, and may not repeat."""

import pytest
from pydantic import SecretStr

import planbus
from planbus import Answer, GiveUp, Plan, Step

ALLOW = {"rules": [{"review": "allow"}]}


def shop():
    """A goal's words say what its planner does."""
    app, paid, told = planbus.App(), [], {}

    @app.tool
    def pay(usd: int, card: SecretStr) -> str:
        paid.append(usd)
        return "paid"

    @app.tool
    def take_back() -> None:
        paid.pop()

    @app.planner
    def plan(state):
        told[state.goal] = state.effects
        if state.reason == "rejected":
            return GiveUp(state.triggers[-1].message)
        if state.failures:
            return GiveUp(state.failures["sub"].message)
        if state.results or "chat" in state.goal:
            return GiveUp("no") if "fail" in state.goal else Answer("done")
        if "delegate" in state.goal:
            return Plan([Step("sub", app="default", goal=f"pay, {len(told)}")])
        undo = planbus.Action(tool="take_back") if "undo" in state.goal else None
        args = {"usd": 20, "card": "4111-1111"}
        return Plan([Step("p", "pay", args, undo=undo, again="again" in state.goal)])

    return app, paid, told


async def chain(*goals):
    app, paid, told = shop()
    async with app.serve(policy=ALLOW), planbus.connect() as client:
        run = None
        for goal in goals:
            run = await client.submit(goal, follows=run and run.id)
            outcome = await run.result()
    return outcome, paid, told[goals[-1]]


async def test_a_failed_runs_payment_is_reported_masked_and_guarded_through_later_follow_ups(nats):
    outcome, paid, (effect,) = await chain("pay and fail", "chat", "pay")
    assert paid == [20] and "repeats a call of step" in outcome.error.message
    assert (effect.step, effect.pool, effect.fate, effect.needs_again) == (
        "p",
        "default:pay",
        "took_effect",
        True,
    )
    assert effect.args == '{"usd": 20, "card": "***"}'


@pytest.mark.parametrize("goal", ["pay and fail", "delegate and fail"])
async def test_a_follow_up_of_a_fork_does_not_repeat_what_the_fork_reused(nats, goal):
    app, paid, _ = shop()
    async with app.serve(policy=ALLOW), planbus.connect() as client:
        await (source := await client.submit(goal)).result()
        await (fork := await source.fork()).result()
        outcome = await (await client.submit("pay", follows=fork.id)).result()
    assert paid == [20] and "repeats a call" in outcome.error.message


async def test_a_follow_up_does_not_repeat_what_a_fork_of_its_run_did(nats):
    app, paid, _ = shop()
    plan = Plan([Step("p", "pay", {"usd": 20, "card": "4111-1111"})], answer="${p}")
    async with app.serve(policy=ALLOW), planbus.connect() as client:
        await (source := await client.submit("chat and fail")).result()
        await (await source.fork(plan=plan)).result()
        outcome = await (await client.submit("pay", follows=source.id)).result()
    assert paid == [20] and "repeats a call" in outcome.error.message


async def test_a_follow_up_that_says_again_pays_again(nats):
    assert (await chain("pay and fail", "pay again"))[1] == [20, 20]


async def test_what_a_successful_run_did_is_reported_and_may_be_done_anew(nats):
    _, paid, (effect,) = await chain("pay", "pay once more")
    assert (paid, effect.needs_again) == ([20, 20], False)


async def test_what_was_undone_may_be_done_anew(nats):
    outcome, paid, effects = await chain("pay, fail and undo", "pay")
    assert (outcome.answer, paid, effects[0].fate) == ("done", [20], "undone")


async def test_a_childs_payment_is_not_repeated_by_the_follow_ups_child(nats):
    outcome, paid, _ = await chain("delegate and fail", "delegate")
    assert paid == [20] and "repeats a call of step" in outcome.error.message
