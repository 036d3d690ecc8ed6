import pytest

from support.chat_app import chat_app


@pytest.fixture
def chat():
    return chat_app()
