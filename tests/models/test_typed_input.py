"""A step that gives a goal to an app that declares its `input`."""

from datetime import date

import pytest
from pydantic import BaseModel

from planbus import Answer, App, ModelPlanner, PlanbusError
from planbus.testing import simulate
from support.scripted import Scripted, call


class Line(BaseModel):
    due: date


class Invoice(BaseModel):
    order: int
    lines: list[Line] = []


@pytest.fixture
def billing():
    app = App("billing", input=Invoice)
    app.planner(lambda state: Answer(state.input))
    return app


def test_a_plan_is_checked_before_it_runs_and_a_value_when_it_is_known(billing):
    app = App()
    app.tool(name="find", effect="read")(lambda: "seventeen")

    def run(order):
        steps = [
            {"id": "f", "tool": "find"},
            {"id": "b", "app": "billing", "goal": "Bill", "args": {"order": order}},
        ]
        return simulate(app, plan={"steps": steps, "answer": "${b}"}, apps=[billing])

    assert run(17).answer == {"order": 17}
    assert (run("x").error.code, run("x").calls) == ("invalid_plan", [])
    assert run("${f}").error.code == "invalid_arguments"


@pytest.mark.parametrize("planning", ["auto", "ahead"])
def test_a_model_is_told_the_type_and_passes_it(billing, planning):
    args = {"goal": "Bill", "input": {"order": "17", "lines": [{"due": "2027-01-04"}]}}
    reply = (
        call("billing", **args)
        if planning == "auto"
        else call("plan", steps=[{"id": "b", "tool": "billing", "args": args}])
    )
    model, app = Scripted(reply, "Billed."), App(uses=["billing"])
    app.planner(ModelPlanner(model, planning=planning))
    run = simulate(app, "Bill 17", apps=[billing])
    assert list(run.results.values()) == [{"order": 17, "lines": [{"due": "2027-01-04"}]}]
    assert "due" in model.told(0)


@pytest.mark.parametrize("given", [int, {"type": "objcet"}, "Invoice", App])
def test_what_is_no_objects_type_is_refused(given):
    with pytest.raises(PlanbusError, match="`input` is a pydantic model"):
        App(input=given)
