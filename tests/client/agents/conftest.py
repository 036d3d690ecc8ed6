import pytest

import planbus


@pytest.fixture
async def client(nats):
    async with planbus.connect(author="ann") as client:
        yield client


@pytest.fixture
async def echo(client):
    """Runs a one-step plan to its end, and gives its outcome."""
    app = planbus.App()

    @app.tool(effect="read")
    async def echo(value: int | str) -> int | str:
        return value

    async def run(value=1, **options):
        plan = {"steps": [{"id": "a", "tool": "echo", "args": {"value": value}}], "answer": "${a}"}
        return await (await client.submit(plan=plan, **options)).result(60)

    async with app.serve():
        yield run
