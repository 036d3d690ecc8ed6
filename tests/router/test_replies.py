"""Which words may be the reply for the end user."""

import pytest

from planbus.runs.views import reply_of
from planbus_schemas import messages as m
from planbus_schemas.codes import Code
from planbus_schemas.intents import Answer, GiveUp
from planbus_schemas.outcomes import Failure
from support.story import Story, step


def test_a_rejection_is_no_reply():
    s = Story(planner=True)
    s.plans(step("a", after=["a"]))
    s.decides(GiveUp(s.state.triggers[-1].message))
    assert (s.report.status, reply_of(s.run)) == ("failed", None)


@pytest.mark.parametrize(
    ("error", "answer", "withheld"),
    [
        ("db refused user admin", "Done, after: db refused user admin", True),
        ("no", "No, your order is now on its way.", False),
        ("order 1", "Order 17 has shipped.", False),
    ],
)
def test_an_error_is_known_after_its_step_is_redefined_and_only_as_whole_words(error, answer, withheld):
    s = Story(step("a"), planner=True)
    s.receive("default:read", m.Failed(call=s.call("a").id, failure=Failure(Code.TOOL_ERROR, error)))
    s.plans(step("a", args={"n": 1}))
    s.returns("a")
    s.decides(Answer(answer))
    assert reply_of(s.run) == (None if withheld else answer)
