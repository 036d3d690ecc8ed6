"""`when`, skipped steps, and references by an item's position."""

import pytest

from planbus_schemas import events as e
from planbus_schemas.intents import Answer, Continue
from support.story import Story, step

OK = {"${check.ok}": {"const": True}}


def guarded(*more, **settings):
    return Story(step("check"), step("act", "write", when=OK), *more, **settings)


def test_a_step_runs_only_if_every_condition_fits():
    both = OK | {"${check.n}": {"minimum": 1}}
    for value, runs in [
        ({"ok": True, "n": 1}, True),
        ({"ok": True, "n": 0}, False),
        ({"ok": 1, "n": 1}, False),
    ]:
        story = Story(step("check"), step("act", when=both))
        story.returns("check", value)
        assert story.statuses["act"] == ("running" if runs else "skipped")


def test_a_skip_spreads_by_reference_and_not_by_after():
    story = guarded(
        step("uses", args={"x": "${act.id}"}),
        step("uses_that", args={"x": "${uses}"}),
        step("undoes", undo={"tool": "erase", "args": {"x": "${act}"}}),
        step("follows", after=["act"]),
        step("otherwise", args={"x": "${act.id[0]}", "y": "is ${act}"}, when={"${act}": {"type": "null"}}),
        answer={"id": "${act.id}", "follows": "${follows}"},
    )
    story.returns("check", {"ok": False})
    assert story.in_flight == ["follows", "otherwise"]
    assert story.call("otherwise").args == {"x": None, "y": "is null"}
    assert {key: each.skipped for key, each in story.report.steps.items() if each.status == "skipped"} == {
        "act": '${check.ok} does not fit {"const":true}',
        "uses": '"act" was skipped',
        "uses_that": '"uses" was skipped',
        "undoes": '"act" was skipped',
    }
    story.returns("follows", 1)
    story.returns("otherwise")
    assert story.ending == ("succeeded", {"id": None, "follows": 1})


def test_a_failed_optional_step_reads_as_null_and_a_missing_field_is_an_error():
    story = Story(step("check", optional=True), step("act", when=OK), answer="done")
    story.fails("check")
    assert story.ending == ("succeeded", "done") and story.statuses["act"] == "skipped"
    story = Story(step("check"), step("act", when=OK, fallbacks=[{"tool": "write"}]))
    story.returns("check", {"okay": True})
    assert story.ending == ("failed", "bad_reference") and not story.calls("act")


def test_a_condition_too_costly_to_check_fails_its_step():
    story = Story(step("check"), step("act", when={"${check}": {"pattern": r"^(a|aa)+\1$"}}))
    story.returns("check", "a" * 5_000 + "b")
    assert story.ending == ("failed", "too_large") and "cannot be checked" in story.report.error.message


def test_a_skipped_step_needs_no_approval_budget_delay_read_or_undo():
    costly = {
        "estimate": {"usd": 5},
        "delay": 10**8,
        "assumes": {"k": {"const": 1}},
        "undo": {"tool": "erase"},
    }
    steps = step("check"), step("act", "send", when=OK, **costly), step("last", after=["act"])
    story = Story(*steps, limits={"steps": 2, "calls": 2, "usd": 1})
    story.returns("check", {"ok": False})
    story.fails("last")
    assert story.ending == ("failed", "tool_error")
    assert not [each for each in story.events if isinstance(each, e.QuestionAsked | e.Looking | e.UndoBegan)]


def triage(**settings):
    return Story(
        step("verdict", args={"doc": "${item}"}, for_each=["a", "b", "c"]),
        step(
            "ticket",
            "write",
            {"doc": "${item}"},
            for_each=["a", "b", "c"],
            when={"${verdict[item].keep}": {"const": True}},
            undo={"tool": "erase", "args": {"why": "${verdict[item].why}"}},
        ),
        step("link", args={"ticket": "${ticket[item]}", "doc": "${item}"}, for_each=["a", "b", "c"]),
        answer=["${ticket}", "${link}"],
        **settings,
    )


def judge(story, *keep):
    for index, each in enumerate(keep):
        story.returns(f"verdict[{index}]", {"keep": each, "why": index})


def test_skipped_items_leave_the_list_but_positions_stay():
    story = triage(limits={"steps": 7})
    judge(story, True, False, True)
    story.returns("ticket[2]", "T-c")
    story.returns("ticket[0]", "T-a")
    assert [story.call(key).args for key in story.in_flight] == [
        {"ticket": "T-a", "doc": "a"},
        {"ticket": "T-c", "doc": "c"},
    ]
    story.returns("link[0]", 0)
    story.returns("link[2]", 2)
    assert story.ending == ("succeeded", [["T-a", "T-c"], [0, 2]])
    assert story.report.steps["link[1]"].skipped == '"ticket" was skipped for this item'


