"""Who may approve a call, and approvals that correct its arguments."""

import pytest

from planbus.policy.policy import Policy
from planbus_schemas import events as e
from planbus_schemas import messages as m
from planbus_schemas.errors import BadInput
from planbus_schemas.intents import Continue
from support.story import Story, step

AMOUNT = {
    "type": "object",
    "properties": {"usd": {"type": "number"}, "to": {"type": "string"}},
    "additionalProperties": False,
}
LARGE = {"properties": {"usd": {"minimum": 1000}}, "required": ["usd"]}


def refund(*rules, usd=100, **more):
    s = Story(step("pay", "send", {"usd": usd, "to": "kim"}), begin=False, policy={"rules": [*rules]}, **more)
    s.redeploy("send", args=AMOUNT)
    s.submit()
    return s


def approve(s, by, question="pay", **fields):
    asked = s.question(question).id
    s.receive("client", m.Verdict(question=asked, approved=True, by=by, **fields))
    return s.run.questions.closed.get(asked)


def test_only_the_policys_approvers_approve_and_the_question_names_them():
    s = refund({"tool": "send", "approvers": ["ann", "*@finance"]})
    assert s.question("pay").approvers == ["ann", "*@finance"]
    for by in "bob", "Ann", "ann@finance.evil":
        closed = approve(s, by)
        assert (closed.how, s.sent) == ("void", []) and "not among the policy's `approvers`" in closed.reason
    assert approve(s, "kim@finance").how == "approved"
    assert len(s.calls("pay")) == 1


def test_anyone_may_deny():
    s = refund({"approvers": ["cfo"], "self_approval": False}, principal={"user": "ann"})
    s.deny("pay")
    assert s.ending == ("failed", "denied")


@pytest.mark.parametrize("by", ["ann", "ANN", " ann "])
def test_the_one_who_asked_may_not_approve(by):
    s = refund({"tool": "send", "self_approval": False}, principal={"user": "ann"})
    assert "started this run" in approve(s, by).reason
    assert s.sent == []
    assert approve(s, "bob").how == "approved"


def test_by_default_the_one_who_asked_may_approve():
    assert approve(refund(principal={"user": "ann"}), "ann").how == "approved"


def test_the_policy_at_the_time_of_the_approval_decides():
    s = refund({"approvers": ["ann"]})
    s.bench.policy = Policy.parse({"approvers": ["bob"]})
    assert approve(s, "ann").how == "void"
    assert s.question("pay").approvers == ["bob"]
    assert approve(s, "bob").how == "approved"


@pytest.mark.parametrize("tool", ["send", "write"])
def test_an_approval_of_the_plan_does_not_cover_a_call_with_other_approvers(tool):
    policy = {"review_plan": True, "rules": [{"tool": tool, "approvers": ["cfo"]}]}
    s = Story(step("a", "put"), step("pay", tool), policy=policy)
    assert approve(s, "ann", None).how == "approved"
    assert (s.in_flight, s.question("pay").approvers) == (["a"], ["cfo"])
    approve(s, "cfo")
    assert s.in_flight == ["a", "pay"]


def test_a_misspelt_tool_in_a_rule_of_approvers_refuses_the_call():
    s = refund({"tool": "sned", "approvers": ["cfo"]})
    assert s.ending == ("failed", "denied")


def test_a_corrected_call_is_made_once_with_the_other_arguments_kept():
    s = refund()
    assert approve(s, "ann", args={"usd": 80, "to": "kim"}).args == {"usd": 80}
    assert ([call.args for call in s.calls("pay")], s.asking) == ([{"usd": 80, "to": "kim"}], [])
    assert s.last(e.Dispatched).rule == "approval"


def test_a_correction_is_never_read_as_a_reference():
    s = refund(input={"key": "secret"})
    approve(s, "ann", args={"to": "${input.key}"})
    assert s.call("pay").args["to"] == "${input.key}"


def test_the_planner_is_told_of_a_correction_before_the_run_goes_on():
    s = Story(planner=True)
    s.plans(step("pay", "send", {"usd": 100}), answer="Refunded 100")
    approve(s, "ann", args={"usd": 80})
    s.returns("pay")
    assert (s.consulting, s.state.corrections) == ("observation", {"pay": {"usd": 80}})
    assert s.state.triggers[0].message == "an approver changed its arguments"
    s.decides(Continue())
    assert s.ending[0] == "succeeded"


def test_a_submitted_plan_goes_on_after_a_correction_without_its_apps_planner():
    s = refund(planner=True, answer="${pay}")
    approve(s, "ann", args={"usd": 80})
    s.returns("pay", 80)
    assert s.ending == ("succeeded", 80)


@pytest.mark.parametrize(
    ("args", "why"),
    [
        ({"usd": "many"}, "do not fit"),
        ({"uds": 80}, "do not fit"),
        ({"usd": 5000}, "the policy denies the corrected call (rules[0].review)"),
    ],
)
def test_a_correction_that_is_invalid_or_denied_leaves_the_call_as_it_was(args, why):
    s = refund({"tool": "send", "args": LARGE, "review": "deny"})
    assert why in approve(s, "ann", args=args).reason
    assert (s.sent, s.question("pay").args) == ([], {"usd": 100, "to": "kim"})


