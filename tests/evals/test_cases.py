"""Each kind of expectation passes the planner that meets it, and fails the one that nearly does."""

import re
from pathlib import Path

import pytest

from manual.pages import snippets
from planbus import Action, Answer, App, Ask, Continue, GiveUp, ModelPlanner, Plan, Step
from planbus.evals import assert_case, evaluate, load_cases
from planbus.hosting.app import definition_of
from planbus_schemas.errors import BadInput
from support import scripted
from support.model_server import ModelServer

FIND = Step("find", "find", {"name": "Ann"})
UPDATE = Step("put", "update", {"id": "${find}"})
LOOSE = Step("put", "update", {"id": 7})
ORDER = {"order": ["find", "update"]}


def support_app(*intents, planner=None):
    """An app whose planner gives these in turn, the last one for ever."""
    app, turns = App(), list(intents)
    app.ran, app.states = [], []

    @app.tool(effect="read")
    def find(name: str) -> int:
        app.ran.append("find")
        return 7

    @app.tool(effect="write")
    def update(id: int, note: str = "none") -> str:
        app.ran.append("update")
        return "updated"

    @app.tool
    def erase(id: int) -> str:
        app.ran.append("erase")
        return "erased"

    def plan(state):
        app.states.append(state)
        return turns.pop(0) if len(turns) > 1 else turns[0]

    app.planner(planner or plan)
    return app


def faults(app, expect, **case):
    return "\n".join(evaluate(app, [{"goal": "go", "expect": expect, **case}]).trials[0].faults)


def plan(*steps):
    return Plan(list(steps))


@pytest.mark.parametrize(
    ("expect", "right", "wrong", "fault"),
    [
        (ORDER, plan(UPDATE, FIND), plan(FIND, LOOSE), 'calls "update" without waiting for "find"'),
        (
            ORDER,
            plan(FIND, Step("x", "erase", {"id": "${find}"}), Step("put", "update", {"id": 1}, after=["x"])),
            plan(FIND),
            'nothing calls "update"',
        ),
        (ORDER, plan(FIND, UPDATE), plan(FIND, UPDATE, Step("too", "update", {"id": 1})), 'step "too"'),
        ({"uses_none": "erase"}, plan(FIND), GiveUp("no"), "expected a plan, and got giving up"),
        (
            {"uses_none": "era*"},
            plan(LOOSE),
            plan(Step("put", "update", {"id": 7}, undo=Action(tool="erase", args={"id": 7}))),
            'calls "erase"',
        ),
        (
            {"uses_none": {"tool": "update", "args": {"id": 8}}},
            plan(LOOSE),
            plan(FIND, UPDATE),
            "which may come to",
        ),
        (
            {"uses": {"tool": "update", "args": {"id": 7, "note": "none"}}},
            plan(Step("put", "update", {"id": "${input.id}"})),
            plan(FIND, UPDATE),
            'step "put" calls "update" with {"id": "${find}"}',
        ),
        (
            {"uses": {"tool": "update", "args_schema": {"properties": {"id": {"maximum": 7}}}, "times": 2}},
            plan(Step("put", "update", {"id": "${item}"}, for_each=[6, 7, 8])),
            plan(Step("put", "update", {"id": "${item}"}, for_each=[7, 8])),
            "are 1, not 2",
        ),
        (
            {"uses": "erase"},
            plan(Step("x", "erase", {"id": 1})),
            plan(Step("put", "update", {"id": 7}, fallbacks=[Action(tool="erase", args={"id": 7})])),
            'nothing calls "erase"',
        ),
        ({"uses_only": "find"}, plan(FIND), plan(FIND, UPDATE), 'step "put" calls "update"'),
        ({"max_steps": 1}, plan(FIND), plan(FIND, UPDATE), "it has 2 steps"),
        ({"intent": "ask", "says": "WHICH one"}, Ask("Which\none?"), Ask("Why?"), 'lacks "WHICH one"'),
        ({"intent": ["ask", "give_up"]}, GiveUp("no"), plan(FIND), "expected a question or giving up"),
        ({"says": 4}, Answer("It is 4."), Answer("14, 4.5 or 0.4"), 'lacks "4"'),
        ({"says": "cafe\u0301"}, Answer("Café"), Answer("cafe"), "lacks"),
        ({"answer": 1}, Plan([], answer=1.0), Answer(True), "it is true, not 1"),
        ({"answer": [3.14], "tolerance": 0.01}, Answer([3.1416]), Answer([3.2]), "it is [3.2]"),
        ({"answer_schema": {"minimum": 3}}, Answer(3), Answer("1"), "does not fit"),
        ({"intent": "plan"}, plan(FIND), plan(Step("a", "fnid")), 'there is no tool "fnid"'),
        ({"intent": "plan"}, plan(FIND), None, "planner_error"),
    ],
)
def test_an_expectation_separates_right_from_wrong_and_runs_no_tool(expect, right, wrong, fault):
    apps = support_app(right), support_app(wrong)
    assert faults(apps[0], expect, input={"id": 7}) == ""
    assert fault in faults(apps[1], expect, input={"id": 7})
    assert apps[0].ran == apps[1].ran == []