def test_only_the_items_that_ran_are_undone_each_with_its_own_position():
    story = triage()
    judge(story, False, False, True)
    story.returns("ticket[2]")
    story.fails("link[2]")
    assert story.call("undo:ticket[2]").args == {"why": 2}
    story.returns("undo:ticket[2]")
    assert story.ending == ("failed", "tool_error") and story.statuses["ticket"] == "undone"


def test_the_review_of_a_plan_lists_no_call_that_will_be_skipped():
    story = triage(policy={"review_plan": True})
    judge(story, True, False, True)
    assert [call.step for call in story.question().calls] == ["ticket[0]", "ticket[2]"]


def test_lists_of_different_lengths_fail_before_any_item_starts():
    story = Story(
        step("docs"),
        step("a", for_each=[1, 2]),
        step("b", args={"x": "${a[item]}"}, for_each="${docs}"),
    )
    for key in "a[0]", "a[1]":
        story.returns(key)
    story.returns("docs", [1])
    assert story.ending == ("failed", "bad_reference") and not story.calls("b[0]")
    assert 'this step has 1 items and "a" has 2' in story.report.error.message


def test_a_for_each_over_a_skipped_step_is_skipped_whatever_its_own_condition():
    story = guarded(step("each", for_each="${act.rows}", when={"${item}": {"minimum": 1}}), answer="${each}")
    story.returns("check", {"ok": False})
    assert story.ending == ("succeeded", None) and story.statuses["each"] == "skipped"


def test_a_revision_may_repeat_a_skipped_step_whose_references_would_not_resolve():
    steps = step("check"), step("act", args={"id": "${check.order.id}"}, when=OK)
    story = Story(*steps, planner=True)
    story.returns("check", {"ok": False})
    assert story.state.statuses["act"] == "skipped" and "act" not in story.state.results
    story.plans(*steps, step("more"), answer="${more}")
    assert story.in_flight == ["more"] and len(story.all(e.StepSkipped)) == 1


def test_a_revision_that_defines_a_skipped_step_again_revives_all_that_it_had_skipped():
    later = step("b", args={"x": "${act}"}), step("c", args={"x": "${b}"})
    story = guarded(*later, planner=True)
    story.returns("check", {"ok": False})
    story.plans(step("act", "write"), *later, answer="${c}")
    for key in "act", "b", "c":
        story.returns(key, key)
    assert story.ending == ("succeeded", "c")


def test_an_answer_cannot_rest_on_a_skipped_step():
    story = guarded(planner=True)
    story.returns("check", {"ok": False})
    story.decides(Answer("refunded", ["act"]))
    assert story.consulting == "rejected"
    story.decides(Continue())
    assert story.ending == ("succeeded", None)


@pytest.mark.parametrize(("mode", "again"), [("off", []), ("on", ["act"])])
def test_a_fork_keeps_a_skip_unless_its_condition_changed(mode, again):
    steps = (
        step("act", when={"${input.mode}": {"const": "on"}}),
        step("next", after=["act"]),
        step("last", after=["next"]),
    )
    story = Story(*steps, input={"mode": "off"})
    story.returns("next")
    story.fails("last")
    assert story.fork(input={"mode": mode}).in_flight == (again or ["last"])


def test_a_fork_keeps_skipped_items_out_of_the_list():
    story = triage()
    judge(story, False, True, False)
    story.returns("ticket[1]", "T-b")
    story.returns("link[1]", 1)
    fork = story.fork(before="link")
    fork.returns("link[1]", "anew")
    assert fork.ending == ("succeeded", [["T-b"], ["anew"]]) and len(fork.sent) == 1


def test_a_condition_guards_another_in_any_order():
    story = Story(step("check"), step("act", when=OK | {"${check}": {"required": ["ok"]}}), answer=1)
    story.returns("check", {})
    assert story.statuses["act"] == "skipped"


def test_a_new_condition_applies_to_items_that_an_earlier_version_had_done():
    each = step("each", args={"n": "${item}"}, for_each=[1, 2, 3])
    story = Story(each, planner=True)
    story.returns("each[0]", 1)
    story.returns("each[1]", 2)
    story.fails("each[2]")
    story.plans(each | {"when": {"${item}": {"const": 2}}}, answer="${each}")
    assert story.ending == ("succeeded", [2]) and len(story.sent) == 3
