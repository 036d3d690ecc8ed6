"""Each of the example's agents, with each role and the server in a process of its own."""

from pathlib import Path

import pytest

import planbus
from support.collector import Collector
from support.model_server import ModelServer
from support.scripted import call
from support.servers import Server
from support.services import Services, asked, eventually

EXAMPLE = Path(__file__).parents[2] / "examples/adapters"
APPS = ["with_pydantic_ai.py", "with_openai_agents.py", "with_langchain.py"]


def last_result(request):
    return f"The shop says: {request.body['messages'][-1]['content']}"


@pytest.mark.slow
@pytest.mark.parametrize("file", APPS)
async def test_a_refund_waits_through_the_death_of_every_process(file, tmp_path, monkeypatch):
    server, services, collector = Server(tmp_path), Services(tmp_path), Collector()
    monkeypatch.setenv("NATS_URL", server.url)
    monkeypatch.chdir(tmp_path)
    turns = call("look_up", order=17), call("refund", order=17)
    with ModelServer(*turns, *turns, then=last_result) as model:
        env = {"OPENAI_BASE_URL": model.url, "OPENAI_API_KEY": "none", "MODEL": "scripted"}
        env |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url}
        try:
            services.start(planners=1, app=EXAMPLE / file, env=env)
            async with planbus.connect() as client:
                runs, questions = [], []
                for _ in range(2):
                    runs.append(await client.submit("Refund 17", app="shop", principal={"tenant": "acme"}))
                    questions += await asked(runs[-1])
                assert [(each.tool, each.args) for each in questions] == [("refund", {"order": 17})] * 2
                services.kill_all()
                server.kill()
                server.start()
                services.start(planners=1, app=EXAMPLE / file, env=env)

                await runs[0].deny(questions[0], by="dana")
                assert "was denied" in (await runs[0].result(30)).reply
                assert not Path("refunds.txt").exists()
                await runs[1].approve(questions[1], by="dana")
                outcome = await runs[1].result(30)
            assert outcome.reply == "The shop says: order 17 is refunded"
            assert (Path("refunds.txt").read_text(), len(model.requests)) == ("acme 17\n", 6)

            def traced():
                names = {span.name for span in collector.spans if span.trace_id == outcome.trace_id}
                return {"plan shop", "chat scripted", "execute_tool refund"} <= names

            await eventually(traced)
        finally:
            services.kill_all()
            server.kill()
            collector.close()
