import copy

import pytest

from planbus import Answer, App, SyncContext
from planbus.evals import evaluate
from planbus.hosting.app import definition_of
from planbus.testing import simulate


def database(ctx: SyncContext) -> str:
    return ctx.deps


def database_of(app):
    return simulate(app, plan={"steps": [{"id": "a", "tool": "database"}], "answer": "${a}"}).answer


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_the_lifespan_of_a_copy_gets_the_copy(duplicate):
    def lifespan(app):
        yield app.database

    app = App("shop", lifespan)
    app.tool(effect="read")(database)
    other = duplicate(app)
    app.database, other.database = "production", "test"
    assert (database_of(app), database_of(other)) == ("production", "test")


def test_a_tool_that_the_lifespan_registers_in_an_eval_stays_out_of_the_app():
    def lifespan(app):
        app.tool(effect="read")(database)
        yield

    app = App("shop", lifespan)
    app.planner(lambda state: Answer(sorted(state.tools)))
    cases = [{"goal": "Which tools?", "run": True, "expect": {"intent": "answer"}}]
    assert all("database" in evaluate(app, cases).trials[0].said for _ in range(2))
    assert not definition_of(app).tools


def test_a_subclass_may_set_the_name():
    class Shop(App):
        name = "unused"

        def __init__(self):
            super().__init__()
            self.name = "shop"

    app = Shop()
    app.tool(effect="read", name="database")(lambda: "none")
    assert (definition_of(app).name, database_of(app)) == ("shop", "none")
