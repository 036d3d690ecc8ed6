"""A parent and its child runs, with each message between them carried by hand."""

import pytest
from msgspec.structs import replace

from planbus.router.core import parent_link
from planbus.router.core.commands import PollChild, SendToRun
from planbus_schemas import events as e
from planbus_schemas import messages as m
from planbus_schemas.intents import Answer, Ask, Continue, GiveUp, Propose
from planbus_schemas.outcomes import Cost, Question
from planbus_schemas.tools import ToolSpec
from support.story import TOOLS, Story, plan, step


def child(id="sub", app="team", goal="help", **fields):
    return {"id": id, "app": app, "goal": goal, **fields}


class Family:
    def __init__(self, *steps, answer="done", pinned=None, **more):
        self.parent = Story(*steps, answer=answer, begin=False, **more)
        self.stories, self._carried = {self.parent.run.id: self.parent}, set()
        theirs = [ToolSpec(name=t.name, app="team", effect=t.effect, idempotent=t.idempotent) for t in TOOLS]
        planner = ToolSpec(name="@planner", app="team", description="Helps.")
        self.parent.environment.pools |= {spec.pool: spec for spec in [*theirs, planner]}
        self.parent.submission.policy = pinned
        self.parent.submit()
        self.carry()

    def sent_between(self):
        return [
            (s, each) for s in self.stories.values() for each in s.commands if isinstance(each, SendToRun)
        ]

    def carry(self, until=lambda payload: False):
        while fresh := [
            (story, each) for story, each in self.sent_between() if each.name not in self._carried
        ]:
            sender, message = fresh[0]
            if until(message.payload):
                break
            self._carried.add(message.name)
            if message.run_id not in self.stories:
                self.stories[message.run_id] = Story(bench=sender.bench.for_run(message.run_id), begin=False)
            self.stories[message.run_id].receive("router", message.payload)
        return self.parent

    def of(self, key="sub", parent=None):
        return self.stories[(parent or self.parent).report.steps[key].child]

    def planned(self, *steps, key="sub"):
        self.of(key).plans(*steps, answer="theirs")
        self.carry()
        return self.of(key)

    def play(self, steps_of, cost=None, planning=None):
        """In rounds, each planner and tool that is at work replies, until none is."""
        self.finished, self.widths = [], []
        while True:
            self.carry()
            calls = [
                (s, key)
                for s in self.stories.values()
                for key in s.in_flight
                if not s.report.steps[key].child
            ]
            asked = [story for story in self.stories.values() if story.consulting]
            if not (calls or asked):
                return self.parent.report
            self.finished += calls
            self.widths.append(len(calls))
            for story, key in calls:
                story.returns(key, cost=cost)
            for story in asked:
                story.decides(Propose(plan(*steps_of(story.run), answer="theirs")), cost=planning)


def test_a_child_gets_its_goal_and_input_and_yields_its_answer_and_cost():
    job = child(goal="help ${who}", args={"name": "${who}"})
    family = Family(step("who"), job, answer="${sub}", principal={"id": 7})
    family.parent.returns("who", "${ann}")
    family.carry()
    sub = family.of()
    assert (sub.state.goal, sub.state.input) == ("help ${ann}", {"name": "${ann}"})
    assert (sub.run.submission.principal, sub.report.parent) == ({"id": 7}, family.parent.run.id)
    sub.decides(Answer(42), cost=Cost(0.5, 10))
    assert family.carry().ending == ("succeeded", 42) and family.parent.report.cost == Cost(0.5, 10)


def test_every_message_between_them_is_idempotent_in_any_order():
    family = Family(child())
    sub = family.planned(step("a", "send"))
    family.parent.approve("sub")
    family.carry()
    sub.returns("a", cost=Cost(1, 1))
    family.carry()
    for _, message in reversed(family.sent_between()):
        assert family.stories[message.run_id].receive("router", message.payload) == []
    assert len(sub.sent) == 1 and family.parent.report.cost == Cost(1, 1)


def test_no_executor_can_speak_for_a_child_and_no_client_can_start_one():
    family = Family(child())
    assert family.parent.receive("team:@run", m.Returned(call=family.parent.last(e.Dispatched).call)) == []
    forged = Story(planner=True, parent=m.Parent(run_id="other", step="sub", depth=0, home="default"))
    assert forged.ending == ("failed", "invalid_submission") and forged.report.parent is None


def test_a_child_inherits_what_is_left_and_what_binds_its_parent():
    bounds = {"limits": {"usd": 2, "seconds": 100}, "tools": ["read", "team:put"], "grant": {"tools": {}}}
    family = Family(step("a"), child(after=["a"]), **bounds)
    family.parent.wait(10)
    family.parent.returns("a", cost=Cost(0.5, 0))
    family.carry()
    limits = family.of().last(e.RunStarted).limits
    assert (limits.usd, limits.seconds) == (1.5, 90)
    assert set(family.of().state.tools) == {"default:read", "put"}
    sub = family.planned(step("theirs", "put"), step("ours", "default:read"))
    assert (sub.call("theirs").grant, sub.call("ours").grant) == (None, {"tools": {}})


