"""An adapted agent hears of a corrected call, and its model's spending is listed under that model."""

from planbus import App
from planbus.testing import simulate
from support.agents import agent_for, results
from support.scripted import call
from support.services import eventually


def shop(framework, model, paid):
    def refund(order: int, usd: int) -> str:
        """Refund an order."""
        paid.append((order, usd))
        return "refunded"

    app = App("shop")
    app.agent(agent_for(framework, model.url, refund), price=(1000, 1000))
    return app


def test_the_agent_is_told_of_a_correction_with_the_result(framework, model):
    model.script, paid = [call("refund", order=17, usd=100), "Done."], []
    run = simulate(shop(framework, model, paid), "Refund 17").approve(args={"usd": 80})
    assert (run.answer, paid) == ("Done.", [(17, 80)])
    [told] = results(model.requests[1])
    assert told.startswith("refunded An approver changed the call") and "80" in told


async def test_its_spending_is_listed_under_its_model(framework, model, client):
    model.script = ["Hello."]
    async with shop(framework, model, []).serve():
        await (await client.submit("Hi", app="shop", principal={"tenant": "acme"})).result(30)

        async def listed():
            return (await client.usage()).spending

        [spend] = await eventually(listed)
    assert (spend.tenant, spend.app, spend.usd, spend.tokens) == ("acme", "shop", 0.12, 120)
    assert spend.model == model.requests[0].body["model"]
