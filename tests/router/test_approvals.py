import pytest

from planbus_schemas import events as e
from planbus_schemas.codes import Code
from planbus_schemas.intents import Continue
from support.story import Story, step

WHOLE = {"review_plan": True}
LOOK = step("look", observe=True)


def test_by_default_only_an_irreversible_call_asks_and_shows_its_resolved_arguments():
    s = Story(step("a"), step("b", "write"), step("c", "send", {"to": "${a}"}))
    s.returns("a", "ann")
    s.returns("b")
    assert (s.report.status, s.question("c").args, s.calls("c")) == ("waiting", {"to": "ann"}, [])
    s.approve("c")
    assert (s.last(e.QuestionClosed).by, s.last(e.Dispatched).rule) == ("ann", "approval")


def test_the_first_rule_that_matches_tool_arguments_and_principal_decides():
    rules = [
        {"tool": "send", "args": {"properties": {"usd": {"maximum": 50}}}, "review": "allow"},
        {"tool": "er*", "review": "deny"},
        {"effect": "write", "principal": {"tier": "free"}, "review": "ask"},
    ]
    steps = [step("small", "send", {"usd": 50}), step("big", "send", {"usd": 51}), step("w", "write")]
    s = Story(*steps, step("e", "erase", optional=True), policy={"rules": rules}, principal={"tier": "free"})
    assert [(event.step, event.rule) for event in s.all(e.Dispatched)] == [("small", "rules[0].review")]
    assert [event.rule for event in s.all(e.QuestionAsked)] == ["default review", "rules[2].review"]
    assert (s.last(e.StepFailed).rule, s.state.failures["e"].code) == ("optional (rules[1].review)", "denied")


def test_a_denial_skips_retries_and_fallbacks_and_goes_to_the_planner():
    s = Story(step("a", "send", fallbacks=[{"tool": "write"}]), planner=True)
    s.deny("a")
    assert (s.consulting, s.state.failures["a"].message, s.sent) == ("failure", "denied by ann", [])


@pytest.mark.parametrize("value", ["false", "true", True])
def test_no_answer_stands_for_an_approval(value):
    s = Story(step("a", "send"))
    assert s.answer("a", value) == []
    assert s.sent == []


def test_the_first_verdict_stands_through_a_planner_error():
    s = Story(LOOK, step("a", "send"), planner=True)
    question = s.question("a")
    s.returns("look")
    s.approve(question)
    s.planner_raises()
    assert s.approve(question) == s.deny(question) == []
    s.wait(1)
    s.decides(Continue())
    assert len(s.calls("a")) == 1


def test_an_approval_covers_retries_but_not_a_fallback():
    s = Story(step("a", "send", fallbacks=[{"tool": "send"}]))
    s.approve("a")
    s.fails("a", Code.RETRY)
    s.wait(1)
    s.fails("a")
    assert (len(s.sent), s.asking) == (2, [("approval", "a")])


def test_after_a_revision_only_what_changed_is_asked_again():
    s = Story(LOOK, *(step(name, "send", {"to": "ann"}) for name in "abcde"), planner=True)
    s.returns("look")
    for name in "abc":
        s.approve(name)
    stale = s.question("e")
    same, changed = {"to": "ann"}, {"to": "bob"}
    s.plans(
        step("a", "send", same),
        step("b", "send", same, optional=True),
        step("c", "send", changed),
        step("d", "send", same),
        step("e", "send", changed),
    )
    assert (sorted(s.in_flight), [key for _, key in s.asking]) == (["a", "b"], ["d", "c", "e"])
    assert s.approve(stale) == []


def test_an_approval_is_used_up_by_the_call_that_ran_under_it():
    s = Story(step("a", "send"), planner=True)
    s.approve("a")
    s.fails("a")
    s.plans(step("a", "send"))
    assert (s.in_flight, s.asking) == ([], [("approval", "a")])


def test_a_question_expires_on_time():
    s = Story(step("a", "send"), policy={"approval_expires": 60})
    s.wait(60)
    assert (s.ending, s.last(e.StepFailed).rule) == (("failed", Code.APPROVAL_EXPIRED), "approval_expires")


def test_an_approval_that_overtakes_a_late_timer_is_still_too_late():
    s = Story(step("a", "send"), policy={"approval_expires": 60})
    s.bench.move_to(61)
    s.approve("a")
    assert (s.ending, s.sent) == (("failed", Code.APPROVAL_EXPIRED), [])


