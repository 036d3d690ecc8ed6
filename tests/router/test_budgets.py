import pytest

from planbus_schemas import events as e
from planbus_schemas.codes import Code
from planbus_schemas.intents import Answer, Propose
from planbus_schemas.messages import Decided
from planbus_schemas.outcomes import Cost
from support.story import Story, plan, step


def stopped_by(s):
    assert s.ending == ("failed", Code.BUDGET_EXCEEDED)
    return s.last(e.RunStopping).rule


def test_a_list_longer_than_the_steps_left_starts_no_item():
    s = Story(step("a"), step("f", for_each="${a}"), limits={"steps": 3})
    s.returns("a", [1, 2, 3])
    assert (stopped_by(s), len(s.sent)) == ("limits.steps", 1)


def test_items_count_as_steps_and_retries_do_not():
    s = Story(step("a"), step("f", for_each="${a}"), step("z", after=["f"]), limits={"steps": 3})
    s.is_lost("a")
    s.returns("a", [1, 2])
    s.returns("f[0]")
    s.returns("f[1]")
    assert (stopped_by(s), s.report.error.step) == ("limits.steps", "z")


def test_attempts_and_consultations_count_as_calls():
    s = Story(planner=True, limits={"calls": 2})
    s.plans(step("a"))
    s.is_lost("a")
    assert stopped_by(s) == "limits.calls"


def test_revisions_are_bounded_and_the_first_plan_is_none():
    s = Story(planner=True, limits={"replans": 1})
    for number in range(2):
        s.plans(step("a", args={"n": number}))
        s.fails("a")
    s.plans(step("b"))
    assert (stopped_by(s), s.report.plan_version) == ("limits.replans", 2)


@pytest.mark.parametrize(("unit", "cost"), [("usd", Cost(usd=5)), ("tokens", Cost(tokens=5))])
def test_what_planners_and_failed_calls_spend_counts_too(unit, cost):
    s = Story(planner=True, limits={unit: 9})
    s.decides(Propose(plan(step("a"))), cost=cost)
    s.fails("a", Code.RETRY, cost=cost)
    s.wait(1)
    assert (stopped_by(s), getattr(s.report.cost, unit)) == (f"limits.{unit}", 10)


def test_a_run_that_has_spent_exactly_its_budget_may_still_be_answered():
    s = Story(step("f", for_each=[1, 2, 3]), planner=True, limits={"usd": 0.3})
    for index in range(3):
        s.returns(f"f[{index}]", cost=Cost(usd=0.1))
    s.decides(Answer("done"))
    assert s.ending == ("succeeded", "done")


def test_a_call_does_not_start_if_its_estimate_and_those_in_flight_pass_the_budget():
    s = Story(step("a"), step("f", "write", for_each="${a}", estimate={"usd": 0.4}), limits={"usd": 1})
    s.returns("a", [1, 2, 3])
    s.withdrawals_finish()
    assert (stopped_by(s), s.report.error.step, len(s.sent)) == ("limits.usd", "f[2]", 1)


def test_a_wide_step_with_no_estimate_starts_only_what_the_first_costs_leave_budget_for():
    s = Story(step("f", "write", for_each=list(range(100))), limits={"usd": 1})
    assert len(s.in_flight) == 4
    while s.in_flight:
        s.returns(s.in_flight[0], cost=Cost(usd=0.15))
    assert (stopped_by(s), len(s.sent), s.report.cost.usd) == ("limits.usd", 7, 1.05)


def test_a_cheap_first_call_does_not_let_all_the_others_start():
    s = Story(step("f", for_each=list(range(100))), limits={"usd": 1})
    s.returns("f[0]")
    assert len(s.in_flight) == 4
    for index in range(1, 5):
        s.returns(f"f[{index}]")
    assert len(s.in_flight) == 95


def test_the_first_calls_of_a_small_plan_start_together():
    assert Story(step("a"), step("b"), step("c", "write"), limits={"usd": 1}).in_flight == ["a", "b", "c"]


def test_fills_wait_for_their_price_as_calls_do():
    s = Story(step("f", "write", for_each=list(range(9)), fill=["x"]), fills=True, limits={"tokens": 100})
    assert len(s.all(e.Filling)) == 4
    s.decides(Answer({"x": 1}), cost=Cost(tokens=150))
    assert (stopped_by(s), len(s.all(e.Filling)), s.sent) == ("limits.tokens", 4, [])


