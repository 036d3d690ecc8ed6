"""A code planner that asks a model is held to the run's budget."""

import planbus
from planbus import App, ModelPlanner
from planbus.testing import simulate
from support.model_server import ModelServer
from support.scripted import give_up


def asking(server, options=""):
    app, model = App(), ModelPlanner(server.name + options)

    @app.planner
    async def plan(state):
        await model(state)
        return await model(state)

    return app


async def test_its_models_cost_counts_when_served(nats):
    with ModelServer(then=give_up()) as server:
        async with asking(server, ",price=1/1").serve(), planbus.connect() as client:
            run = await client.submit("go")
            await run.result()
            cost = (await run.status()).cost
        assert len(server.requests) == 2 and cost.tokens == 240 and cost.usd > 0


def test_a_limit_in_dollars_refuses_its_unpriced_model():
    with ModelServer(then=give_up()) as server:
        run = simulate(asking(server), "go", limits={"usd": 1})
        assert server.requests == [] and "price=" in run.error.message
