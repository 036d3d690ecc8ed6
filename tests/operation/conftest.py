import pytest

import planbus
from support.depot import depot


@pytest.fixture
async def client(nats):
    async with planbus.connect(author="ann") as client:
        yield client


@pytest.fixture
async def app():
    return depot()