def test_the_apps_checks_reject_a_plan_and_the_repair_is_judged():
    app = support_app(plan(LOOSE), plan(FIND, UPDATE))
    app.check(lambda plan: "look first" if len(plan.steps) < 2 else None)
    assert faults(app, {**ORDER, "max_repairs": 0}) == "max_repairs: 1 of its replies had to be repaired"
    assert "look first" in app.states[1].triggers[-1].message


def steps(*given):
    return {"steps": [{"id": step.id, "tool": step.tool, "args": step.args} for step in given]}


def test_a_revision_is_judged_on_what_is_left_and_the_planner_gets_only_the_current_triggers():
    so_far = {"plan": steps(FIND, UPDATE), "results": {"find": 7}, "failures": {"put": "it is locked"}}
    so_far["plan"]["steps"][0]["observe"] = True
    app = support_app(plan(Step("put", "update", {"id": "${find}", "note": "again"})))
    expect = {**ORDER, "uses_none": "find", "uses": {"tool": "update", "args": {"id": 7}}, "max_steps": 1}
    assert faults(app, expect, so_far=so_far) == ""
    (state,) = app.states
    assert (state.reason, state.results, state.failures["put"].message) == (
        "failure",
        {"find": 7},
        "it is locked",
    )
    assert "it is locked" in faults(support_app(Continue()), {"intent": "continue"}, so_far=so_far)
    assert faults(support_app(Continue()), {"intent": "continue"}, so_far=so_far | {"failures": {}}) == ""
    assert app.ran == []


def test_the_past_may_hold_items_and_several_failures_and_a_redone_look_up_is_seen():
    each = {"id": "find", "tool": "find", "for_each": ["A", "B", "C"], "args": {"name": "${item}"}}
    late = {"id": "x", "tool": "erase", "args": {"id": 1}, "delay": 5}
    so_far = {
        "plan": {"steps": [each, late]},
        "results": {"find[0]": 1, "x": "erased"},
        "failures": {"find[1]": "nobody", "find[2]": "nobody"},
    }
    app = support_app(plan(Step("again", "find", {"name": "A"})))
    assert 'step "again"' in faults(
        app, {"uses_none": {"tool": "find", "args": {"name": "A"}}}, so_far=so_far
    )
    (state,) = app.states
    assert state.results == so_far["results"]
    assert {"find[1]", "find[2]"} <= state.failures.keys()


