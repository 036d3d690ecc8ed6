import pytest

import planbus
from planbus.client import run_client
from support.services import plan, step


async def test_a_wait_that_times_out_says_where_to_look(nats):
    async with planbus.connect() as client:
        run = await client.submit("anything", run_id="unrouted")
        with pytest.raises(TimeoutError, match=r'"unrouted" has not ended within 0\.05 s.*planbus explain'):
            await run.result(timeout=0.05)


async def test_a_new_run_is_polled_only_if_its_outcome_may_have_been_missed(nats, monkeypatch):
    app = planbus.App()

    @app.tool(effect="read")
    async def echo(text: str) -> str:
        return text

    async with planbus.connect() as client, planbus.connect() as other, app.serve():
        polled, head = [], client._bus.log.head
        monkeypatch.setattr(client._bus.log, "head", lambda run_id: polled.append(run_id) or head(run_id))
        # Beyond a few listeners, a client hears the outcomes of all runs.
        heard = []
        for name in "abcd":
            await client._bus.notifications.on_outcome(name, heard.append)
        # No later poll would come to the rescue.
        monkeypatch.setattr(run_client, "_POLL_SECONDS", 60)
        work = plan(step("a", "echo", text="hi"), answer="${a}")

        assert (await (await client.submit(plan=work)).result(30)).answer == "hi"
        assert not polled

        ended = await client.submit(plan=work)
        await other.run(ended.id).result(30)
        await (await client.submit(plan=work)).result(30)
        assert (await ended.result(30)).answer == "hi"
        assert polled == [ended.id]
