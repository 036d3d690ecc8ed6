"""`prompt` in the core: a read that the small model answers."""

import pytest

from planbus_schemas import events as e
from planbus_schemas import messages as m
from planbus_schemas.intents import Answer
from planbus_schemas.outcomes import Cost
from support.story import Story, step

VERDICT = {"properties": {"keep": {"type": "boolean"}}, "required": ["keep"]}


def ask(**fields):
    return {"id": "p", "prompt": "Keep it?", **fields}


def story_of(*steps, **settings):
    return Story(*steps, **{"answer": "${p}", "fills": True, **settings})


def request_of(story, key):
    return [each.request for each in story.all(e.Filling) if each.step == key][-1]


def replies(story, value, key="p", **fields):
    reply = m.Decided(request=request_of(story, key), intent=Answer(value), **fields)
    return story.receive("default:@fill", reply)


def stumbles(story, key="p", **fields):
    return story.receive(
        "default:@fill", m.Stumbled(request=request_of(story, key), message="down", **fields)
    )


def test_the_reply_is_the_result_and_is_never_read_as_a_reference():
    story = story_of(ask(), input={"pin": 7})
    assert (story.statuses["p"], story.report.steps["p"].tool) == ("running", "@prompt")
    replies(story, "${input.pin}", cost=Cost(0.5, 9))
    assert story.ending == ("succeeded", "${input.pin}") and story.report.cost == Cost(0.5, 9)


@pytest.mark.parametrize(("fields", "bad"), [({}, {"keep": True}), ({"expect": VERDICT}, "yes")])
def test_a_reply_that_does_not_fit_is_retried_and_then_fails_in_the_planner_layer(fields, bad):
    story = story_of(ask(**fields), policy={"retries": {"attempts": 2}})
    replies(story, bad)
    story.wait(1)
    replies(story, bad)
    assert story.ending == ("failed", "prompt_failed") and story.report.error.layer == "planner"
    assert story.report.steps["p"].attempts == 2


def test_a_lasting_failure_goes_straight_to_the_fallback():
    story = story_of(ask(fallbacks=[{"tool": "cache"}]))
    stumbles(story, final=True)
    story.returns("p", "cached")
    assert story.ending == ("succeeded", "cached")


def test_a_rule_gives_prompts_their_retries_rate_model_and_review():
    rule = {"tool": "@prompt", "rate": 2, "concurrency": 3, "fill_model": "openai:small", "review": "ask"}
    story = story_of(ask(), policy={"rules": [rule | {"retries": {"attempts": 1}}]}, fills=False)
    assert story.question("p").args == {"prompt": "Keep it?"}
    story.approve("p")
    assert (story.consult.request.rate, story.consult.concurrency) == (2, 3)
    assert story.last(e.Filling).model == "openai:small"
    stumbles(story)
    assert story.ending == ("failed", "prompt_failed")


def test_the_budget_stops_the_items_that_it_cannot_pay_for():
    story = story_of(ask(for_each=list(range(50))), limits={"tokens": 1_000})
    answered = 0
    while not story.run.stop:
        replies(story, "ok", f"p[{answered}]", cost=Cost(0, 100))
        answered += 1
    assert story.ending == ("failed", "budget_exceeded") and len(story.all(e.Filling)) == 10


def test_a_cancel_does_not_wait_for_the_model_whose_cost_still_counts():
    story = story_of(ask())
    story.cancel()
    assert story.ending == ("cancelled", "cancelled") and story.statuses["p"] == "cancelled"
    replies(story, "late", cost=Cost(0, 5))
    assert story.report.cost.tokens == 5


def test_a_failed_step_is_defined_again_with_the_replies_that_it_had():
    each = ask(prompt="Keep ${item}?", for_each=["a", "b"])
    story = story_of(each, planner=True)
    stumbles(story, "p[0]", final=True)
    assert story.consulting is None
    replies(story, "B", "p[1]")
    story.plans(each, answer="${p}")
    replies(story, "A", "p[0]")
    assert story.ending == ("succeeded", ["A", "B"]) and len(story.all(e.Filling)) == 3


def test_a_fork_asks_again_only_for_a_prompt_that_changed():
    story = story_of(ask(), step("last", after=["p"]))
    replies(story, "once")
    story.fails("last")
    assert story.fork().in_flight == ["last"]
    assert story.fork(ask(prompt="Drop it?"), step("last", after=["p"])).statuses["p"] == "running"


def test_with_no_model_the_plan_is_rejected_before_anything_runs():
    story = story_of(step("first", "erase"), ask(), fills=False)
    story.wait(5)
    assert story.ending == ("failed", "invalid_plan") and "--fill-model NAME" in story.report.error.message
    assert story.sent == []


@pytest.mark.parametrize("how", ["answer", "revision"])
def test_prompts_that_the_planner_no_longer_wants_are_not_waited_for(how):
    story = story_of(ask(for_each=[1, 2, 3]), step("look", observe=True), planner=True)
    story.returns("look")
    story.decides(Answer("enough")) if how == "answer" else story.plans(answer="enough")
    assert story.ending == ("succeeded", "enough") and not any(
        each.active for each in story.run.fills.values()
    )