def test_an_approval_that_lapses_unused_is_asked_for_again():
    s = Story(LOOK, step("a", "send"), planner=True, policy={"approval_expires": 60})
    s.returns("look")
    s.approve("a")
    s.wait(61)
    s.decides(Continue())
    assert (s.in_flight, s.asking) == ([], [("approval", "a")])


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ({"description": "new words"}, None),
        ({"effect": "irreversible"}, Code.TOOL_CHANGED),
        ({"idempotent": False}, Code.TOOL_CHANGED),
        ({"args": {"required": ["cc"]}}, Code.TOOL_CHANGED),
    ],
)
def test_a_tool_that_changes_while_its_call_awaits_approval_goes_on_or_says_so(change, code):
    s = Story(step("a", "put"), policy={"rules": [{"tool": "put", "review": "ask"}]})
    s.redeploy("put", **change)
    s.approve("a")
    assert (s.ending, s.in_flight) == ((("failed", code), []) if code else (("running", None), ["a"]))


def test_a_plan_is_reviewed_once_before_its_first_side_effect_while_reads_go_on():
    later = step("f", "send", {"to": "${item}"}, for_each=["x", "y"], after=["w"])
    s = Story(step("r"), step("w", "write"), later, policy=WHOLE)
    assert (s.in_flight, [call.step for call in s.question().calls]) == (["r"], ["w", "f[0]", "f[1]"])
    s.approve()
    s.returns("w")
    assert (s.in_flight, s.asking) == (["r", "f[0]", "f[1]"], [])


def test_the_approval_of_a_plan_does_not_cover_arguments_that_were_not_known():
    s = Story(step("w", "write"), step("a", "send", {"to": "${w}"}), policy=WHOLE)
    s.approve()
    s.returns("w", "bob")
    assert (s.in_flight, s.question("a").args) == ([], {"to": "bob"})


def test_the_review_of_a_revised_plan_lists_only_what_changed():
    kept = step("kept", "send", after=["w"])
    s = Story(
        step("w", "write", observe=True), kept, step("b", "send", after=["w"]), planner=True, policy=WHOLE
    )
    s.approve()
    s.returns("w")
    s.plans(kept, step("b", "send", {"to": "bob"}))
    assert (s.in_flight, [call.step for call in s.question().calls]) == (["kept"], ["b"])


def test_a_revision_voids_the_review_of_the_version_before():
    s = Story(LOOK, step("w", "write"), planner=True, policy=WHOLE)
    stale = s.question()
    s.returns("look")
    s.plans(step("w", "write"), step("x", "erase"))
    assert s.approve(stale) == []
    assert [call.step for call in s.question().calls] == ["w", "x"]


def test_a_denied_plan_fails_every_listed_step_before_the_planner_is_asked():
    items = step("f", "write", for_each=[1, 2, 3], concurrency=1)
    s = Story(items, step("b", "send", after=["f"]), planner=True, policy=WHOLE)
    s.deny()
    assert (set(s.state.failures), len(s.all(e.Consulted)), s.sent) == ({"f", "f[0]", "b"}, 1, [])


@pytest.mark.parametrize("refuse", [Story.deny, lambda s: s.wait(60)])
def test_the_optional_steps_of_a_refused_plan_are_passed_over_in_order(refuse):
    items = step("f", "write", for_each=[1, 2], after=["r"], optional=True)
    steps = [step("r"), step("w", "write", optional=True), items, step("last", args={"f": "${f}"})]
    s = Story(*steps, policy=WHOLE | {"approval_expires": 60})
    refuse(s)
    assert s.in_flight == ["r"]
    s.returns("r")
    assert (s.in_flight, s.call("last").args, s.asking) == (["last"], {"f": [None, None]}, [])


def test_a_reads_fallback_does_not_slip_past_the_review_of_the_plan():
    s = Story(step("a", fallbacks=[{"tool": "write"}]), policy=WHOLE)
    s.fails("a")
    assert (s.in_flight, s.question("a").tool, s.last(e.QuestionAsked).rule) == ([], "write", "review_plan")


def test_a_rule_on_an_id_written_as_text_matches_that_id_as_a_number():
    policy = {"rules": [{"principal": {"id": "42"}, "review": "deny"}]}
    assert Story(step("a", "write"), policy=policy, principal={"id": 42}).ending == ("failed", "denied")