def test_a_pinned_policy_goes_to_the_child_even_at_a_service_router():
    family = Family(child(), pinned={"repairs": 1})
    assert family.of().run.submission.policy == {"repairs": 1} and family.of().consulting == "start"


def series(count, tool="write"):
    return step("work", tool, {"n": "${item}"}, for_each=list(range(count)), concurrency=1)


@pytest.mark.parametrize(("unit", "cost"), [("usd", Cost(usd=0.3)), ("tokens", Cost(tokens=300))])
@pytest.mark.parametrize("depth", [1, 2])
def test_children_side_by_side_pass_the_budget_by_one_call_at_most_and_the_figure_is_true(unit, cost, depth):
    each = getattr(cost, unit)
    family = Family(child(for_each=[1, 2, 3, 4]), limits={unit: type(each)(each * 10 / 3)})
    report = family.play(lambda run: [child(for_each=[1, 2])] if run.depth < depth else [series(3)], cost)
    assert len(family.finished) == 4
    assert (report.error.code, getattr(report.cost, unit)) == ("budget_exceeded", 4 * each)
    assert f"have used {4 * each:g} {unit}, and limits.{unit}" in report.error.message


def test_a_parent_that_spends_beside_its_children_shares_the_same_budget():
    family = Family(child(for_each=[1, 2]), series(9, "team:write"), limits={"usd": 1})
    report = family.play(lambda run: [series(9)], Cost(usd=0.25))
    assert (report.error.code, report.cost.usd, len(family.finished)) == ("budget_exceeded", 1, 4)


def test_what_an_overdraft_leaves_of_its_reservation_pays_for_no_other_call():
    family = Family(child(), limits={"usd": 1})
    last = step("c", after=["b"], estimate={"usd": 0.1})
    report = family.play(lambda run: [step("a"), step("b", after=["a"]), last], Cost(usd=0.6))
    assert (report.error.code, report.cost.usd) == ("budget_exceeded", 1.2)


@pytest.mark.parametrize(("usd", "calls"), [(1.2, 1), (0.1, 2)])
def test_an_overdraft_for_an_unknown_price_is_asked_for_again_once_the_price_is_known(usd, calls):
    family = Family(child(), limits={"usd": 1})
    sub = family.of()
    sub.plans(step("a", "write"), step("b", "write"), answer="done")
    family.carry(until=lambda payload: sub.in_flight and isinstance(payload, m.ChildAllowance))
    assert sub.in_flight == ["a"] and family.parent.last(e.AllowanceGiven).allowance.overdraft
    sub.returns("a", cost=Cost(usd=usd))
    family.carry()
    assert len(sub.sent) == calls


def test_the_planners_of_children_share_it_too():
    family = Family(child(for_each=list(range(8))), limits={"usd": 1})
    report = family.play(lambda run: [step("a")], planning=Cost(usd=0.4))
    assert (report.error.code, report.cost.usd) == ("budget_exceeded", 1.2)


@pytest.mark.parametrize("unit", ["steps", "calls"])
def test_a_tree_that_never_ends_stops_exactly_at_its_limit(unit):
    family = Family(child(for_each=[1, 2, 3]), limits={unit: 25})
    report = family.play(lambda run: [step("a", "write"), child(for_each=[1, 2], after=["a"])])
    kinds = (e.Dispatched, e.Consulted) if unit == "calls" else e.Dispatched
    assert sum(len(story.all(kinds)) for story in family.stories.values()) == 25
    assert report.error.code == "budget_exceeded" and f"limits.{unit} is 25" in report.error.message


@pytest.mark.parametrize("limits", [{"usd": 1.4}, {"steps": 18}, {"calls": 22}])
@pytest.mark.parametrize("greedy", ["sub[0]", "sub[3]"])
def test_a_job_that_fits_exactly_succeeds_however_uneven_its_children(limits, greedy):
    family = Family(child(for_each=[1, 2, 3, 4]), limits=limits)
    report = family.play(lambda run: [series(11 if run.submission.parent.step == greedy else 1)], Cost(0.1))
    assert (report.status, report.cost.usd) == ("succeeded", 1.4)


def test_what_a_waiting_child_was_given_goes_to_one_that_needs_it():
    family = Family(child("idle"), child("busy"), limits={"steps": 12})
    family.planned(step("a", "send"), key="idle")
    family.play(lambda run: [series(9)])
    assert (len(family.finished), family.parent.report.status) == (9, "waiting")
    family.parent.approve("idle")
    assert family.play(lambda run: []).status == "succeeded"


