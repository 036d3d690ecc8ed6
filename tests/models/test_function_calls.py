"""A model's own function calls become plans, behind the real router core."""

import pytest

from planbus import App, Failure, ModelPlanner, Plan, State, Step, ToolError
from planbus.testing import simulate
from planbus_schemas.codes import Reason, StepStatus
from planbus_schemas.intents import Trigger
from planbus_schemas.tools import ToolSpec
from support.scripted import Scripted, call, plan, ref, step

SORRY = "Sorry, I could not do that."


def shop(model, **settings):
    app = App()

    @app.tool(effect="read")
    def order(number: int) -> dict[str, int]:
        if number > 50:
            raise ToolError(f"row {number} is missing")
        return {"total": number * 10}

    @app.tool(effect="read")
    def increment(n: int) -> int:
        return n + 1

    @app.tool(effect="write")
    def refund(number: int, usd: int = 1) -> str:
        if number > 50 or usd > 500:
            raise ToolError("the bank declined it")
        return "paid"

    @app.tool(effect="write")
    def save(text: str) -> str:
        return text

    app.planner(ModelPlanner(model, **settings))
    return app


def play(*replies, goal="Help me", **options):
    model = Scripted(*replies)
    return simulate(shop(model), goal, **options), model


def test_calls_run_and_the_text_after_them_is_the_answer():
    run, model = play(call("order", number=1) + call("order", number=2), "They are 10 and 20.")
    assert (run.answer, run.outcome.reply) == ("They are 10 and 20.",) * 2
    assert run.results == {"order_1": {"total": 10}, "order_2": {"total": 20}}
    assert model.prompts[1].turns[-1].results == ['{"total":10}', '{"total":20}']


@pytest.mark.parametrize("as_plan", [False, True])
def test_reads_run_together_and_each_side_effect_runs_alone_where_it_is_written(as_plan):
    tools = ["order", "order", "refund", "refund", "order", "order", "refund"]
    calls = sum((call(tool, number=n) for n, tool in enumerate(tools[1:], 2)), call(tools[0], number=1))
    steps = [step(f"{tool}_{n}", tool, {"number": n}) for n, tool in enumerate(tools, 1)]
    run, _ = play(plan(*steps) if as_plan else calls, "Done.")
    waits = [[int(key[-1]) for key in each.after] for each in run._harness.run.plan.steps]
    assert (run.status, waits) == ("succeeded", [[], [], [1, 2], [3], [4], [4], [5, 6]])


def test_a_step_that_is_written_before_its_source_makes_no_cycle():
    steps = step("b", "save", {"text": "${a}!"}), step("a", "save", {"text": "hi"})
    assert play(plan(*steps, answer=ref("b")))[0].answer == "hi!"


def test_ten_dependent_steps_take_two_model_calls():
    steps = [step(f"s{n}", "increment", {"n": ref(f"s{n - 1}") if n else 0}) for n in range(10)]
    run, model = play(plan(*steps), "It is ten.")
    assert (run.answer, run.results["s9"], len(run.calls), len(model.prompts)) == ("It is ten.", 10, 10, 2)


def test_a_calls_text_is_plain_but_for_references_that_resolve():
    script = "echo ${HOME} $${x} ${input} ${order_1.total} ${order_1.nothing} ${"
    run, model = play(call("order", number=1), call("save", text=script), "Saved.")
    assert run.results["save_2"] == script.replace("${order_1.total}", "10")
    assert script in model.prompts[2].turns[-1].calls[0].arguments


def test_a_scalar_may_be_referred_to_as_it_was_shown():
    run, _ = play(
        call("increment", n=1), call("increment", n="${increment_1.result}"), "${increment_2.result}"
    )
    assert run.answer == 3


def test_a_call_may_refer_to_an_earlier_one_of_its_reply_by_its_function():
    saving = call("save", text="${order.total} for ${order}")
    assert play(call("order", number=4) + saving, "Saved.")[0].results["save_2"] == "40 for ${order}"
    run, model = play(call("order", number=4) + call("order", number=5) + saving)
    assert (run.calls, "could mean several calls" in model.told()) == ([], True)


