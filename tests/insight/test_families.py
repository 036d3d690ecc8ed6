"""Child runs, fills and forks."""

from types import SimpleNamespace

import pytest

from insight.logs import assert_sound, drawn, explain_text, explained, timeline_of
from planbus import Answer, App, Context, GiveUp, Plan, Step, ToolError
from planbus.testing import TimedOut, simulate
from planbus_schemas.messages import Fork, Submit
from support.story import Story, step

lead, team = App("lead"), App("team")


@lead.tool(effect="read")
def note(text: str) -> str:
    """Note something."""
    return text


@team.tool(effect="read", timeout=60)
async def fetch(ctx: Context, what: str) -> str:
    """Fetch something."""
    await ctx.spend(usd=0.25)
    if what == "nothing":
        raise ToolError("there is nothing to fetch")
    return what


@team.tool
def ship() -> None:
    """Ship it."""


@team.planner
def delegate(state):
    if state.failures:
        return GiveUp("I cannot fetch it")
    if state.results:
        return Answer("done")
    if state.goal == "ship":
        return Plan([Step("send", "ship")])
    return Plan([Step("get", "fetch", {"what": state.goal})])


def family(simulation):
    """The run, and then its children, in the form of stories."""
    runs = [SimpleNamespace(run=bench.run, bench=bench) for bench in simulation._harness.runs.values()]
    assert_sound(timeline_of(runs[0].bench.records), explained(*runs))
    return runs


def job(goal, **options):
    return simulate(lead, plan=Plan([Step("job", app="team", goal=goal)], answer=1), apps=[team], **options)


def test_a_failure_is_followed_into_the_child_run_and_past_its_planner():
    parent, child = family(job("nothing"))
    found = explained(parent, child)
    assert (found.error.code, found.error.layer) == ("child_failed", "planner")
    assert (found.failure.layer, found.failure.cause) == ("executor", "tool_error")
    assert (found.failure.run_id, found.failure.step) == (child.run.id, "get")


def test_a_child_that_cannot_be_read_is_blamed_as_its_parent_recorded_it():
    parent, _ = family(job("nothing"))
    assert (explained(parent).failure.layer, explained(parent).failure.cause) == ("planner", "child_failed")


def test_a_childs_time_and_cost_are_counted_once_and_its_rows_are_nested():
    parent, child = family(job("tea", stubs={"team:fetch": (TimedOut(took_effect=True), "tea")}))
    found = explained(parent, child)
    assert (found.delay.cause, found.delay.run_id) == ("failing_tool", child.run.id)
    assert found.layers["executor"] == pytest.approx(found.seconds)
    parent, child = family(job("tea"))
    cost = explained(parent, child).cost
    assert cost.total.usd == cost.steps["job"].usd == cost.children[child.run.id].usd == 0.25
    rows = [line[2:] for line in drawn(parent, child).splitlines()]
    assert rows[2].startswith("job: app team") and child.run.id in rows[2] + rows[3]
    assert any(row.startswith("  get: fetch") for row in rows[3:])


def test_a_childs_question_is_a_persons_time():
    with job("ship") as run:
        run.advance(3600)
        assert explained(*family(run)).delay.layer == "person"
        run.approve()
        assert explained(*family(run)).layers["person"] == 3600


def test_a_fill_has_its_span_and_its_failure_is_the_planners():
    plan = Plan([Step("say", "note", fill=["text"], why="greet")], answer=1)
    (run,) = family(simulate(lead, plan=plan, fills={"say": {"text": "hi"}}))
    assert [span.kind for span in timeline_of(run.bench.records).spans.values()] == [
        "run",
        "step",
        "fill",
        "attempt",
    ]
    assert 'say: filled {"text": "hi"}' in explain_text(run)
    (run,) = family(simulate(lead, plan=plan, fills={"say": {"text": 7}}))
    found = explained(run)
    assert (found.failure.layer, found.failure.cause) == ("planner", "fill_failed")
    assert (found.delay.layer, found.delay.cause) == ("planner", "slow_fill")


def test_a_fork_shows_what_it_reused():
    source = Story(step("a"), step("b", after=["a"]))
    source.returns("a")
    source.fails("b")
    bench = source.bench.for_run("again")
    bench.deliver([("client", Submit(fork=Fork(source.run.id)))])
    fork = SimpleNamespace(run=bench.run, bench=bench)
    outcomes = {span.name: span.outcome for span in timeline_of(bench.records).children["run"]}
    assert outcomes == {"a": "reused", "b": None}
    assert "forked from run simulated" in explain_text(fork)
