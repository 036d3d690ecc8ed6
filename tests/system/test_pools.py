"""Pools of separate processes: joining them, sharing their work, and limits that span them."""

import itertools
import json
import operator
import re
import time
from pathlib import Path

import pytest

from support.services import eventually, plan, step

NESTFUL = Path(__file__).parents[3] / "shared/data/nestful-v2/plans.jsonl"
ARITHMETIC = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
}


@pytest.mark.slow
async def test_a_tool_in_a_new_executor_is_usable_at_once_by_a_planner_that_never_saw_it(
    services, client, tmp_path
):
    (planner := tmp_path / "planner.py").write_text(
        "from planbus import *\n"
        "app = App()\n"
        "@app.planner\n"
        "def plan(state):\n"
        "    fits = [name for name, tool in state.tools.items() if state.goal in tool.description]\n"
        "    return Plan([Step('a', fits[0])], answer='${a}') if fits else GiveUp('no tool fits')\n"
    )
    (newcomer := tmp_path / "newcomer.py").write_text(
        "from planbus import App\n"
        "app = App()\n"
        "@app.tool(effect='read', name='sky.today-now')\n"
        "def sky() -> str:\n"
        "    'Tell the weather.'\n"
        "    return 'clear'\n"
    )
    services.start(executors=0, planners=1, app=planner)
    assert (await (await client.submit("weather")).result(30)).error.code == "gave_up"
    services.start(routers=0, app=newcomer)
    assert (await (await client.submit("weather")).result(30)).answer == "clear"


@pytest.mark.slow
async def test_services_may_start_in_any_order_after_the_run_is_submitted(services, client):
    run = await client.submit(plan=plan(step("a", "add", a=1), answer="${a}"))
    assert (await run.status()).status == "planning"
    assert [summary.run_id for summary in await client.runs()] == [run.id]
    services.start(routers=0)
    services.start(executors=0)
    assert (await run.result(30)).answer == 2


@pytest.mark.slow
async def test_a_fast_branch_does_not_wait_for_a_slow_one_and_the_join_runs_once(services, client):
    services.start(executors=2)
    run = await client.submit(
        plan=plan(
            step("slow", "read", name="slow", gated=True),
            step("fast1", "read", name="fast1"),
            step("fast2", "read", after=["fast1"], name="fast2"),
            step("join", "charge", name="${slow}+${fast2}"),
            answer="${join}",
        )
    )
    await eventually(lambda: services.entries("end", name="fast2"))
    assert not services.entries("end", name="slow")
    services.open_gate("slow")
    assert (await run.result(30)).answer == "slow+fast2"
    assert len(services.entries("start", name="slow+fast2")) == 1


def most_at_once(entries):
    return max(itertools.accumulate(1 if entry["event"] == "start" else -1 for entry in entries))


@pytest.mark.slow
async def test_an_executor_takes_no_more_than_its_concurrency_and_leaves_the_rest_to_others(services, client):
    services.start(flags=["--concurrency", 2])
    names = [f"n{i}" for i in range(8)]
    run = await client.submit(
        plan=plan(step("a", "read", for_each=names, name="${item}", gated=True), answer="${a}")
    )
    await eventually(lambda: len(services.entries("start")) == 2)
    # A saturated tool delays no other.
    assert (
        await (await client.submit(plan=plan(step("b", "add", a=1), answer="${b}"))).result(30)
    ).answer == 2
    services.start(routers=0, flags=["--concurrency", 3])
    await eventually(lambda: len(services.entries("start")) == 5)
    for name in names:
        services.open_gate(name)
    assert (await run.result(30)).answer == names
    pids = sorted({entry["pid"] for entry in services.entries()})
    assert sorted(most_at_once(services.entries(pid=pid)) for pid in pids) == [2, 3]


@pytest.mark.slow
async def test_a_concurrency_limit_holds_across_executors_routers_and_runs(services, client):
    services.start(routers=2, executors=3, policy={"rules": [{"tool": "read", "concurrency": 2}]})
    each = plan(step("a", "read", for_each=list("abcd"), name="${item}", seconds=0.1))
    for run in [await client.submit(plan=each) for _ in range(4)]:
        assert (await run.result(30)).status == "succeeded"
    assert len(services.entries("end")) == 16
    assert most_at_once(services.entries()) == 2