def test_under_default_limits_all_children_work_at_once_and_none_has_to_ask():
    family = Family(child(for_each=list(range(30))))
    subs = [family.planned(step("a", for_each=[1, 2, 3]), key=f"sub[{n}]") for n in range(30)]
    assert all(len(sub.in_flight) == 3 for sub in subs) and family.parent.all(e.AllowanceGiven) == []


@pytest.mark.slow
def test_under_an_ample_budget_children_work_at_once_as_soon_as_prices_are_known():
    family = Family(child(for_each=list(range(21))), limits={"usd": 100})
    family.play(lambda run: [series(1)], Cost(usd=0.1))
    assert max(family.widths) >= 15 and family.parent.ending == ("succeeded", "done")


def test_a_child_that_waits_for_budget_does_not_count_as_waiting_for_a_person():
    family = Family(step("slow"), child(), limits={"usd": 1})
    assert (family.of().consulting, family.of().report.status) == (None, "planning")
    family.parent.returns("slow")
    family.carry()
    sub = family.of()
    sub.plans(step("a", "send"), step("b", "write"), answer=1)
    assert (sub.asking, sub.report.status) == ([], "running")
    family.carry()
    assert (sub.in_flight, family.parent.report.status) == (["b"], "running")


def test_a_child_of_the_release_has_no_allowance_and_keeps_to_its_own_limits():
    family = Family(child(), limits={"usd": 1})
    submission = next(each.payload for _, each in family.sent_between())
    submission = replace(submission, parent=replace(submission.parent, allowance=None))
    old = Story(bench=family.parent.bench.for_run("old"), begin=False)
    old.receive("router", submission)
    old.plans(series(3))
    old.returns("work[0]", cost=Cost(usd=0.5))
    old.returns("work[1]", cost=Cost(usd=0.5))
    assert old.ending == ("failed", "budget_exceeded")


def test_depth_is_bounded_and_the_deepest_planner_is_offered_no_app():
    family = Family(child(), planner=True, policy={"limits": {"depth": 1}})
    assert family.parent.state.apps == {"team": "Helps."} and family.of().state.apps == {}
    sub = family.planned(child(app="default"))
    assert "limits.depth is 1" in sub.state.triggers[-1].message


@pytest.mark.parametrize(
    ("job", "message_part"),
    [
        (child(app="taem"), 'there is no app "taem" with a planner. Did you mean "team"?'),
        (child(goal="${nothing}"), 'there is no step "nothing"'),
        (child(goal=" "), '"goal" is missing'),
        ({"id": "sub", "goal": "help"}, '"app" is missing'),
        ({"id": "sub"}, '"tool" is missing'),
        (child(fill=["x"]), '"fill" is for the arguments of a tool'),
    ],
)
def test_a_faulty_child_step_is_rejected(job, message_part):
    parent = Family(job).parent
    parent.wait(5)
    (problem,) = parent.last(e.PlanRejected).problems
    assert message_part in problem.message


@pytest.mark.parametrize("at_the_parent", [True, False])
def test_a_grandchilds_approval_is_listed_once_and_answered_at_either_end(at_the_parent):
    family = Family(child())
    middle = family.planned(child("deeper"))
    last = family.of("deeper", middle)
    last.plans(step("a", "send", {"to": "bo"}), answer=1)
    parent = family.carry()
    (question,) = parent.report.questions
    assert parent.report.status == "waiting"
    assert (question.step, question.tool, question.args) == ("sub", "team:send", {"to": "bo"})
    assert [c for s in family.stories.values() for c in s.commands if isinstance(c, Question)] == [question]
    if at_the_parent:
        parent.approve(question)
        assert parent.report.status == "running" and parent.deny(question) == []
    else:
        last.approve("a")
    family.carry()
    assert last.in_flight == ["a"] and parent.report.questions == []
    assert (parent.last(e.QuestionClosed).how, parent.last(e.QuestionClosed).by) == ("approved", "ann")


def test_a_childs_planner_gets_its_answer_and_the_parents_does_not():
    family = Family(child())
    family.of().decides(Ask("which?", {"type": "integer"}))
    assert family.carry().answer("sub", "text") == []
    family.parent.answer("sub", 3)
    family.carry()
    assert (family.of().state.answers, family.parent.state.answers) == ([3], [])


def test_many_questions_reach_the_parent_a_few_at_a_time():
    family = Family(child())
    family.planned(step("a", "send", for_each=list(range(parent_link.MAX_RELAYED + 1))))
    family.parent.approve("sub")
    assert len(family.carry().report.questions) == parent_link.MAX_RELAYED
    assert family.parent.report.questions[-1].child.question == f"q{parent_link.MAX_RELAYED + 1}"


