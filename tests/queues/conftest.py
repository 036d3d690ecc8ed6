import asyncio
import time

import pytest

from planbus import Answer, App


@pytest.fixture
def app():
    """Each call of `work` notes its start, and ends when the test gives it a permit."""
    app = App()
    app.started, app.times, app.permits = [], [], asyncio.Semaphore(0)

    @app.tool(effect="write")
    async def work(name: str, gated: bool = True) -> int:
        app.started.append(name)
        app.times.append(time.time())
        if gated:
            await asyncio.wait_for(app.permits.acquire(), 30)
        return 1

    @app.tool(effect="read")
    async def add(n: int) -> int:
        app.started.append("add")
        return n + 1

    @app.planner
    async def planner(state):
        app.started.append("planner")
        return Answer(state.goal)

    def allow(count=10_000):
        for _ in range(count):
            app.permits.release()

    app.allow = allow
    return app
