"""A worker that starts before any router has made the namespace."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from planbus_bus.bus import open_bus
from planbus_bus.transport.problems import Problems
from support.secured import secured
from support.services import eventually


@pytest.fixture
def place(tmp_path):
    with secured(tmp_path) as place:
        yield place


async def test_the_wait_for_a_router_is_a_problem_until_one_comes(place, monkeypatch):
    monkeypatch.setattr("planbus_bus.provisioning.streams._AWAITED_TRIES", 1)
    problems = Problems()
    async with AsyncExitStack() as stack:
        worker = place.login(
            "reader", open_bus(None, None, name="test", retry_timeout=None, problems=problems)
        )
        starting = asyncio.create_task(stack.enter_async_context(worker))
        stack.callback(starting.cancel)
        await eventually(lambda: "Waiting for a router" in " ".join(problems.current()))
        await stack.enter_async_context(
            place.login("router", open_bus(None, None, name="test", retry_timeout=20))
        )
        await starting
        assert problems.current() == []