@pytest.mark.slow
async def test_a_rate_holds_across_three_executors_and_a_back_off_holds_no_slot(services, client):
    services.start(executors=3, policy={"rules": [{"tool": "api", "rate": 5}]}, flags=["--concurrency", 1])
    # As many are told to back off as there are slots, so the rest could not run if they kept them.
    items = [{"name": f"n{i}", "busy_for": 3 if i < 3 else 0} for i in range(12)]
    began = time.time()
    run = await client.submit(
        plan=plan(step("a", "api", for_each=items, name="${item.name}", busy_for="${item.busy_for}"))
    )
    assert (await run.result(30)).status == "succeeded"
    starts = services.entries("start")
    assert len(starts) == 15 and len({entry["pid"] for entry in starts}) == 3
    # Lower bounds only, which a busy machine cannot break.
    assert all(at >= began + 0.2 * n - 0.01 for n, at in enumerate(sorted(entry["at"] for entry in starts)))
    retried = []
    for name in ("n0", "n1", "n2"):
        first, second = services.entries("start", name=name)
        assert second["at"] - first["at"] >= 3
        retried.append(second["at"])
    assert services.entries("start", name="n3")[0]["at"] < min(retried)


@pytest.mark.slow
async def test_a_tool_that_nobody_serves_in_time_is_unavailable_and_never_runs_later(services, client):
    _, executor = services.start(policy={"unavailable_after": 0.5})
    executor.terminate()
    executor.wait(30)
    error = (await (await client.submit(plan=plan(step("a", "charge", name="a")))).result(30)).error
    assert (error.code, error.layer) == ("unavailable", "executor")
    services.start(routers=0, flags=["--concurrency", 1])
    await (await client.submit(plan=plan(step("b", "charge", name="b")))).result(30)
    assert [entry["name"] for entry in services.entries("start")] == ["b"]


@pytest.mark.skipif(not NESTFUL.exists(), reason="needs the NESTFUL data (IBM, Apache-2.0)")
@pytest.mark.slow
async def test_the_arithmetic_gold_plans_of_nestful_give_what_direct_evaluation_gives(
    services, client, tmp_path
):
    (app := tmp_path / "arithmetic.py").write_text(
        "from planbus import App\n"
        "app = App()\n"
        + "".join(
            f"@app.tool(effect='read')\n"
            f"def {name}(arg_0: int | float, arg_1: int | float) -> dict[str, int | float]:\n"
            f"    return {{'result': arg_0 {sign} arg_1}}\n"
            for name, sign in zip(ARITHMETIC, "+-*/", strict=True)
        )
    )
    services.start(app=app)
    golds = [json.loads(line)["output"] for line in NESTFUL.read_text().splitlines()]
    golds = [calls for calls in golds if all(call["name"] in ARITHMETIC for call in calls)]
    assert len(golds) == 116
    runs = [await client.submit(plan=_as_plan(calls)) for calls in golds]
    assert [(await run.result(30)).answer for run in runs] == [_evaluate(calls) for calls in golds]


def _label(value):
    return re.fullmatch(r"\$(\w+)\.result\$", value)[1]


def _as_plan(calls):
    steps = [
        step(
            call["label"].lstrip("$"),
            call["name"],
            **{
                k: f"${{{_label(v)}.result}}" if isinstance(v, str) else v
                for k, v in call["arguments"].items()
            },
        )
        for call in calls
    ]
    return plan(*steps, answer=f"${{{steps[-1]['id']}.result}}")


def _evaluate(calls):
    values = {}
    for call in calls:
        pair = [call["arguments"][name] for name in ("arg_0", "arg_1")]
        result = ARITHMETIC[call["name"]](*(values[_label(v)] if isinstance(v, str) else v for v in pair))
        values[call["label"].lstrip("$")] = result
    return result
