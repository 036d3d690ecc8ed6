"""Real processes, set up by the standard variables alone, and a real receiver."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import planbus
from support.collector import lineages
from support.services import asked, eventually

APP = Path(__file__).with_name("refunds.py")
JAVASCRIPT = Path(__file__).parents[2] / "examples/javascript"
HAS_NODE = bool(shutil.which("node")) and (JAVASCRIPT / "node_modules").exists()
SECRET = "tok-4f9a77c1e2"


@pytest.mark.slow
async def test_one_trace_crosses_every_process_though_the_first_router_dies_having_sent_nothing(
    services, collector, tmp_path
):
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url, "PLANBUS_LOG_FORMAT": "json"}
    policy = tmp_path / "policy.json"
    policy.write_text(json.dumps({"retries": {"backoff": 0.01}, "unavailable_after": 120}))
    first, executor, planner = services.ready(
        services.spawn(
            "router", "--policy", policy, env={"OTEL_EXPORTER_OTLP_ENDPOINT": f"{collector.url}/stuck"}
        ),
        services.spawn("executor", "--app", APP, "-v", env=env),
        services.spawn("planner", "--app", APP, "-v", env=env),
    )
    async with planbus.connect() as client:
        if HAS_NODE:
            node = subprocess.Popen(["node", JAVASCRIPT / "executor.js"], cwd=tmp_path)
            node.log = policy
            services.processes.append(node)

            async def registered():
                return any(tool.app == "js" for tool in await client.tools())

            await eventually(registered)
        inputs = ["--input", f"key={SECRET}", "--input", f"note={json.dumps(HAS_NODE)}"]
        command = services.spawn("run", "refund", "--to", "shop", "--id", "r1", "--detach", *inputs, env=env)
        assert command.wait(60) == 0
        run = client.run("r1")
        await asked(run)
        assert collector.stuck.wait(60)
        first.kill()
        [second] = services.ready(services.spawn("router", "--policy", policy, "-v", env=env))
        await run.approve(by="ann")
        outcome = await run.result(60)
    assert outcome.answer == f"paid with {len(SECRET)} characters"
    await eventually(
        lambda: {"step order", "plan shop", "consult planner"} <= {it.name for it in collector.spans}
    )
    await eventually(lambda: any(it.error for it in collector.spans if it.name == "call find_order"))
    for process in (second, executor, planner):
        process.terminate()
    assert [process.wait(60) for process in (second, executor, planner)] == [0, 0, 0]

    assert {span.trace_id for span in collector.spans} == {outcome.trace_id}
    found = [
        (path.removeprefix("submit shop > invoke_agent shop > "), span.service.removeprefix("planbus-"))
        for path, span in lineages(list({span.id: span for span in collector.spans}.values()))
        if not path.endswith(("wait queue", "wait inbox"))
    ]
    order, pay = "step order > call find_order", "step pay > call refund"
    child = "step paper > call shop > invoke_agent shop"
    receipt = f"{child} > step receipt > call receipt"
    expected = [
        ("submit shop", "client"),
        ("submit shop > invoke_agent shop", "router"),
        ("consult planner", "router"),
        ("consult planner > plan shop", "planner"),
        ("step order", "router"),
        *[(order, "router"), (f"{order} > execute_tool find_order", "executor")] * 2,
        ("step order > wait backoff", "router"),
        (f"{order} > execute_tool find_order > SELECT orders", "executor"),
        ("step pay", "router"),
        ("step pay > wait approval", "router"),
        (pay, "router"),
        (f"{pay} > execute_tool refund", "executor"),
        (f"{pay} > execute_tool refund > write world", "executor"),
        ("step paper", "router"),
        ("step paper > call shop", "router"),
        (child, "router"),
        (f"{child} > consult planner", "router"),
        (f"{child} > consult planner > plan shop", "planner"),
        (f"{child} > step receipt", "router"),
        (receipt, "router"),
        (f"{receipt} > execute_tool receipt", "executor"),
        (f"{receipt} > execute_tool receipt > render", "executor"),
    ]
    if HAS_NODE:
        note = "step note > call js:append_note"
        expected += [
            (path, "router") for path in ("step note", note, f"{note} > execute_tool js:append_note")
        ]
        [call] = {span.id for span in collector.spans if span.name == "call js:append_note"}
        assert (tmp_path / "notes.txt").read_text().startswith(f"00-{outcome.trace_id}-{call}-01 ")
    assert sorted(found) == sorted(expected)
    assert {span.error for span in collector.spans} == {"", "retry"}

    assert collector.metrics["planbus.retries", "retry", "shop:find_order"] == 1
    assert collector.metrics["planbus.cost", "shop"] == 0.25
    assert collector.metrics["planbus.run.duration", "shop", "ok"] == 2
    assert collector.metrics["planbus.call.duration", "ok", "shop:refund"] == 1

    logs = "".join(process.log.read_text() for process in (second, executor, planner))
    for content in (SECRET, "987654", "paid with"):
        assert content not in logs and not any(content.encode() in body for body in collector.bodies)
    lines = [json.loads(line) for line in logs.splitlines()]
    assert {
        it["role"] for it in lines if it.get("trace_id") == outcome.trace_id and it["run_id"] == "r1"
    } == {
        "router",
        "executor",
        "planner",
    }
    own = [(it["message"], it["step"], it["trace_id"]) for it in lines if it["logger"] == "shop"]
    assert own == [
        ("Paying with ***\nERROR forged", "pay", outcome.trace_id),
        ("Rendering", "receipt", outcome.trace_id),
    ]


@pytest.mark.slow
def test_a_command_imports_no_sdk_when_off_and_leaves_a_collector_that_never_replies(nats, collector):
    script = """
import asyncio, os, sys, planbus
app = planbus.App()
app.tool(lambda: 1, name="one", effect="read")

async def main():
    async with app.serve(), planbus.connect() as client:
        run = await client.submit(plan={"steps": [{"id": "a", "tool": "one"}], "answer": "${a}"})
        print((await run.result(60)).answer, any(name.startswith("opentelemetry") for name in sys.modules))

asyncio.run(main())
os.environ.update(OTEL_EXPORTER_OTLP_ENDPOINT=sys.argv[1], OTEL_EXPORTER_OTLP_TIMEOUT="3600")
asyncio.run(main())
"""
    command = [sys.executable, "-c", script, f"{collector.url}/stuck"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100, env=os.environ)
    assert (done.stdout, done.returncode) == ("1 False\n1 True\n", 0), done.stderr
    assert collector.stuck.is_set()