def test_rules_and_approvals_see_the_values_as_they_were_meant():
    rule = {
        "tool": "refund",
        "args": {"properties": {"usd": {"type": "integer", "minimum": 100}}},
        "review": "ask",
    }
    run, _ = play(call("refund", number="7", usd="250"), "Paid.", policy={"rules": [rule]})
    assert (run.calls, run.questions[0].args) == ([], {"number": 7, "usd": 250})
    assert run.approve().answer == "Paid."


def test_a_plan_file_stays_strict():
    run = simulate(shop(Scripted()), plan={"steps": [step("a", "order", {"number": "7"})]})
    assert (run.error.code, run.calls) == ("invalid_plan", [])


def test_one_invalid_call_keeps_its_whole_reply_from_running_and_gets_its_own_problem():
    run, model = play(call("save", text="a") + call("order", number="seven"), call("order", number=7), "70")
    assert [each.tool for each in run.calls] == ["order"]
    fine, faulty = model.prompts[1].turns[-1].results
    assert fine.startswith("Not run") and "integer" in faulty


def test_a_goal_that_gets_only_words_fails_and_they_are_its_reply():
    run, model = play("Hello!", goal="Hi")
    assert (run.error.code, run.answer, run.outcome.reply, len(model.prompts)) == (
        "gave_up",
        None,
        "Hello!",
        1,
    )


def test_words_after_a_failure_are_the_reply_of_a_failed_run_and_no_later_side_effect_has_run():
    run, model = play(call("order", number=99) + call("refund", number=1), SORRY)
    assert (run.status, run.outcome.reply, [each.tool for each in run.calls]) == ("failed", SORRY, ["order"])
    assert "row 99 is missing" in run.error.message
    assert model.prompts[1].turns[-1].results[1].startswith("Not run")


@pytest.mark.parametrize(
    ("goal", "failed", "later", "status"),
    [
        ("Show order 17", call("order", number=71), call("order", number=17), "succeeded"),
        (
            "Refund order 17",
            call("refund", number=17, usd=900),
            call("refund", number=17, usd=9),
            "succeeded",
        ),
        ("Refund orders 71 and 17", call("refund", number=71), call("refund", number=17), "failed"),
        ("Refund order 71", call("refund", number=71), call("order", number=17), "failed"),
        ("Show two", call("order", number=71) + call("order", number=72), call("order", number=17), "failed"),
        (
            "Show order 71",
            call("order", number=71),
            plan(step("order_1", "increment", {"n": 1})),
            "succeeded",
        ),
    ],
)
def test_only_a_correction_makes_good_a_failed_call(goal, failed, later, status):
    run, _ = play(failed, later, "That is all.", goal=goal)
    assert (run.status, run.outcome.reply) == (status, "That is all.")


def test_an_earlier_success_makes_good_no_later_failure():
    assert play(call("order", number=1), call("order", number=99), "Done.")[0].status == "failed"


async def test_after_a_failure_the_other_reads_end_before_the_model_is_asked():
    model = Scripted(SORRY)
    slow = Step("slow", "order", {"number": 1})
    state = State(
        tools={"order": ToolSpec(name="order", effect="read")},
        plan=Plan([Step("bad", "order"), slow]),
        statuses={"bad": StepStatus.FAILED, "slow": StepStatus.RUNNING},
        failures={"bad": Failure("tool_error", "no")},
        triggers=[Trigger(Reason.FAILURE, "bad")],
    )
    assert (await ModelPlanner(model)(state), model.prompts) == (Plan([slow]), [])


def test_what_was_read_before_a_side_effect_may_be_read_again():
    run, _ = play(call("order", number=1) + call("refund", number=1), call("order", number=1), "Done.")
    assert [each.tool for each in run.calls] == ["order", "refund", "order"]


def test_a_plan_that_is_to_be_reviewed_is_asked_for_whole():
    run, model = play(plan(step("r", "refund", {"number": 1})), "Paid.", policy={"review_plan": True})
    assert set(model.offered(0)) == {"plan", "ask_user", "no_matching_function"}
    assert run.approve().answer == "Paid."


def test_a_stepwise_model_can_let_a_submitted_plan_go_on():
    steps = [step("a", "order", {"number": 1}, observe=True), step("b", "refund", {"number": "${a.total}"})]
    model = Scripted(plan(), "Paid.")
    run = simulate(shop(model, planning="stepwise"), plan={"steps": steps})
    assert (run.results["b"], ["plan" in model.offered(at) for at in (0, 1)]) == ("paid", [True, False])
