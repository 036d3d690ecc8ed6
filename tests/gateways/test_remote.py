"""`app.a2a`, with a planbus app in another namespace as the remote agent."""

import secrets
import socket
from pathlib import Path

import pytest

from planbus import App, PlanbusError
from planbus.testing import simulate
from support.services import Services, asked, eventually


def plan(goal, **more):
    return {"steps": [{"id": "a", "tool": "shop", "args": {"goal": goal, **more}}], "answer": "${a}"}


def desk(shop, **options):
    app = App("desk")
    app.a2a("shop", f"{shop.url}/a2a/shop/", **{"headers": shop.headers, "effect": "write"} | options)
    return app


async def remote_status(operator, goal):
    return [each.status for each in await operator.runs() if each.goal == goal]


@pytest.mark.parametrize("stub", ["did: ship", lambda goal: f"did: {goal}"])
def test_a_stub_replaces_it(shop, stub):
    assert simulate(desk(shop), plan=plan("ship"), stubs={"shop": stub}).answer == "did: ship"


def test_its_questions_are_clarifications_and_its_artifacts_the_result(shop):
    run = simulate(desk(shop), plan=plan("ship"))
    assert (run.questions[0].text, run.questions[0].schema["type"]) == ("How many?", "integer")
    assert run.reply(2).answer == "2 shipped"
    echoed = simulate(desk(shop), plan=plan("echo ", input={"order": 2**60 + 1, "n": 3})).answer
    assert echoed["message"]["parts"][1]["text"] == '{"order":1152921504606846977,"n":3}'


def test_what_is_refused_did_not_happen(shop):
    assert "rejected the task: That is not for us." in simulate(desk(shop), plan=plan("dance")).error.message
    wrong = simulate(desk(shop, headers={"Authorization": "Bearer wrong-token"}), plan=plan("count"))
    assert (wrong.error.code, len(wrong.calls)) == ("tool_error", 1) and "401" in wrong.error.message
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        (app := App()).a2a("shop", f"http://127.0.0.1:{closed.getsockname()[1]}/", effect="write")
        assert simulate(app, plan=plan("count")).advance(60).error.code == "retry"


@pytest.mark.parametrize("verb", ["work", "ask"])
async def test_a_cancel_reaches_a_task_at_work_and_one_that_has_asked(shop, operator, client, verb):
    goal = f"{verb} {secrets.token_hex(4)}"
    async with desk(shop).serve():
        run = await client.submit(plan=plan(goal), app="desk")
        await (asked(run) if verb == "ask" else eventually(lambda: shop.services.entries(gate=goal[5:])))
        await run.cancel()

        async def cancelled():
            return await remote_status(operator, goal) == ["cancelled"]

        await eventually(cancelled)


@pytest.mark.slow
async def test_a_long_task_is_picked_up_after_a_crash_on_each_side_and_not_sent_twice(
    shop, operator, client, tmp_path
):
    services, gate = Services(tmp_path), secrets.token_hex(4)
    env = {"SHOP_URL": f"{shop.url}/a2a/shop/", "SHOP_TOKEN": shop.headers["Authorization"]}
    try:
        services.start(app=Path(__file__).with_name("desk.py"), env=env)
        run = await client.submit(plan=plan(f"work {gate}"), app="desk")
        # Its progress shows that the task's id is stored.
        await anext(each async for each in run.stream() if each.kind == "progress")
        services.kill_all()
        shop.restart_console()
        services.start(app=Path(__file__).with_name("desk.py"), env=env)
        shop.services.open_gate(gate)
        assert (await run.result(30)).answer == "Working is done."
        assert await remote_status(operator, f"work {gate}") == ["succeeded"]
    finally:
        services.kill_all()


@pytest.mark.parametrize(
    "options",
    [
        {"url": "shop.example"},
        {"url": "https://me:pw@shop.example"},
        {"url": None},
        {"headers": {"A": "b\nc"}},
        {"headers": "token"},
    ],
)
def test_a_bad_address_or_header_is_refused_and_not_quoted(options):
    with pytest.raises(PlanbusError, match='A2A agent "shop"') as raised:
        App().a2a("shop", **{"url": "https://shop.example"} | options)
    assert "pw" not in str(raised.value)
