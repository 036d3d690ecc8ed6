"""The scoring behind the published comparison can tell right from wrong."""

import importlib
from pathlib import Path

import pytest

from planbus_schemas.events import PlanAccepted
from planbus_schemas.plans import Step

TRUTH = [{"area": {"side": [5.0], "unit": ["", "sq m"]}}, {"area": {"side": [[1, 2]]}}]
FIRST, SECOND = ("area", {"side": 5}), ("area", {"side": [1, 2]})


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks" / "model")
    return importlib.import_module


@pytest.mark.parametrize(
    ("kind", "truth", "ending", "answer", "calls", "right"),
    [
        ("arithmetic", 1500.0, "succeeded", "After 3 days it is 1,500.", [], True),
        ("arithmetic", 1 / 3, "succeeded", 0.33333, [], True),
        ("arithmetic", 1500.0, "succeeded", -1500, [], False),
        ("arithmetic", 0.0, "gave_up", None, [], False),
        ("irrelevance", [], "gave_up", None, [], True),
        ("irrelevance", [], "gave_up", None, [FIRST], False),
        ("irrelevance", [], "invalid_plan", None, [], False),
        ("multiple", TRUTH, "succeeded", None, [SECOND, FIRST, FIRST], True),
        ("multiple", TRUTH, "succeeded", None, [SECOND, ("area", {"side": 5, "unit": "Sq. M"})], True),
        ("multiple", TRUTH, "succeeded", None, [SECOND, ("area", {"side": 5, "unit": "feet"})], False),
        ("multiple", TRUTH, "succeeded", None, [SECOND, ("area", {"side": 5, "more": 1})], False),
        ("multiple", TRUTH, "succeeded", None, [SECOND, ("area", {})], False),
        ("multiple", TRUTH, "succeeded", None, [FIRST], False),
    ],
)
def test_what_counts_as_right(script, kind, truth, ending, answer, calls, right):
    assert script("cases").Case(kind, 1, "", [], truth).is_right(ending, answer, calls) is right


def test_a_call_with_bad_arguments_or_from_no_accepted_plan_is_counted(script):
    cases, invalid_calls_among = script("cases"), script("compare").invalid_calls_among
    case = cases.Case("arithmetic", 1, "", [cases.Tool("add", "", cases.TWO_NUMBERS)], 3)
    events = [PlanAccepted(version=1, steps=[Step("sum", "add", {"a": 1, "b": "${other}"})])]
    assert invalid_calls_among([("add", {"a": 1, "b": 2})], case, events) == 0
    assert invalid_calls_among([("add", {"a": 1, "b": "2"}), ("add", {"a": 9, "b": 2})], case, events) == 2
    assert invalid_calls_among([("add", {"a": 1, "b": 2})], case, []) == 1