def test_replies_messages_and_facts_reach_the_planner_and_a_reply_must_be_asked_for():
    app = support_app(Ask("Who?", {"type": "string"}), plan(FIND))
    definition_of(app).facts = ["open"]
    earlier = [{"role": "user", "content": "hello"}]
    assert faults(app, {"uses": "find"}, replies=["Ann"], messages=earlier, facts={"open": True}) == ""
    assert [each.content for each in app.states[-1].messages] == ["hello", "go", "Who?", "Ann"]
    assert app.states[-1].facts["open"].value is True
    assert 'nothing asked for "Ann"' in faults(app, {"uses": "find"}, replies=["Ann"])
    assert "replies: " in faults(support_app(Ask("Who?", {"type": "string"})), {"intent": "ask"}, replies=[1])


ERASING = Plan([FIND, Step("x", "erase", {"id": "${find}"})], answer="${x}")


@pytest.mark.parametrize(
    ("run", "fault", "ran"),
    [
        (True, '"erase" has side effects, so it was not run', ["find"]),
        ({"approve": "erase"}, '"erase" has side effects', ["find"]),
        ({"real": "erase"}, '"erase" waits for approval', ["find"]),
        ({"real": "erase", "approve": "*", "deny": "erase"}, "got giving up", ["find"]),
        ({"real": "erase", "approve": "erase"}, None, ["find", "erase"]),
        ({"stubs": {"find": 7, "erase": "erased"}}, None, []),
        ({"errors": {"find": "nobody"}}, "got giving up", []),
    ],
)
def test_a_whole_run_has_only_the_side_effects_that_its_case_allows(run, fault, ran):
    app = support_app(ERASING, GiveUp("it failed"))
    expect = {"answer": "erased", "order": ["find", "erase"], "uses": {"tool": "erase", "args": {"id": 7}}}
    found = faults(app, expect, run=run)
    assert fault in found if fault else found == ""
    assert app.ran == ran


def test_a_write_that_needs_no_approval_is_not_run_either_even_if_the_planner_gets_round_it():
    app = support_app(plan(LOOSE), Answer("done"))
    assert '"update" has side effects' in faults(app, {"answer": "done"}, run=True)
    assert app.ran == []


def test_in_a_whole_run_only_a_sure_order_counts_and_a_denied_call_is_still_a_use():
    run = {"stubs": {"update": "ok"}, "deny": "erase"}
    assert "without waiting" in faults(support_app(plan(FIND, LOOSE), Answer(1)), ORDER, run=run)
    assert faults(support_app(plan(FIND), plan(LOOSE), Answer(1)), ORDER, run=run) == ""
    assert 'calls "erase"' in faults(support_app(ERASING, Answer(1)), {"uses_none": "erase"}, run=run)


@pytest.mark.parametrize(
    ("case", "saying"),
    [
        ({"expect": {}}, "it expects nothing"),
        ({"expect": {"use": "find"}}, 'Did you mean "uses"?'),
        ({"expect": {"uses": {"tool": "find", "arg": {}}}}, 'Did you mean "args"?'),
        ({"expect": {"uses_none": None}}, "has no value"),
        ({"expect": {"uses_none": []}}, "at least one"),
        ({"expect": {"uses_none": "earse"}}, 'matches no tool. Did you mean "erase"?'),
        ({"expect": {"uses_none": "erase"}, "tools": ["find"]}, "rules out"),
        ({"expect": {"uses_none": {"tool": "erase", "args": {"idd": 1}}}}, 'no argument "idd"'),
        ({"expect": {"uses_none": {"tool": "erase", "args": {"id": "1"}}}}, "no call of"),
        ({"expect": {"uses_none": "erase", "intent": "ask"}}, "is about a plan"),
        ({"expect": {"order": ["find"]}}, "two tools or more"),
        ({"expect": {"order": ["fnid", "update"]}}, "matches no tool"),
        ({"expect": {"says": " "}}, "some text"),
        ({"expect": {"answer_schema": {"title": "x"}}}, "every value fits"),
        ({"expect": {"answer_schema": {"maximun": 1}}}, "maximum"),
        ({"expect": {"tolerance": 1}}, "`answer`"),
        ({"expect": {"intent": "asks"}}, "'ask'"),
        ({"run": {"stubs": {"fnid": 1}}}, 'Did you mean "find"?'),
        ({"run": {"deny": "earse"}}, "matches no tool"),
        ({"so_far": {"plan": steps(FIND), "results": {"find": "7"}}}, "could not return"),
        ({"so_far": {"plan": steps(Step("a", "fnid"))}}, 'there is no tool "fnid"'),
        ({"so_far": {"plan": steps(FIND, UPDATE), "results": {"put": "x"}}}, 'no call of "put" starts'),
        ({"so_far": {"plan": steps(FIND, UPDATE), "results": {"find": 7}}}, "would not be consulted"),
    ],
)
def test_a_case_that_would_test_nothing_is_refused_before_any_planner_is_called(case, saying):
    app, fine = support_app(Answer(1)), {"name": "fine", "goal": "go", "expect": {"answer": 1}}
    with pytest.raises(BadInput, match=re.escape(saying)):
        evaluate(app, [fine, fine | {"name": "odd"} | case])
    assert app.states == []


