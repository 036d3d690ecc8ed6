"""Routers share every run, so none may be a way round another's policy or a command's grant."""

import json
import os
import subprocess
import sys

import pytest

from planbus import App
from support.services import APP, asked, eventually, plan, step

DENY = {"rules": [{"tool": "charge", "review": "deny"}]}


def sending_app():
    app = App()

    @app.tool
    def send() -> str:
        return "sent"

    return app


@pytest.mark.slow
async def test_a_router_with_no_policy_applies_that_of_the_router_beside_it(services, client):
    services.start(policy=DENY)
    services.start(executors=0)
    runs = [await client.submit(plan=plan(step("a", "charge", name="a"))) for _ in range(40)]
    assert {(await run.result(30)).error.code for run in runs} == {"denied"}
    services.processes[0].kill()
    assert (
        await (await client.submit(plan=plan(step("a", "charge", name="a")))).result(30)
    ).error.code == "denied"


async def test_the_policy_of_a_program_ends_with_it(client):
    async with sending_app().serve(policy={"rules": [{"review": "allow"}]}):
        assert (await (await client.submit(plan=plan(step("a", "send")))).result(30)).status == "succeeded"
    async with sending_app().serve():
        [question] = await asked(await client.submit(plan=plan(step("a", "send"))))
    assert question.kind == "approval"


@pytest.mark.slow
async def test_a_guest_takes_over_under_the_same_policy_when_the_router_service_stops(services, client):
    [router] = services.start(executors=0, policy={"rules": [{"tool": "send", "review": "deny"}]})
    async with sending_app().serve():
        router.kill()
        assert (await (await client.submit(plan=plan(step("a", "send")))).result(30)).error.code == "denied"


@pytest.mark.slow
async def test_a_run_keeps_its_grant_whichever_process_continues_it(services, client, tmp_path):
    steps = [step("a", "wire", name="allowed"), step("b", "charge", after=["a"], name="forbidden")]
    (tmp_path / "plan.json").write_text(json.dumps(plan(*steps)))
    (tmp_path / "grant.json").write_text(json.dumps({"tools": {"wire": {}}}))
    flags = ["--app", APP, "--plan", "plan.json", "--grant", "grant.json", "--id", "r"]
    env = os.environ | {"LEDGER": str(services.folder)}
    assert subprocess.run([sys.executable, "-m", "planbus", "run", *flags], cwd=tmp_path).returncode == 3
    await client.run("r").approve()
    assert (
        subprocess.run([sys.executable, "-m", "planbus", "wait", "r", "--app", APP], env=env).returncode == 1
    )
    assert (await client.run("r").result(30)).error.code == "not_granted"
    assert [entry["name"] for entry in services.entries("start")] == ["allowed"]


@pytest.mark.slow
async def test_calls_that_wait_for_a_slow_rate_hold_up_no_call_outside_it(services, client):
    rules = [{"tool": "api", "principal": {"tier": "free"}, "rate": 0.001}]
    services.start(policy={"rules": rules}, flags=["--concurrency", 2])
    many = plan(step("a", "api", for_each=list("abcdef"), name="${item}"))
    await client.submit(plan=many, principal={"tier": "free"})
    await eventually(services.entries)
    assert (
        await (await client.submit(plan=plan(step("a", "api", name="paid")))).result(30)
    ).status == "succeeded"
    assert len(services.entries()) == 2
