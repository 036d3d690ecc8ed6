"""A hostile plan fails its own run, and says why."""

from typing import Any

import pytest

from planbus import App
from planbus.router.core import plan_acceptance
from planbus.testing import simulate
from support.hostile import HOSTILE
from support.story import Story, step

app = App()
FAN_OUT = HOSTILE["any_of"].plan["steps"][0]["expect"]
LARGE = (
    "long_chain",
    "many_schemas",
    "enum",
    "contains",
    "typos",
    "long_typos",
    "malformed",
    "one_typo_often",
    "just_affordable",
)


@app.tool(effect="read")
def echo(x: Any = None) -> Any:
    return x


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in LARGE)) for name in HOSTILE]
)
def test_a_hostile_plan_fails_with_its_cause(name):
    plan, code, cause = HOSTILE[name]
    error = simulate(app, plan=plan).error
    assert error.code == code
    assert cause in error.message


@pytest.fixture
def stored(monkeypatch):
    """A run that a router accepted before there were bounds."""
    with monkeypatch.context() as patch:
        patch.setattr(plan_acceptance, "validate", lambda plan, setting: [])
        return Story(step("a", expect=FAN_OUT))


def test_a_stored_run_with_such_a_schema_fails_at_its_result(stored):
    stored.returns("a", "hi")
    assert stored.report.error.code == "contradiction"
    assert "would apply to one value" in stored.report.error.message


def test_a_stored_run_with_such_a_schema_can_be_cancelled(stored):
    stored.cancel()
    stored.returns("a", "hi")
    assert stored.report.status == "cancelled"


@pytest.mark.parametrize("review", ["allow", "deny"])
def test_a_stored_rule_that_is_too_costly_refuses_its_calls(review):
    s = Story(step("a", "write"), policy={"rules": [{"args": FAN_OUT, "review": review}]})
    assert (s.sent, s.report.error.code) == ([], "denied")
    assert "would apply to one value" in s.report.error.message


def assuming(schemas):
    steps = [step(f"s{n}", "echo", assumes={"seats": schema}) for n, schema in enumerate(schemas)]
    return simulate(app, plan={"steps": steps}, facts={"seats": list(range(50_000))})


def test_many_steps_that_assume_the_same_of_a_large_fact_are_one_check():
    assert assuming([{"items": {"minimum": 0}}] * 300).error is None


@pytest.mark.slow
def test_the_checks_of_one_fact_read_share_a_budget():
    error = assuming([{"items": {"minimum": -n}} for n in range(300)]).error
    assert error.code == "contradiction"
    assert "cannot be checked" in error.message