def test_a_check_is_not_asked_beyond_the_limit_on_calls():
    s = Story(planner=True, checks=True, limits={"calls": 1})
    s.plans(step("a"))
    assert (stopped_by(s), len(s.all(e.Consulted))) == ("limits.calls", 1)


def test_the_error_gives_the_final_figure_with_reads_under_way_and_undos():
    paid = step("a", "write", undo={"tool": "erase"})
    s = Story(paid, step("r"), step("z", after=["a"]), limits={"tokens": 1_000_000})
    s.returns("a", cost=Cost(tokens=1_234_567))
    s.withdrawals_finish(started=["r"])
    s.fails("r", Code.CANCELLED, cost=Cost(tokens=10))
    s.returns("undo:a", cost=Cost(tokens=100))
    assert s.report.cost.tokens == 1_234_677
    assert s.report.error.message.startswith("The run has used 1234677 tokens, and limits.tokens is 1000000.")


@pytest.mark.parametrize("tool", ["read", "put", "write"])
def test_a_call_that_timed_out_counts_once_and_in_full(tool):
    s = Story(step("a", tool))
    first = s.call("a")
    s.fails(first, Code.TIMEOUT, "running", cost=Cost(usd=2))
    s.wait(1)
    s.returns(first, cost=Cost(usd=3))
    assert s.returns(first, cost=Cost(usd=3)) == [] and s.report.cost.usd == 3


@pytest.mark.parametrize("overtaken_by", ["a cancel", "another request"])
def test_a_planners_reply_counts_though_nothing_waits_for_it(overtaken_by):
    s = Story(planner=True, policy={"queue_seconds": 5, "unavailable_after": 5})
    asked = s.consult
    s.cancel() if overtaken_by == "a cancel" else s.wait(7)
    reply = Decided(request=asked.request.id, intent=Answer(1), cost=Cost(usd=2))
    assert s.receive("default:read", reply) == []
    for _ in range(2):
        s.receive(asked.pool, reply)
    assert s.report.cost.usd == 2 and s.report.answer is None


def test_a_plan_whose_estimates_pass_the_budget_is_rejected():
    s = Story(step("a", estimate={"usd": 3}), limits={"usd": 2})
    assert (s.ending, s.sent) == (("failed", Code.INVALID_PLAN), [])


def test_time_runs_out_on_a_run_that_waits_for_a_person():
    s = Story(step("a", "send"), limits={"seconds": 60})
    s.wait(59)
    assert s.report.status == "waiting"
    s.wait(1)
    assert (stopped_by(s), s.asking) == ("limits.seconds", [])


def test_a_submission_cannot_widen_a_limit():
    s = Story(step("a"), limits={"seconds": 600}, policy={"limits": {"seconds": 10}})
    s.wait(10)
    s.withdrawals_finish()
    assert stopped_by(s) == "limits.seconds"


def test_undos_run_with_the_budget_used_up():
    s = Story(step("a", "write", undo={"tool": "erase"}), step("b", after=["a"]), limits={"usd": 1})
    s.returns("a", cost=Cost(usd=2))
    s.returns("undo:a")
    assert (stopped_by(s), s.statuses["a"]) == ("limits.usd", "undone")


TWICE = ["${a.text}", "and ${a.text}"]


@pytest.mark.parametrize(
    ("steps", "answer"),
    [([step("b", args={"x": TWICE})], None), ([step("b", for_each=TWICE)], None), ([], TWICE)],
)
def test_references_may_not_add_up_to_more_than_one_value(steps, answer):
    s = Story(step("a"), *steps, answer=answer, limits={"value_bytes": 100})
    s.returns("a", {"text": "x" * 60})
    assert (s.ending, len(s.sent)) == (("failed", Code.TOO_LARGE), 1)


def test_results_that_are_too_large_together_may_be_taken_one_by_one():
    later = step("g", args={"x": "${item}"}, for_each="${f}")
    s = Story(step("f", for_each=[1, 2]), later, limits={"value_bytes": 100})
    s.returns("f[0]", "x" * 60)
    s.returns("f[1]", "y" * 60)
    assert s.in_flight == ["g[0]", "g[1]"]
