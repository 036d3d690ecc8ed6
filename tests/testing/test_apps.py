"""Child runs and `fill` with no server."""

import pytest

from manual.pages import snippets
from planbus import Answer, App, ModelPlanner, Plan, Step
from planbus.testing import simulate
from planbus_schemas.errors import BadInput
from support.scripted import Scripted

JOB = Plan([Step("sub", app="team", goal="double ${item}", for_each=[1, 2])], answer="${sub}")


def test_the_example_of_the_manual_holds():
    (program,) = snippets("docs/agents.md", "python", "## Child runs")
    exec(program, names := {"__name__": "apps"})
    assert "  money |   call pay#1: refund" in names["run"].transcript.splitlines()


def test_a_child_is_stubbed_by_a_function_or_an_exception():
    assert simulate(App(), plan=JOB, apps={"team": lambda s: s.goal}).answer == ["double 1", "double 2"]
    assert "out of order" in simulate(App(), plan=JOB, apps={"team": OSError("out of order")}).error.message


def test_another_apps_tool_is_stubbed_by_its_full_name():
    team = App("team")
    team.tool(name="roll", effect="read")(lambda: 4)
    team.planner(lambda state: Plan([Step("a", "roll")], answer="${a}"))
    run = simulate(App(), plan=JOB, apps=[team], stubs={"team:roll": (5, 6)})
    assert run.answer == [5, 6] and {call.tool for call in run.calls} == {"team:roll"}
    with pytest.raises(BadInput, match='Two apps are named "team"'):
        simulate(team, plan=JOB, apps=[App("team")])


def test_an_app_that_calls_itself_for_ever_is_stopped():
    app = App()
    app.planner(lambda state: Plan([Step("again", app="default", goal="go")], answer="${again}"))
    run = simulate(app, "go", policy={"limits": {"depth": 2}, "repeats": 1})
    assert run.status == "failed" and "limits.depth is 2" in run.error.message


@pytest.fixture
def shop(tmp_path):
    app = App()

    @app.tool(effect="read")
    def find_order(number: int) -> dict:
        return {"customer": "ann", "arrives": "Monday"}

    @app.tool
    def send_mail(to: str, text: str) -> None: ...

    (text,) = snippets("docs/plans.md", "yaml", "## Filling arguments")
    (plan := tmp_path / "plan.yaml").write_text(text)
    return app, plan


@pytest.mark.parametrize(
    "stub", [{"text": "Monday"}, lambda b: {"text": b.state.results["order"]["arrives"]}]
)
def test_the_model_that_fills_is_stubbed(shop, stub):
    app, plan = shop
    app.planner(lambda state: Answer("sent"))
    with simulate(app, plan=plan, fills={"mail": stub}) as run:
        assert run.questions[0].args == {"to": "ann", "text": "Monday"}


def test_an_apps_own_model_fills_from_the_reason_and_the_earlier_results(shop):
    app, plan = shop
    app.planner(ModelPlanner(model := Scripted({"text": "It comes on Monday"})))
    with simulate(app, plan=plan) as run:
        assert run.questions[0].args["text"] == "It comes on Monday" and run.cost.tokens == 100
    assert "Monday" in model.told() and "say when the order will arrive" in model.told()
