from planbus_schemas.codes import Code
from support.story import Story, step


def test_each_answer_wakes_only_its_own_step():
    s = Story(*(step(name) for name in "abc"))
    for name in "abc":
        s.asks(name)
    assert (s.report.status, s.in_flight) == ("waiting", [])
    for name in "cba":
        s.answer(name, name.upper())
        assert (s.in_flight, s.call(name).answers) == ([name], [name.upper()])
        s.returns(name)
    assert s.ending == ("succeeded", None)


def test_answers_pile_up_under_one_key_and_one_approval_and_use_no_retry():
    s = Story(step("a", "send"), policy={"retries": {"attempts": 1}})
    s.approve("a")
    for answer in ("12A", None):
        s.asks("a")
        s.answer("a", answer)
    assert [call.answers for call in s.calls("a")] == [[], ["12A"], ["12A", None]]
    assert len({call.idempotency_key for call in s.calls("a")}) == 1


def test_only_the_first_answer_that_fits_the_schema_counts():
    s = Story(step("a"))
    s.asks("a", schema={"enum": ["left", "right"]})
    question = s.question("a")
    assert s.answer(question, "up") == s.approve(question) == []
    s.answer(question, "left")
    assert s.answer(question, "right") == []
    assert s.call("a").answers == ["left"]


def test_a_fallback_does_not_get_the_answers_of_the_tool_before_it():
    s = Story(step("a", fallbacks=[{"tool": "cache"}]))
    s.asks("a")
    s.answer("a", "yes")
    s.fails("a")
    assert (s.call("a").tool, s.call("a").answers) == ("cache", [])


def test_a_question_that_nothing_could_answer_fails_the_step():
    s = Story(step("a"))
    s.asks("a", schema={"type": "nonsense"})
    assert s.ending == ("failed", Code.INVALID_RESULT)