def test_a_failure_shows_the_plan_and_a_misspelt_keyword_is_no_expectation():
    with pytest.raises(AssertionError, match=r"(?s)without waiting.*- id: put\n +tool: update"):
        assert_case(support_app(plan(FIND, LOOSE)), "go", **ORDER)
    with pytest.raises(BadInput, match="uses_none"):
        assert_case(support_app(plan(FIND)), "go", use_none="find")


def test_a_models_trials_are_counted_paid_for_and_replayed_whatever_the_policy_picks(tmp_path):
    good = scripted.plan(scripted.step("a", "find", {"name": "Ann"}))
    model = scripted.Scripted(scripted.call("fnid"), good, scripted.give_up(), good)
    app, cases = support_app(planner=ModelPlanner(model)), [{"goal": "go", "expect": {"uses": "find"}}]
    card = evaluate(app, cases, repeats=3, threshold=0.6, record=tmp_path / "tape.json")
    assert [(trial.passed, trial.repairs) for trial in card.trials] == [(True, 1), (False, 0), (True, 0)]
    assert (card.ok, card.cost.tokens, card.cost.usd) == (True, 400, 1.0)
    assert "2 of 3 passed (66.6%). That meets the threshold of 60%. Cost: 400 tokens, $1.00." in str(card)

    policy = {"planning_model": "openai:m,url=http://127.0.0.1:9/v1"}
    again = evaluate(app, cases, repeats=3, replay=tmp_path / "tape.json", policy=policy)
    assert (again.ok, [trial.passed for trial in again.trials]) == (False, [True, False, True])
    assert len(model.prompts) == 4

    cases.append({"goal": "new", "expect": {"intent": "give_up"}})
    missed = evaluate(app, cases, repeats=5, threshold=0.1, replay=tmp_path / "tape.json")
    assert (missed.ok, len(missed.trials), missed.total) == (False, 8, 10)
    assert "Record it again" in missed.trials[-1].error


def test_the_page_is_true(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("cases.yaml").write_text(*snippets("docs/testing.md", "yaml", "## Evals"))
    names = {}
    exec("\n".join(snippets("docs/testing.md", "python", "## Evals")), names)
    for case in load_cases("cases.yaml"):
        names["test_case"](case)
    names["test_it_looks_up_before_it_pays"]()
    names["test_most_trials_pass"]()


def test_the_replies_of_an_apps_fill_model_are_recorded_and_replayed(tmp_path):
    tape, cases = tmp_path / "tape.json", [{"goal": "go", "run": True, "expect": {"answer": "Four."}}]
    with ModelServer("Four.") as server:
        app = App(fill_model=server.name)
        app.planner(lambda state: Plan([Step("p", prompt="What is 2 + 2?")], answer="${p}"))
        assert evaluate(app, cases, record=tape).ok and evaluate(app, cases, replay=tape).ok
    assert len(server.requests) == 1
