"""Questions and delays, which hold no worker and outlive every process."""

import pytest

import planbus
from support.servers import Server
from support.services import Services, asked, events, eventually, plan, step


@pytest.mark.slow
async def test_once_and_two_questions_survive_a_restart_of_everything(tmp_path, monkeypatch):
    server, services = Server(tmp_path), Services(tmp_path)
    monkeypatch.setenv("NATS_URL", server.url)
    try:
        _, executor = services.start(flags=["--concurrency", 1])
        async with planbus.connect() as client:
            run = await client.submit(plan=plan(step("a", "interview", name="a"), answer="${a}"))
            [first] = await asked(run)
            # The tool's only slot is free while the first run waits.
            other = await client.submit(plan=plan(step("b", "interview", name="b")))
            await asked(other)
            await run.answer(first, "one")
            [second] = await asked(run)
            later = await client.submit(plan=plan({**step("d", "read", name="d"), "delay": 1}, answer="${d}"))
            await eventually(lambda: events(later, "step_delayed"))
            services.kill_all()
            server.kill()
            server.start()
            services.start()
            await run.answer(second, "two")
            assert (await run.result(30)).answer == [f"ticket-{executor.pid}", "one", "two"]
            assert (await later.result(30)).answer == "d"
        assert len(services.entries("effect", name="a")) == 1
    finally:
        services.kill_all()
        server.kill()


@pytest.mark.slow
async def test_each_answer_wakes_only_its_own_step(services, client):
    services.start()
    run = await client.submit(
        plan=plan(*(step(n, "one_question", name=n) for n in "abc"), answer="${a}${b}${c}")
    )
    questions = sorted(await asked(run, 3), key=lambda question: question.step, reverse=True)
    for done, question in enumerate(questions, 1):
        with pytest.raises(planbus.PlanbusError, match="does not fit"):
            await run.answer(question, 7)
        await run.answer(question, question.step.upper())
        await eventually(lambda n=done: _succeeded(run, n))
        assert [entry["name"] for entry in services.entries("start")][3:] == list("cba"[:done])
    assert (await run.result(30)).answer == "ABC"


async def _succeeded(run, count):
    return len(await events(run, "step_succeeded")) == count


@pytest.mark.parametrize(("effect", "code"), [("write", None), ("irreversible", "tool_changed")])
@pytest.mark.slow
async def test_an_approval_after_a_deploy_goes_on_or_says_that_the_tool_changed(
    services, client, effect, code
):
    policy = {"rules": [{"tool": "wire", "review": "ask"}]}
    _, old = services.start(policy=policy, env={"WIRE_EFFECT": "write"})
    run = await client.submit(plan=plan(step("a", "wire", name="a")))
    await asked(run)
    old.terminate()
    old.wait(30)
    services.start(routers=0, env={"WIRE_EFFECT": effect})
    await run.approve()
    error = (await run.result(30)).error
    assert (error and error.code) == code
    assert len(services.entries("start")) == (0 if code else 1)


@pytest.mark.slow
async def test_neither_a_denial_nor_the_text_false_has_an_effect(services, client):
    services.start()
    run = await client.submit(plan=plan(step("a", "wire", name="a")))
    [question] = await asked(run)
    with pytest.raises(planbus.PlanbusError, match="is an approval"):
        await run.answer(question, "false")
    bus = client._bus
    for number, payload in enumerate(
        (
            b'{"kind":"verdict","question":"q1","approved":"false","by":"x"}',
            b'{"kind":"reply","question":"q1","value":true,"by":"x"}',
        )
    ):
        raw = b'{"v":1,"id":"x","from":"client","to":"router","type":"result","trace_id":"t",'
        raw += b'"run_id":"%s","payload":%s}'
        await bus.js.store(
            bus.inbox.subject(("approval", "answer")[number], "client", run.id),
            raw % (run.id.encode(), payload),
        )
    await eventually(run._run.waits_for_person)
    await run.deny(by="auditor", reason="not today")
    error = (await run.result(30)).error
    assert (error.code, error.layer) == ("denied", "router") and "auditor: not today" in error.message
    with pytest.raises(planbus.PlanbusError, match="already denied by auditor"):
        await run.approve(question)
    assert services.entries() == []


@pytest.mark.slow
async def test_approving_twice_across_a_planner_error_and_a_restart_has_one_effect(
    services, client, tmp_path
):
    setup = {
        "planners": 1,
        "env": {"WITH_PLANNER": "1"},
        "policy": {"retries": {"attempts": 100, "max_backoff": 0.2}},
    }
    services.start(**setup)
    (broken := tmp_path / "planner-is-broken").touch()
    run = await client.submit("pay")
    [question] = await asked(run)
    await run.approve(question, by="first")
    await eventually(lambda: events(run, "consult_failed"))
    services.kill_all()
    broken.unlink()
    services.start(**setup)
    await client.run(run.id).approve(question, by="second")
    assert (await run.result(30)).answer == "pay"
    assert [(closed.how, closed.by) for closed in await events(run, "question_closed")] == [
        ("approved", "first")
    ]
    assert len(services.entries("start")) == 1


@pytest.mark.slow
async def test_an_agent_approves_pending_and_new_questions_through_the_client(services, client):
    services.start()
    runs = [await client.submit(plan=plan(step("a", "wire", name="early")))]
    await asked(runs[0])
    async with planbus.connect() as agent:
        questions = agent.questions()
        for name in ("early", "late"):
            question = await anext(questions)
            assert question.args == {"name": name, "seconds": 0, "gated": False}
            await agent.run(question.run_id).approve(question, by="approver-bot")
            if name == "early":
                runs.append(await client.submit(plan=plan(step("a", "wire", name="late"))))
        await questions.aclose()
    for run in runs:
        assert (await run.result(30)).status == "succeeded"
        assert [closed.by for closed in await events(run, "question_closed")] == ["approver-bot"]


@pytest.mark.slow
@pytest.mark.parametrize("tool", ["charge", "read"])
async def test_cancel_starts_nothing_new_and_says_what_still_runs(services, client, tool):
    services.start(flags=["--concurrency", 1])
    run = await client.submit(
        plan=plan(
            step("running", tool, name="running", gated=True),
            step("queued", tool, name="queued"),
            step("parked", "wire", name="parked"),
            step("next", "add", after=["running"], a=1),
        )
    )
    await eventually(lambda: services.entries("start"))
    call = (await events(run, "dispatched"))[0]
    await eventually(lambda: client._bus.claims.find(call.pool, run.id, call.call))
    await run.cancel()
    assert (await run.result(30)).status == "cancelled"
    report = await run.status()
    statuses = {key: each.status for key, each in report.steps.items()}
    assert statuses == {
        "running": "running",
        "queued": "cancelled",
        "parked": "cancelled",
        "next": "cancelled",
    }
    assert report.questions == []
    services.open_gate("running")
    await eventually(lambda: _succeeded(run, 1))
    # The one slot has now been past the withdrawn call, since it serves in order.
    await (await client.submit(plan=plan(step("probe", tool, name="probe")))).result(30)
    assert [entry["name"] for entry in services.entries("start")] == ["running", "probe"]
    assert (await run.status()).status == "cancelled"


@pytest.mark.slow
async def test_a_timed_out_call_is_unknown_until_its_thread_returns(services, client):
    services.start()
    run = await client.submit(plan=plan(step("a", "hasty", name="a", gated=True), answer="${a}"))
    [question] = await asked(run)
    assert question.kind == "unknown_outcome" and "still running" in question.text
    services.open_gate("a")
    assert (await run.result(30)).answer == "a"
    assert len(services.entries("start")) == 1
