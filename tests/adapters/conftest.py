import pytest

from support.agents import FRAMEWORKS
from support.model_server import ModelServer


@pytest.fixture(params=FRAMEWORKS)
def framework(request):
    return request.param


@pytest.fixture
def model():
    with ModelServer() as server:
        yield server