def test_a_cancelled_parent_stays_for_the_questions_of_its_childs_undo():
    family = Family(child())
    sub = family.planned(step("a", "write", undo={"tool": "send"}), step("b", "send", after=["a"]))
    sub.returns("a")
    stale = family.carry().question("sub")
    family.parent.cancel()
    assert family.parent.approve(stale) == []
    assert family.carry().report.status == "waiting"
    family.parent.approve("sub")
    family.carry()
    sub.returns("undo:a")
    assert family.carry().ending == ("cancelled", "cancelled") and sub.calls("b") == []


def test_a_failing_parent_lets_its_childs_side_effect_finish_and_names_it():
    family = Family(child(), step("x"))
    sub = family.planned(step("a", "write"), step("b", after=["a"]))
    family.parent.fails("x")
    family.carry()
    sub.withdrawals_finish(started=["a"])
    assert family.carry().report.status == "running"
    sub.returns("a")
    assert '"sub" left side effects in its child run' in family.carry().report.error.message


@pytest.mark.parametrize("layer", ["planner", "executor", "router"])
def test_a_childs_failure_keeps_its_layer(layer):
    family = Family(child())
    sub = family.of()
    if layer == "router":
        sub.cancel()
    elif layer == "planner":
        sub.decides(GiveUp("no idea"))
    else:
        family.planned(step("a")).fails("a")
        sub.decides(Continue())
    assert family.carry().ending == ("failed", "child_failed") and family.parent.report.error.layer == layer


def test_a_child_that_did_nothing_goes_on_to_the_fallback():
    family = Family(child(fallbacks=[{"tool": "cache"}]))
    family.of().decides(GiveUp("no"))
    assert family.carry().call("sub").tool == "cache"


def test_a_child_that_left_effects_is_neither_passed_over_nor_started_again_by_accident():
    job = child(optional=True, fallbacks=[{"tool": "cache"}], undo={"tool": "erase"})
    family = Family(job, planner=True)
    sub = family.planned(step("a", "write", observe=True))
    sub.returns("a")
    sub.decides(GiveUp("no"))
    parent = family.carry()
    assert parent.consulting == "failure" and parent.sent == []
    parent.plans(job)
    assert parent.last(e.PlanRejected).problems[0].kind == "repeats_effect" and len(parent.run.children) == 1
    parent.plans(job | {"again": True})
    assert len(parent.run.children) == 2 and not parent.asking


def test_a_fork_names_what_a_grandchild_did_before_it_starts_the_child_again():
    family = Family(child())
    middle = family.planned(child("deeper"))
    last = family.of("deeper", middle)
    last.plans(step("a", "write", {"usd": 5}), step("b"), answer=1)
    last.returns("a")
    last.returns("b")
    assert family.carry().fork().ending == ("succeeded", "done")
    fork = family.parent.fork(before="sub")
    assert 'took effect (team:write {"usd": 5})' in fork.question("sub").text and not fork.run.children
    direct = family.parent.fork(step("own", "team:write", {"usd": 5}), step("new", "team:write", {"usd": 6}))
    assert direct.asking == [("approval", "own")] and direct.in_flight == ["new"]


def test_a_childs_uncertain_call_is_the_parents_unknown_outcome_until_its_late_result():
    family = Family(child(optional=True), answer="${sub}")
    sub = family.planned(step("a", "write"))
    sub.cancel()
    sub.withdrawals_finish(started=["a"])
    assert family.carry().asking == [("unknown_outcome", "sub")]
    sub.fails("a")
    assert family.carry().ending == ("succeeded", None)


def test_a_child_whose_log_is_gone_is_found_out():
    family = Family(child())
    family.planned(step("a", "send"))
    parent = family.parent
    parent.wait(86_400)
    sought = [command for command in parent.commands if isinstance(command, PollChild)]
    assert 5 < len(sought) < 15
    parent.receive("router", m.ChildReport(child=sought[0].child))
    assert parent.asking == [("unknown_outcome", "sub")]


def test_a_revision_keeps_a_running_child_and_its_question():
    family = Family(child(), step("x", observe=True), planner=True)
    family.planned(step("a", "send"))
    family.parent.returns("x")
    family.parent.plans(step("y", args={"got": "${sub}"}), answer="${y}")
    family.parent.approve("sub")
    family.carry()
    family.of().returns("a")
    assert family.carry().call("y").args == {"got": "theirs"}


def test_only_its_steps_own_undo_takes_back_a_child_that_succeeded():
    family = Family(child(undo={"tool": "erase", "args": {"what": "${sub}"}}), step("x", after=["sub"]))
    sub = family.planned(step("a", "write", undo={"tool": "erase"}))
    sub.returns("a")
    family.carry().fails("x")
    assert family.carry().call("undo:sub").args == {"what": "theirs"} and sub.calls("undo:a") == []
