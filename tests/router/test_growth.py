"""A step costs the same in a long run as in a short one. Work is counted in lines of Python, never timed."""

import copy
import pickle
import sys
import threading
from contextlib import contextmanager

import msgspec
import pytest

from planbus import Answer, App, Plan, Step
from planbus.runs.progress import Progress
from planbus.runs.views import state_of
from planbus.testing import simulate
from support.story import Story, step


def adding():
    app = App()

    @app.tool(effect="read")
    async def add(n: int) -> int:
        return n + 1

    return app


def links(numbers):
    return [Step(f"s{i}", "add", {"n": f"${{s{i - 1}}}" if i else 0}) for i in numbers]


def chain(steps):
    return simulate(adding(), plan=Plan(links(range(steps)), answer=f"${{s{steps - 1}}}")).answer


def fan_out(steps):
    plan = Plan([Step("each", "add", {"n": "${item}"}, for_each="${input.all}")], answer="${each}")
    return simulate(adding(), plan=plan, input={"all": list(range(steps))}).answer[-1]


def revised(steps):
    app = adding()

    @app.planner
    async def next_two(state):
        done = len(state.results)
        return Plan(links([done, done + 1])) if done < steps else Answer(state.results[f"s{done - 1}"])

    return simulate(app, "count", policy={"limits": {"replans": steps}}).answer


@contextmanager
def counting_lines():
    lines = [0]

    def count(*_):
        lines[0] += 1
        return count

    before = sys.gettrace(), threading.gettrace()
    threading.settrace(count)
    sys.settrace(count)
    try:
        yield lines
    finally:
        sys.settrace(before[0])
        threading.settrace(before[1])


@pytest.mark.slow
@pytest.mark.parametrize("shape", [chain, fan_out, revised])
def test_the_work_for_a_step_does_not_grow_with_its_run(shape):
    def lines(steps):
        with counting_lines() as counted:
            assert shape(steps) == steps
        return counted[0]

    shape(2)
    short, middle, long = map(lines, (10, 60, 300))
    # Differences leave out what a run costs whatever its length.
    assert (long - middle) / 240 < 1.05 * (middle - short) / 50


def test_a_planner_that_leaves_earlier_steps_alone_pays_for_no_copy_of_them(monkeypatch):
    monkeypatch.setattr("planbus.runs.progress._decode_steps", lambda _: pytest.fail("they were copied"))
    assert revised(6) == 6


@pytest.fixture
def story():
    story = Story(step("a", args={"to": ["ann"]}), planner=True)
    story.returns("a", {"rows": [2, 1]})
    story.plans(step("b"))
    story.returns("b", 7)
    return story


def extended(steps):
    mine = []
    mine += steps
    return mine


def sort_key(steps):
    seen = []
    steps.sort(key=seen.append)
    return seen


WAYS = {
    "itself": lambda steps: steps,
    "list": list,
    "tuple": tuple,
    "slice": lambda steps: steps[:],
    "reversed": lambda steps: [*reversed(steps)],
    "left": lambda steps: steps + [],  # noqa: RUF005
    "right": lambda steps: [] + steps,  # noqa: RUF005
    "times": lambda steps: steps * 1,
    "method": lambda steps: steps.copy(),
    "pop": lambda steps: [steps.pop()],
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda steps: pickle.loads(pickle.dumps(steps)),
    "extend": extended,
    "sort": sort_key,
}


@pytest.mark.parametrize("way", WAYS)
def test_a_planners_edits_reach_neither_the_run_nor_its_next_state(story, way):
    progress, before = Progress(), msgspec.json.encode(story.state)
    state = state_of(story.run, story.environment.pools, progress)
    assert state.earlier == [Step("a", "read", {"to": ["ann"]})]
    WAYS[way](state.earlier)[0].args["to"].append("bob")
    state.results["a"]["rows"].sort()
    del state.results["b"], state.statuses["b"]
    assert msgspec.json.encode(state_of(story.run, story.environment.pools, progress)) == before


def test_a_planner_keeps_its_edits_of_earlier_steps(story):
    earlier, own = story.state.earlier, Step("own")
    earlier.append(own)
    earlier[0].why = "edited"
    assert (earlier[0].why, earlier[1] is own) == ("edited", True)
