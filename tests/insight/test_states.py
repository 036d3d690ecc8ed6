from planbus.insight.states import State
from planbus_schemas.codes import StepStatus


def test_every_status_of_a_step_is_a_state():
    """An enum cannot be extended, so `State` repeats them."""
    assert [State(status) for status in StepStatus] == list(StepStatus)
