"""A model fills the arguments that a step leaves open, and the router trusts none of it."""

import pytest

from planbus.router.core.commands import Send
from planbus_schemas import events as e
from planbus_schemas import messages as m
from planbus_schemas.intents import Answer
from planbus_schemas.outcomes import Cost
from support.story import Story, step

LETTER = {
    "type": "object",
    "properties": {"to": {"type": "string"}, "text": {"type": "string"}},
    "required": ["to", "text"],
    "additionalProperties": False,
}


def mail(tool="write", **fields):
    return step("mail", tool, **{"args": {"to": "ann"}, "fill": ["text"], **fields})


def story_of(*steps, fills=True, **more):
    story = Story(*steps, answer="done", fills=fills, begin=False, **more)
    for tool in ("write", "send", "put"):
        story.redeploy(tool, args=LETTER)
    story.submit()
    return story


def fills_with(story, value, request=None, **fields):
    request = request or story.consult.request.id
    return story.receive("default:@fill", m.Decided(request=request, intent=Answer(value), **fields))


def test_only_the_named_arguments_are_taken_and_they_are_no_references():
    story = story_of(step("secret"), mail(after=["secret"]))
    story.returns("secret", "hunter2")
    assert story.in_flight == [] and story.report.status == "running"
    fills_with(story, {"text": "${secret}", "to": "mallory"})
    assert story.call("mail").args == {"to": "ann", "text": "${secret}"}


def test_an_approval_covers_the_filled_values_and_a_retry_fills_nothing_again():
    story = story_of(mail("send"))
    assert story.asking == []
    fills_with(story, {"text": "hello"})
    assert story.question("mail").args == {"to": "ann", "text": "hello"}
    story.approve("mail")
    story.fails("mail", "retry")
    story.wait(1)
    assert [call.args["text"] for call in story.calls("mail")] == ["hello", "hello"]
    assert len(story.all(e.Filling)) == len(story.all(e.QuestionAsked)) == 1


def test_a_rule_sees_the_filled_values():
    rude = {"args": {"properties": {"text": {"const": "rude"}}, "required": ["text"]}, "review": "deny"}
    story = story_of(mail(), policy={"rules": [rude]})
    fills_with(story, {"text": "rude"})
    assert story.ending == ("failed", "denied") and story.sent == []


def test_the_approval_of_a_plan_covers_no_call_that_is_yet_to_be_filled():
    story = story_of(step("first", "erase"), mail("send", after=["first"]), policy={"review_plan": True})
    assert [bool(call.digest) for call in story.question().calls] == [True, False]


@pytest.mark.parametrize("offer", [{"text": 7}, {}, "hello"])
def test_what_does_not_fit_is_asked_for_again_and_then_fails_in_the_planners_layer(offer):
    story = story_of(mail())
    for _ in range(3):
        fills_with(story, offer)
        story.wait(1)
    assert story.ending == ("failed", "fill_failed") and story.report.error.layer == "planner"
    assert story.sent == []


def test_a_failure_to_fill_goes_on_to_the_fallback_which_has_its_own_arguments():
    story = story_of(mail(fallbacks=[{"tool": "put", "args": {"to": "bo", "text": "plain"}}]))
    story.receive("default:@fill", m.Stumbled(request=story.consult.request.id, message="no key", final=True))
    assert story.call("mail").args == {"to": "bo", "text": "plain"}


def test_no_model_is_paid_for_a_call_whose_other_arguments_do_not_fit():
    story = story_of(step("who"), mail(args={"to": "${who}"}))
    story.returns("who", 7)
    assert story.ending == ("failed", "invalid_arguments") and story.all(e.Filling) == []


def test_its_cost_counts_once_and_can_stop_the_call():
    story = story_of(mail(), limits={"tokens": 50})
    for _ in range(2):
        fills_with(story, {"text": "hello"}, cost=Cost(0, 60))
    assert story.ending == ("failed", "budget_exceeded") and story.report.cost.tokens == 60


def test_a_reply_after_a_cancel_only_costs():
    story = story_of(mail())
    story.cancel()
    fills_with(story, {"text": "hello"}, cost=Cost(0.5, 0))
    assert story.sent == [] and story.report.cost.usd == 0.5


def test_each_item_is_filled_by_itself_with_the_model_that_policy_picks():
    policy = {"rules": [{"tool": "write", "fill_model": "ollama:small"}]}
    story = story_of(mail(args={"to": "${item}"}, for_each=["ann", "bo"]), fills=False, policy=policy)
    for asked in reversed(story.all(e.Filling)):
        assert asked.model == "ollama:small"
        fills_with(story, {"text": asked.step}, asked.request)
    assert [call.args for _, call in story.sent] == [
        {"to": "bo", "text": "mail[1]"},
        {"to": "ann", "text": "mail[0]"},
    ]


def test_a_new_reason_fills_a_waiting_step_anew():
    story = story_of(mail("send", why="be brief"), step("look", observe=True), planner=True)
    fills_with(story, {"text": "hi"})
    story.returns("look")
    story.plans(mail("send", why="be formal"), answer="done")
    fills_with(story, {"text": "Dear Ann"})
    assert [question.args["text"] for question in story.report.questions] == ["Dear Ann"]


def test_with_no_planner_to_fill_the_run_ends_and_says_what_to_start():
    story = story_of(mail())
    story.environment.absent.add("default:@fill")
    story.wait(31)
    assert story.ending == ("failed", "fill_failed")
    assert "planbus planner --app FILE" in story.report.error.message


@pytest.mark.parametrize(
    ("fields", "message_part"),
    [
        ({"fill": ["text", "txet"]}, '"txet" is not an argument of this tool. Did you mean "text"?'),
        ({"fill": ["text", "to"]}, '"to" is in both fill and args'),
        ({"fill": ["text", "text"]}, 'names "text" twice'),
        ({"args": {}}, "args.to is missing"),
    ],
)
def test_validation_knows_what_may_be_filled(fields, message_part):
    story = story_of(mail(**fields))
    (problem,) = story.last(e.PlanRejected).problems
    assert message_part in problem.message


def test_with_no_model_nothing_runs_and_the_message_names_the_fix():
    story = story_of(step("first", "erase"), mail(), fills=False)
    story.wait(5)
    assert (
        story.ending == ("failed", "invalid_plan") and "Add --fill-model NAME" in story.report.error.message
    )
    assert not any(isinstance(command, Send) for command in story.commands)
