import math
import sys
from datetime import date

import pytest

from planbus import Answer, App, Ask, Continue, GiveUp, Plan, State, Step
from planbus.hosting.app import definition_of
from planbus.planner.consultation import consult_checks, consult_planner
from support.calls import serving

PLAN = Plan(steps=[Step(id="a", tool="t")])


async def reply_to(planner):
    app = App()
    app.planner(planner)
    return await consult_planner(definition_of(app), "r", State())


async def verdict_of(check):
    app = App()
    app.check(check)
    return await consult_checks(definition_of(app), "r", PLAN, State(goal="g"))


@pytest.mark.parametrize(
    ("intent", "sent"),
    [
        (Answer(date(2026, 1, 2)), Answer("2026-01-02")),
        (GiveUp(ValueError("no way")), GiveUp("no way")),
        (Ask("which?"), Ask("which?")),
        (Continue(), Continue()),
    ],
)
async def test_an_intent_goes_out_as_json(intent, sent):
    assert (await reply_to(lambda state: intent)).intent == sent


@pytest.mark.parametrize(
    ("intent", "words"),
    [
        (None, "is no Plan"),
        ({"steps": []}, "is no Plan"),
        (Continue, "is no Plan"),
        (Answer(math.nan), "the answer is not JSON"),
        (Answer(1, based_on="a"), "based_on"),
        (Ask(5), "text"),
        (Ask("\ud800"), "surrogate"),
        (Ask("which?", schema=int), "cannot be used"),
    ],
)
async def test_a_reply_that_is_no_intent_is_explained(intent, words):
    assert words in (await reply_to(lambda state: intent)).message


@pytest.mark.parametrize(
    ("planner", "words"), [(lambda state: next(iter([])), "StopIteration"), (sys.exit, "SystemExit")]
)
async def test_a_planner_that_raises_anything_fails_its_run(nats, planner, words):
    app = App()
    app.planner(planner)
    async with serving(app) as client:
        error = (await (await client.submit("go")).result(60)).error
    assert error.code == "planner_error"
    assert words in error.message


def refuse(plan):
    raise ValueError("too dear")


@pytest.mark.parametrize(
    ("check", "reasons"),
    [
        (lambda plan: None, []),
        (lambda plan: True, []),
        (lambda plan: [], []),
        (lambda plan: "too dear", ["too dear"]),
        (lambda plan: ["a", None, "b"], ["a", "b"]),
        (lambda plan: False, ["it returned False"]),
        (refuse, ["too dear"]),
        (lambda plan, state: state.goal, ["g"]),
        (lambda plan, state=None: state.goal, ["g"]),
        (lambda plan, most=5: len(plan.steps) <= most, []),
    ],
)
async def test_a_check_accepts_or_gives_reasons(check, reasons):
    objections = (await verdict_of(check)).objections
    assert objections == [f"{check.__name__} rejects the plan: {reason}" for reason in reasons]


@pytest.mark.parametrize(
    ("check", "words"),
    [(lambda plan: plan.nope, "AttributeError"), (lambda plan: plan, "Return None"), (lambda plan: 0, "0")],
)
async def test_a_broken_check_never_passes_a_plan(check, words):
    assert words in (await verdict_of(check)).message