def test_a_correction_that_is_for_others_to_approve_goes_to_them():
    s = refund({"tool": "send", "args": LARGE, "approvers": ["cfo"]})
    assert approve(s, "ann", args={"usd": 5000}).how == "approved"
    assert (s.sent, s.question("pay").args["usd"], s.question("pay").approvers) == ([], 5000, ["cfo"])
    approve(s, "cfo")
    assert s.call("pay").args["usd"] == 5000


def test_a_correction_holds_for_a_retry_and_not_for_a_fallback():
    policy = {"retries": {"attempts": 2}}
    s = Story(
        step("pay", "send", {"usd": 100}, fallbacks=[{"tool": "write", "args": {"usd": 1}}]), policy=policy
    )
    approve(s, "ann", args={"usd": 80})
    for _ in range(2):
        s.fails("pay", "retry")
        s.wait(5)
    assert [call.args["usd"] for call in s.calls("pay")] == [80, 80, 1]


def test_a_review_of_the_plan_takes_no_correction():
    s = Story(step("a", "write"), policy={"review_plan": True})
    assert approve(s, "ann", None, args={"x": 1}) is None
    assert s.sent == []


@pytest.mark.parametrize(
    ("rule", "why"),
    [
        ({"approvers": []}, "approvers"),
        ({"approvers": "ann"}, "approvers"),
        ({"per": "tenant", "review": "ask"}, "`per` is for `rate` and `concurrency`"),
        ({"per": "tenant", "args": LARGE, "rate": 1}, "leave `args` out"),
    ],
)
def test_a_rule_that_cannot_mean_what_it_says_is_refused(rule, why):
    with pytest.raises(BadInput, match=why):
        Policy.parse_new({"rules": [rule]})


def test_an_approval_of_the_plan_does_not_cover_a_call_that_has_got_approvers_since():
    s = Story(step("pay", "send"), policy={"review_plan": True})
    s.bench.policy = Policy.parse({"review_plan": True, "rules": [{"tool": "send", "approvers": ["cfo"]}]})
    assert approve(s, "ann", None).how == "void"
    approve(s, "ann", None)
    assert (s.sent, s.question("pay").approvers) == ([], ["cfo"])


def test_a_calls_approvers_hold_while_its_tool_is_gone():
    s = refund({"tool": "send", "approvers": ["cfo"]})
    del s.environment.pools["default:send"]
    assert approve(s, "ann").how == "void"


SMALL = {"properties": {"usd": {"maximum": 50}}}


@pytest.mark.parametrize(
    ("small", "others"),
    [
        ({"approvers": ["ann", "cfo"]}, {"approvers": ["cfo"]}),
        ({"self_approval": True}, {"self_approval": False}),
    ],
)
def test_a_value_that_a_rule_does_not_bound_does_not_get_its_laxer_approvers(small, others):
    def paying(usd):
        policy = {"rules": [{"args": SMALL, **small}, others]}
        return Story(step("pay", "send", {"usd": usd}), policy=policy, principal={"user": "ann"})

    s = paying(None)
    assert s.ending == ("failed", "denied") and "`type` and `required`" in s.report.error.message
    s = paying(20)
    assert approve(s, "ann", args={"usd": "all"}).how == "void"
    assert approve(s, "ann").how == "approved"


def test_a_value_that_a_rule_does_not_bound_gets_its_stricter_approvers():
    rules = [{"args": LARGE, "approvers": ["cfo"]}, {"approvers": ["ann", "cfo"]}]
    s = Story(step("pay", "send", {"usd": None}), policy={"rules": rules})
    assert s.question("pay").approvers == ["cfo"]


def test_the_executor_checks_that_the_call_as_its_tool_reads_it_is_not_for_other_approvers():
    s = refund({"args": LARGE, "approvers": ["cfo"]})
    approve(s, "ann")
    assert s.call("pay").unmatched == {"rules[0]": LARGE}


@pytest.mark.parametrize("answer", ["retry", {"outcome": "retry"}])
def test_only_an_approver_has_an_approved_call_repeated_after_an_unknown_outcome(answer):
    s = refund({"approvers": ["cfo"]})
    approve(s, "cfo")
    s.is_lost("pay")
    for by, calls in ("ann", 1), ("cfo", 2):
        s.receive("client", m.Reply(question=s.question("pay").id, value=answer, by=by))
        s.wait(1)
        assert len(s.calls("pay")) == calls


@pytest.mark.parametrize(("usd", "asked"), [(100, True), ("${pay}", False)])
def test_an_undo_that_has_the_value_from_before_a_correction_is_asked_about(usd, asked):
    undo = {"tool": "erase", "args": {"usd": usd}}
    s = Story(step("pay", "send", {"usd": 100}, undo=undo), step("b", after=["pay"]))
    approve(s, "ann", args={"usd": 80})
    s.returns("pay", 80)
    s.fails("b")
    assert bool(s.asking) == asked
    if asked:
        assert "before an approver corrected" in s.question("undo:pay").text
        approve(s, "ann", "undo:pay", args={"usd": 80})
    assert [call.args for call in s.calls("undo:pay")] == [{"usd": 80}]


def test_the_planner_of_a_fork_is_told_of_a_correction_that_its_source_never_saw():
    s = Story(planner=True)
    s.plans(step("pay", "send", {"usd": 100}), answer="Refunded 100")
    approve(s, "ann", args={"usd": 80})
    s.cancel()
    s.withdrawals_finish(started=["pay"])
    s.returns("pay")
    fork = s.fork()
    assert (fork.consulting, fork.state.corrections) == ("observation", {"pay": {"usd": 80}})
