"""A capable model plans a few steps at a time, and lists only the new ones."""

from typing import Annotated

from pydantic import Field

from planbus import App, ModelPlanner, ToolError
from planbus.models.chat import Exchange, FunctionCall
from planbus.testing import simulate
from support.scripted import Scripted, give_up, plan, ref, step


def play(*replies, **options):
    app, model = App(), Scripted(*replies)

    @app.tool(effect="write")
    def close(order: int) -> str:
        if order == 3:
            raise ToolError("it is locked")
        return "closed"

    @app.tool(effect="read")
    def read(path: str) -> str:
        return path[::-1]

    @app.tool(effect="read")
    def log_in(password: Annotated[str, Field(json_schema_extra={"writeOnly": True})]) -> bool:
        return True

    app.planner(ModelPlanner(model))
    return simulate(app, "Close the orders", **options), model


ONE, THREE = step("a", "close", {"order": 1}), step("a", "close", {"order": 3})
READ = step("r", "read", {"path": "notes"})


def test_a_result_keeps_its_call_after_a_revision_has_left_the_step_out():
    run, model = play(plan(ONE), plan(READ), "done")
    assert run.answer == "done"
    assert model.prompts[-1].turns[1] == Exchange(
        [FunctionCall("close", '{"order":1}')], ['{"result":"closed"}']
    )


def test_a_failed_step_is_still_spelt_out_after_the_model_has_found_out_more():
    _, model = play(plan(THREE), plan(READ), give_up())
    failed = model.prompts[2].turns[1]
    assert failed.calls == [FunctionCall("close", '{"order":3}')]
    assert "it is locked" in failed.results[0]


def test_a_fan_out_that_failed_says_which_items_are_done():
    _, model = play(plan(step("a", "close", {"order": ref("item")}, for_each=[7, 3])), give_up())
    assert '"a[0]" for 7 gave: "closed"' in model.told()
    assert '"a[1]" (an item) for 3 tool_error' in model.told()


def test_a_secret_stays_hidden_after_a_revision_has_left_out_the_step_that_took_it():
    steps = step("key", "read", {"path": "2retnuh-gnol"}), step("in", "log_in", {"password": ref("key")})
    run, model = play(plan(*steps), plan(ONE), "done")
    assert run.results["key"] == "long-hunter2"
    assert "long-hunter2" not in model.told()


def test_the_fill_model_can_tell_its_sources_apart_and_sees_none_of_their_secrets():
    steps = [
        {"id": "s1", "tool": "read", "args": {"path": "old"}},
        {"id": "s2", "tool": "log_in", "args": {"password": "long-hunter2"}},
        {"id": "s3", "tool": "close", "fill": ["order"], "after": ["s1", "s2"]},
    ]
    run, model = play({"order": 1}, plan={"steps": steps, "answer": "${s3}"})
    assert run.answer == "closed"
    assert '"s1" = "read" {"path":"old"} gave: "dlo"' in model.told()
    assert "long-hunter2" not in model.told()
