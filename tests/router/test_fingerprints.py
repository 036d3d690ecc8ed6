import pytest

from planbus.runs.repeats import fingerprints


@pytest.mark.parametrize("number", [0.0, -0.0, 20.0, -3.0, 1e15, 1e16, 1.5e300])
def test_a_whole_float_is_the_same_call_as_its_integer(number):
    for shape in (lambda n: {"a": n}, lambda n: {"a": [n]}, lambda n: {"a": [{"b": n, "c": 0.5}]}):
        assert fingerprints("p", shape(number)) == fingerprints("p", shape(int(number)))
