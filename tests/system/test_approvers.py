"""Approvers and corrected calls through a real server, as a client, a parent run and a model meet them."""

import pytest
from pydantic import SecretStr

from planbus import App, BadInput, ModelPlanner, Plan, Step
from planbus.policy.store import APPLY
from planbus.testing import simulate
from support.model_server import ModelServer
from support.scripted import call
from support.services import asked, eventually, plan, step

PAY = plan(step("a", "pay", usd=100), answer="${a}")
OVER_500 = {"tool": "pay", "args": {"properties": {"usd": {"minimum": 500}}}, "review": "deny"}


def bank(name="default"):
    app = App(name)

    @app.tool(effect="irreversible")
    def pay(usd: int) -> int:
        """Pay an amount."""
        return usd

    return app


async def test_a_refused_approval_says_why_and_leaves_the_question_open(client):
    async with bank().serve(policy={"approvers": ["ada", "kim"], "self_approval": False}):
        run = await client.submit(plan=PAY, principal={"user": "kim"})
        [question] = await asked(run)
        for by, args, why in [
            ("bob", None, "not among the policy's `approvers`"),
            ("kim", None, "started this run"),
            ("ada", {"usd": "many"}, "do not fit"),
            ("ada", {"uds": 1}, "do not fit"),
        ]:
            with pytest.raises(BadInput, match=why):
                await run.approve(question, by=by, args=args)
        await run.approve(question, by="ada", args={"usd": 80})
        assert (await run.result(30)).answer == 80
        await run.approve(question, by="ada", args={"usd": 80})
        for other in None, {"usd": 70}:
            with pytest.raises(BadInput, match="already approved by ada, with other arguments"):
                await run.approve(question, by="ada", args=other)


async def test_a_new_approver_can_answer_a_question_from_before_the_change(client):
    async with bank().serve():
        await client._bus.policies.set(None, {"approvers": ["ada"]}, by="test", source=APPLY)
        run = await client.submit(plan=PAY)
        [question] = await asked(run)
        await client._bus.policies.set(None, {"approvers": ["bob"]}, by="test", source=APPLY)
        await run.approve(question, by="bob")
        assert (await run.result(30)).answer == 100


async def test_a_child_runs_call_is_corrected_through_its_parent_also_after_a_refusal(client):
    child = bank("child")
    child.planner(lambda state: Plan([Step("a", "pay", {"usd": 100})], answer="${a}"))
    async with child.serve(policy={"rules": [OVER_500]}):
        run = await client.submit(plan=plan({"id": "c", "app": "child", "goal": "Pay"}, answer="${c}"))
        [first] = await asked(run)
        with pytest.raises(BadInput, match="denies the corrected call"):
            await run.approve(first, args={"usd": 900})
        [second] = await asked(run)
        assert second.args == {"usd": 100}
        await run.approve(second, args={"usd": 80})
        assert (await run.result(30)).answer == 80


async def test_a_model_is_told_of_a_correction_and_its_spending_is_listed(client):
    with ModelServer(call("pay", usd=100), "I paid 80.") as server:
        (app := bank()).planner(ModelPlanner(f"{server.name},price=1000/1000"))
        async with app.serve():
            run = await client.submit("Pay 100")
            await run.approve((await asked(run))[0], args={"usd": 80})
            assert (await run.result(30)).reply == "I paid 80."

            async def listed():
                return [each for each in (await client.usage()).spending if each.tokens == 240]

            [spend] = await eventually(listed)
    assert 'An approver changed the call: it was made with {"usd":80}' in server.requests[1].text
    assert spend.usd == 0.24 and server.name.startswith(spend.model) and "127.0.0.1" not in spend.model


def test_a_corrected_secret_is_masked():

    app = App()

    @app.tool(effect="irreversible")
    def log_in(password: SecretStr) -> str:
        return "in"

    run = simulate(app, plan=plan(step("a", "log_in", password="first-secret")))
    assert run.approve(args={"password": "second-secret"}).status == "succeeded"
    assert "corrections" in run.transcript and "second-secret" not in run.transcript
