"""The reply to the end user stays apart from errors and from approvers' notes."""

import pytest
from pydantic import Secret

from planbus import Answer, App, Continue, GiveUp, ModelPlanner, Plan, Step, ToolError
from planbus.models.chat import ModelError
from planbus.runs.conversation import said_in
from planbus.testing import simulate
from support.scripted import Scripted, ask, give_up, plan, step

NOTE = "INTERNAL: suspected fraudster"
REFUND = step("r", "refund")
SORRY = "Sorry, we cannot refund this."


def shop(planner):
    app = App("shop")

    @app.tool
    def refund() -> str:
        return "paid"

    @app.tool(effect="read")
    def look(text: str = "") -> str:
        return text

    @app.tool(effect="read")
    def broken() -> str:
        raise ToolError("db-7 refused the connection")

    app.planner(planner)
    return app


def denied(*replies):
    model = Scripted(*replies)
    return simulate(shop(ModelPlanner(model)), "Refund me").deny(by="boss", reason=NOTE), model


def remembered(run):
    """The assistant's last turn, as a follow-up run receives it."""
    return said_in(run._harness.run, run._harness.mask())[-1].content


def test_a_follow_up_is_not_shown_a_short_secret():
    app = App()

    @app.tool(effect="read")
    def pay(cvv: Secret[int]) -> None: ...

    steps = [{"id": "pay", "tool": "pay", "args": {"cvv": "${input.cvv}"}}]
    run = simulate(app, plan={"steps": steps, "answer": {"cvv": "${input.cvv}", "n": 1}}, input={"cvv": 737})
    assert remembered(run) == '{"cvv":"***","n":1}'


def test_a_models_reply_is_written_without_the_note_and_the_denied_step_keeps_it():
    run, model = denied(plan(REFUND), give_up("You look like a cheat."), give_up(SORRY))
    assert (run.status, run.outcome.reply, remembered(run)) == ("failed", SORRY, SORRY)
    assert NOTE in run.steps["r"].error.message and NOTE not in run.error.message
    assert [NOTE in model.told(index) for index in range(3)] == [False, True, False]
    assert run.cost.tokens == 300


@pytest.mark.parametrize("second", [plan(REFUND), ModelError("busy", final=False)])
def test_a_model_that_gave_up_has_no_reply_if_it_gives_none_without_the_note(second):
    run, _ = denied(plan(REFUND), give_up("You look like a cheat."), second)
    assert (run.error.code, run.outcome.reply) == ("gave_up", None)
    assert remembered(run) == "That did not succeed."


def test_nor_are_an_answer_a_question_and_filled_arguments_written_with_the_note():
    letter = step("l", "look", fill=["text"], why="a letter", after=["r"])
    first = plan(REFUND | {"optional": True}, letter)
    run, model = denied(first, {"text": "Dear you"}, "No, cheat.", SORRY)
    assert (run.answer, run.outcome.reply) == (SORRY, SORRY)
    assert [NOTE in model.told(index) for index in (1, 2, 3)] == [False, True, False]
    run, _ = denied(plan(REFUND), ask("Do you cheat?"), ask("A voucher?"))
    assert [question.text for question in run.questions] == ["A voucher?"]


def test_a_note_in_a_child_runs_failure_is_kept_from_the_parents_reply():
    model = Scripted(plan(step("c", "shop", {"goal": "Refund"})), give_up(SORRY))
    front = App("front", uses=["shop"])
    front.planner(ModelPlanner(model))
    child = shop(lambda state: Continue() if state.failures else Plan([Step("r", "refund")]))
    run = simulate(front, "Refund me", apps=[child]).deny(by="boss", reason=NOTE)
    assert (run.outcome.reply, NOTE in model.told(1), NOTE in model.told(2)) == (SORRY, True, False)


def test_a_tools_error_is_in_the_runs_error_and_not_in_the_reply():
    model = Scripted(plan(step("b", "broken")), give_up("Please try later."))
    run = simulate(shop(ModelPlanner(model)), "Look")
    assert (run.outcome.reply, len(model.prompts)) == ("Please try later.", 2)
    assert "db-7" in run.error.message


@pytest.mark.parametrize(
    ("say", "reply", "recalled"),
    [
        (lambda error: GiveUp(SORRY), SORRY, SORRY),
        (lambda error: GiveUp(error, reply=SORRY), SORRY, SORRY),
        (lambda error: GiveUp(f"Cannot: {error.upper()}."), None, "That did not succeed."),
        (lambda error: GiveUp("no", reply=error.rpartition(": ")[2]), None, "That did not succeed."),
        (lambda error: 1 / 0, None, "That did not succeed."),
        (lambda error: Answer(SORRY), SORRY, SORRY),
        (lambda error: Answer(f"No: {error}"), None, "That has ended."),
        (lambda error: Answer({"text": SORRY, "why": error}), SORRY, SORRY),
        (lambda error: Answer({"usd": 0}), None, '{"usd":0}'),
    ],
)
@pytest.mark.parametrize("tool", ["refund", "broken"])
def test_a_code_planners_reason_is_the_reply_unless_it_quotes_an_error(tool, say, reply, recalled):
    app = shop(lambda state: say(state.failures["s"].message) if state.failures else Plan([Step("s", tool)]))
    run = simulate(app, "Go")
    if run.questions:
        assert run.outcome.reply is None
        run.deny(by="boss", reason=NOTE)
    assert (run.outcome.reply, remembered(run)) == (reply, recalled)


def test_the_reason_for_a_cancel_is_no_reply():
    run = simulate(shop(lambda state: Plan([Step("s", "refund")])), "Go").cancel(reason=NOTE)
    assert (run.outcome.reply, remembered(run)) == (None, "That was cancelled.")
