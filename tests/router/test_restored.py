"""A restored run may have gone on after its backup, so nothing that is not idempotent starts unasked."""

from planbus.runs.apply import apply
from planbus_schemas import events as e
from planbus_schemas.codes import Code
from support.story import Story, step


def restored(s):
    for run in s.run, s.bench.replayed:
        apply(run, e.RunRestored(taken_at=1.0), s.bench.now)
    return s


def after_a_read(*steps, **options):
    s = restored(Story(step("first"), *(each | {"after": ["first"]} for each in steps), **options))
    s.returns("first", [1, 2])
    return s


def test_what_is_idempotent_goes_on_and_each_other_call_is_asked_about():
    s = after_a_read(step("put", "put"), step("each", "write", for_each="${first}"))
    assert (s.in_flight, s.asking, s.calls("each[0]")) == (["put"], [("unknown_outcome", "each[0]")], [])
    s.answer("each[0]", "succeeded")
    s.answer("each[1]", "retry")
    assert [call.step for _, call in s.sent] == ["first", "put", "each[1]"]


def test_an_answer_on_a_call_covers_neither_its_fallback_nor_a_later_restore():
    s = after_a_read(step("a", "write", fallbacks=[{"tool": "erase"}]))
    s.answer("a", "failed")
    assert (s.question("a").tool, s.calls("a")) == ("erase", [])
    restored(s).answer("a", "retry")
    assert (s.asking, s.calls("a")) == ([("unknown_outcome", "a")], [])


def test_an_undo_is_asked_about():
    s = Story(step("a", "put", undo={"tool": "erase"}), step("b", after=["a"]))
    s.returns("a")
    restored(s).fails("b")
    assert (s.asking, s.calls("undo:a")) == ([("unknown_outcome", "undo:a")], [])


def test_a_tool_settles_a_step_that_the_backup_had():
    s = after_a_read(step("a", "charge"))
    s.fails("a", Code.TOOL_ERROR)
    s.wait(5)
    assert ([call.settle for call in s.calls("a")], s.asking) == ([True, False], [])


def test_but_not_one_that_was_planned_since_whose_key_may_differ():
    s = restored(Story(planner=True))
    s.plans(step("first"), step("a", "charge", after=["first"]))
    restored(s).returns("first")
    assert (s.calls("a"), s.asking) == ([], [("unknown_outcome", "a")])
