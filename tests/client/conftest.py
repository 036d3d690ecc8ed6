import pytest

import planbus
from support.chat_app import chat_app


@pytest.fixture
async def client(nats):
    async with planbus.connect() as client:
        yield client


@pytest.fixture
def chat():
    return chat_app()
