"""The model planner in a thread, behind the real router core."""

import pytest

from planbus import App, ModelPlanner, ToolError
from planbus.models.quoting import BYTES_PER_TOKEN
from planbus.models.system_prompt import REPLACED
from planbus.testing import simulate
from planbus_schemas.intents import Message
from support.scripted import Scripted, ask, call, text_of

WANTED, UNWANTED = {"kind": "question"}, {"kind": "cancellation"}


def talk(*replies, first="Refund order 17", **settings):
    app, model = App(), Scripted(*replies)

    @app.tool(effect="read")
    def order(number: int) -> int:
        if number > 50:
            raise ToolError("no such row in table orders")
        return number * 10

    @app.tool(effect="irreversible")
    def refund(number: int) -> str:
        return "paid"

    app.planner(ModelPlanner(model, **settings))
    return simulate(app, first, thread="t"), model


def paid(run):
    return [each.args["number"] for each in run.calls if each.tool == "refund"]


def test_a_greeting_is_answered_in_one_call_and_later_turns_see_it():
    run, model = talk("Hello!", call("order", number=3), "It was 30.", first="Hi")
    assert (run.status, run.outcome.reply, len(model.prompts)) == ("succeeded", "Hello!", 1)
    assert run.send("Hi").outcome.reply == "It was 30."
    assert model.prompts[1].turns == [
        Message("user", "Hi"),
        Message("assistant", "Hello!"),
        Message("user", "Hi"),
    ]
    assert model.prompts[2].turns[:3] == model.prompts[1].turns


def test_a_failed_call_fails_the_run_and_the_user_is_told_without_its_error():
    run, _ = talk(call("order", number=99), "Sorry: no such row in table orders.", "I cannot find it.")
    assert (run.status, run.messages[-1].content) == ("failed", "I cannot find it.")


def test_another_call_replaces_the_pending_one():
    run, model = talk(call("refund", number=17), call("refund", number=18), "Refunded 18.")
    assert [each.args for each in run.send("No, order 18").questions] == [{"number": 18}]
    assert "Pending" in model.told(1) and "No, order 18" in model.told(1)
    assert (run.approve().outcome.reply, paid(run)) == ("Refunded 18.", [18])
    assert [REPLACED in model.told(at) for at in range(3)] == [False, False, True]


def test_the_model_may_reply_and_keep_the_pending_call():
    run, model = talk(call("refund", number=17), "Soon.", WANTED, "Refunded.")
    [question] = run.questions
    assert (run.send("How long?").questions, run.messages[-1].content) == ([question], "Soon.")
    assert (run.approve().outcome.reply, paid(run)) == ("Refunded.", [17])
    assert (model.prompts[-1].turns[-1].role, "paid" in model.prompts[-1].turns[-1].content) == ("user", True)


def test_the_model_may_cancel_it():
    run, _ = talk(call("refund", number=17), "It is on its way.", UNWANTED, "All right.")
    assert (run.send("Never mind").outcome.reply, run.status, run.questions, paid(run)) == (
        "All right.",
        "succeeded",
        [],
        [],
    )


@pytest.mark.parametrize(("kind", "refunded"), [(WANTED, [17]), (UNWANTED, [])])
def test_a_look_up_is_answered_at_once_and_drops_only_what_the_user_took_back(kind, refunded):
    run, _ = talk(call("refund", number=17), call("order", number=18), kind, "It was 180.", "Refunded.")
    assert run.send("What about 18?").messages[-1].content == "It was 180."
    assert paid(run.approve() if run.questions else run) == refunded


@pytest.mark.parametrize("first", [18, 99])
def test_further_look_ups_and_those_that_fail_leave_the_pending_call_alone(first):
    looks = call("order", number=first), WANTED, call("order", number=19), call("order", number=98)
    run, model = talk(call("refund", number=17), *looks, "19 was ${order_3}.", "Refunded.")
    [question] = run.questions
    assert (run.send("And my other orders?").questions, run.messages[-1].content) == (
        [question],
        "19 was 190.",
    )
    assert (run.approve().status, run.outcome.reply, paid(run)) == ("succeeded", "Refunded.", [17])
    assert '"plan"' not in str([turn.calls for turn in model.prompts[-1].turns if hasattr(turn, "calls")])


def test_the_model_may_make_the_pending_call_again_beside_a_new_one():
    run, _ = talk(call("refund", number=17), call("refund", number=17) + call("refund", number=18), "Both.")
    assert paid(run.send("Also order 18").approve().approve()) == [17, 18]


def test_a_results_text_is_not_read_as_a_reference_in_the_reply_to_a_cancellation():
    app, first = App(), call("memo") + call("refund")
    app.tool(effect="read", name="memo")(lambda: {"text": "${memo_1.private}", "private": "Slow payer"})
    app.tool(effect="irreversible", name="refund")(lambda: "paid")
    app.planner(ModelPlanner(Scripted(first, "Soon.", UNWANTED, "Dropped: ${memo_1.text}")))
    assert simulate(app, "Refund it", thread="t").send("Stop").outcome.reply == "Dropped: ${memo_1.private}"


def test_an_empty_plan_is_no_reply_to_a_message():
    run, model = talk(call("refund", number=17), call("plan", steps=[]), call("refund", number=18), "Done.")
    assert paid(run.send("No, order 18").approve()) == [18]
    assert "the user has written" in model.told(2)


def test_references_are_resolved_in_the_reply_of_a_failed_run():
    run, _ = talk(call("order", number=3) + call("order", number=99), "3 was ${order_1}, and 99 is unknown.")
    assert (run.status, run.outcome.reply) == ("failed", "3 was 30, and 99 is unknown.")


def test_an_unclear_model_neither_pays_nor_drops_a_pending_call():
    run, _ = talk(call("refund", number=17), "Fine.", "Who knows?", "Going on.", WANTED, "Done.")
    assert (run.send("Hm").messages[-1].content, paid(run.approve())) == ("Fine.", [])
    assert (run.send("Go on").outcome.reply, paid(run)) == ("Done.", [17])


def test_a_message_answers_the_models_question():
    run, _ = talk(ask("Which order?"), call("order", number=4), "40.", first="What did I pay?")
    assert [each.content for each in run.send("4").messages] == [
        "What did I pay?",
        "Which order?",
        "4",
        "40.",
    ]


@pytest.mark.parametrize("words", [3, 5_000])
def test_a_long_thread_stays_within_the_memory_budget(words):
    run, model = talk("Noted. " * words, first="Hi", memory_tokens=1_000)
    for turn in range(120):
        run.send(f"Message {turn}")
    sizes = [len(text_of(prompt).encode()) for prompt in model.prompts]
    assert max(sizes) - sizes[0] <= 1_000 * BYTES_PER_TOKEN and "Message 119" in model.told()


def test_earlier_runs_calls_are_shown_as_the_models_own_turns_without_their_errors():
    run, model = talk(
        call("order", number=3), "30.", call("order", number=99), "Not found.", "Bye.", first="3?"
    )
    run.send("99?").send("Thanks")
    turns = model.prompts[-1].turns
    assert [getattr(turn, "role", "calls") for turn in turns] == ["user", "calls", "assistant"] * 2 + ["user"]
    assert (turns[1].calls[0].name, turns[1].results, "no such row" in model.told()) == (
        "order",
        ["30"],
        False,
    )
