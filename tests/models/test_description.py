"""A model planner has no docstring, so its `description` says what its app is for."""

from planbus import Answer, App, ModelPlanner
from planbus.testing import simulate
from support.scripted import Scripted


def test_other_planners_are_told_a_model_planners_description():
    desk, support = App("desk"), App("support")
    desk.planner(lambda state: Answer(state.apps))
    support.planner(ModelPlanner(Scripted("unused"), description="Refunds orders."))
    assert simulate(desk, "Who is there?", apps=[support]).answer == {"support": "Refunds orders."}
