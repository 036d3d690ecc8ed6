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
    ("kind", "truth", "ending", "calls", "right"),
    [
        ("irrelevance", [], "gave_up", [], True),
        ("irrelevance", [], "gave_up", [FIRST], False),
        ("irrelevance", [], "invalid_plan", [], False),
        ("multiple", TRUTH, "succeeded", [SECOND, FIRST, FIRST], True),
        ("multiple", TRUTH, "succeeded", [SECOND, ("area", {"side": 5, "unit": "Sq. M"})], True),
        ("multiple", TRUTH, "succeeded", [SECOND, ("area", {"side": 5, "unit": "feet"})], False),
        ("multiple", TRUTH, "succeeded", [SECOND, ("area", {"side": 5, "more": 1})], False),
        ("multiple", TRUTH, "succeeded", [SECOND, ("area", {})], False),
        ("multiple", TRUTH, "succeeded", [FIRST], False),
    ],
)
def test_what_counts_as_right(script, kind, truth, ending, calls, right):
    assert script("cases").Case(kind, 1, "", [], truth).is_right(ending, calls) is right


def test_a_dependent_step_is_right_only_with_the_value_that_its_source_gave(script):
    nestful = script("nestful")
    specs = [
        {"name": "find", "description": "", "arguments": {"city": {}}, "output_parameters": {"hotel": {}}},
        {"name": "book", "description": "", "arguments": {"name": {}}, "output_parameters": {}},
    ]
    tools = {spec["name"]: nestful.tool_of(spec) for spec in specs}
    solution = [
        {"name": "find", "label": "var1", "arguments": {"city": "Oslo"}},
        {"name": "book", "label": "var2", "arguments": {"name": "$var1.hotel$"}},
    ]
    case = nestful.DependentCase("sgd", 1, "", list(tools.values()), nestful.links_of(solution, tools))
    find, guess = ("find", {"city": "Oslo"}), ("book", {"name": "Grand"})
    book = ("book", {"name": tools["find"].work()["hotel"]})
    tried = [find, book], [find, guess], [find, guess, book], [book]
    assert [case.is_right("succeeded", calls) for calls in tried] == [True, False, False, False]
    assert nestful.links_of(solution[::-1], tools) is None


def test_a_call_with_bad_arguments_or_from_no_accepted_plan_is_counted(script):
    cases, invalid_calls_among = script("cases"), script("compare").invalid_calls_among
    numbers = {"additionalProperties": {"type": "number"}}
    case = cases.Case("multiple", 1, "", [cases.Tool("add", "", numbers)], [])
    events = [PlanAccepted(version=1, steps=[Step("sum", "add", {"a": 1, "b": "${other}"})])]
    assert invalid_calls_among([("add", {"a": 1, "b": 2})], case, events) == 0
    assert invalid_calls_among([("add", {"a": 1, "b": "2"}), ("add", {"a": 9, "b": 2})], case, events) == 2
    assert invalid_calls_among([("add", {"a": 1, "b": 2})], case, []) == 1
