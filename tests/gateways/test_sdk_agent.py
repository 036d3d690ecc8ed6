"""`app.a2a`, with a remote agent that is written on the official SDK's server."""

import asyncio
import socket
import threading

import pytest
import uvicorn
from a2a import types as a2a
from a2a.helpers import proto_helpers as helpers
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes, create_rest_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from starlette.applications import Starlette
from starlette.responses import Response

from planbus import App
from planbus.a2a import remote
from planbus.client.run_client import RunClient
from planbus.testing import simulate
from support.services import asked, eventually


class Agent(AgentExecutor):
    """The goal says what it does. `refusals` are the statuses that its next requests get."""

    def __init__(self, url, binding):
        self.url, self.heard, self.cancelled, self.refusals = url, [], [], []
        self.gate, self.apps = threading.Event(), []
        interface = a2a.AgentInterface(url=url, protocol_binding=binding, protocol_version="1.0")
        self.card = a2a.AgentCard(name="sdk", supported_interfaces=[interface])
        self.lose_tasks()

    def lose_tasks(self):
        handler = DefaultRequestHandler(self, InMemoryTaskStore(), self.card)
        routes = [*create_agent_card_routes(self.card), *create_jsonrpc_routes(handler, "/")]
        # Earlier ones are kept, so that their open tasks end with the loop.
        self.apps.append(Starlette(routes=routes + create_rest_routes(handler)))

    async def __call__(self, scope, receive, send):
        status = self.refusals.pop(0) if self.refusals and "well-known" not in scope["path"] else None
        await (Response(None, status) if status else self.apps[-1])(scope, receive, send)

    async def execute(self, context, event_queue):
        self.heard.append(text := context.get_user_input())
        while text.startswith("slowly") and not self.gate.is_set():
            await asyncio.sleep(0.01)
        if text.endswith("say"):
            return await event_queue.enqueue_event(helpers.new_text_message("Said."))
        if not (task := context.current_task):
            await event_queue.enqueue_event(task := helpers.new_task_from_user_message(context.message))
        updater = TaskUpdater(event_queue, task.id, task.context_id)

        def saying(text):
            return updater.new_agent_message([a2a.Part(text=text)])

        if text in ("ask", "again"):
            return await updater.requires_input(saying("Which?"))
        if text == "fail":
            return await updater.failed(saying("No luck."))
        await updater.start_work(saying(f"Heard {text}."))
        if text == "write":
            for piece in "ab":
                await updater.add_artifact([a2a.Part(text=piece)], "text", append=piece == "b")
            await updater.add_artifact([helpers.new_data_part({"n": 1})])
        await updater.complete()

    async def cancel(self, context, event_queue):
        self.cancelled.append(context.task_id)
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()

    def desk(self, **options):
        (app := App("desk")).a2a("agent", self.url, **{"effect": "write"} | options)
        return app


@pytest.fixture(params=["JSONRPC", "HTTP+JSON"])
def agent(request, monkeypatch):
    monkeypatch.setattr(remote, "_LAST_PAUSE", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        agent = Agent(f"http://127.0.0.1:{listener.getsockname()[1]}/", request.param)
        config = uvicorn.Config(
            agent, lifespan="off", log_config=None, timeout_graceful_shutdown=0, ws="none"
        )
        server = uvicorn.Server(config)
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        yield agent
        server.should_exit = server.force_exit = True
        thread.join()


def plan(goal):
    return {"steps": [{"id": "a", "tool": "agent", "args": {"goal": goal}}], "answer": "${a}"}


def test_the_result_is_the_artifacts_or_else_the_last_message(agent):
    answers = [simulate(agent.desk(), plan=plan(goal)).answer for goal in ("write", "say", "note")]
    assert answers == [["ab", {"n": 1}], "Said.", "Heard note."]


def test_each_answer_is_sent_once_though_the_question_is_the_same(agent):
    run = simulate(agent.desk(), plan=plan("ask")).reply("again").reply("write")
    assert (run.answer, agent.heard) == (["ab", {"n": 1}], ["ask", "again", "write"])


def test_an_agent_may_take_long_over_its_first_reply(agent, monkeypatch):
    monkeypatch.setattr(remote, "_REQUEST_SECONDS", 0.3)
    threading.Timer(0.5, agent.gate.set).start()
    assert simulate(agent.desk(), plan=plan("slowly say")).answer == "Said."


def test_a_redirect_has_started_nothing(agent):
    agent.refusals = [307]
    error = simulate(agent.desk(), plan=plan("write")).error
    assert (error.code, agent.heard) == ("tool_error", []) and "307" in error.message


def test_a_failed_task_is_an_unknown_outcome_and_a_retry_begins_anew(agent):
    run = simulate(agent.desk(), plan=plan("ask")).reply("fail")
    assert ([each.kind for each in run.questions], agent.heard) == (["unknown_outcome"], ["ask", "fail"])
    assert (run.reply("retry").questions[0].text, agent.heard) == ("Which?", ["ask", "fail", "ask"])
    assert (run.reply("note").answer, agent.heard[3:]) == ("Heard note.", ["note"])


def test_a_retry_goes_on_with_a_task_that_has_not_failed(agent):
    run = simulate(agent.desk(), plan=plan("ask"))
    agent.refusals = [401]
    assert run.reply("note").questions[0].kind == "unknown_outcome"
    assert (run.reply("retry").answer, agent.heard) == ("Heard note.", ["ask", "note"])


async def test_a_retry_replaces_a_lost_task_and_a_cancel_reaches_the_new_one(agent, client):
    async with agent.desk().serve():
        run = await client.submit(plan=plan("ask"), app="desk")
        await asked(run)
        agent.lose_tasks()
        await run.answer((await asked(run))[0], "note")
        await run.answer((await asked(run))[0], "retry")
        assert ((await asked(run))[0].text, agent.heard) == ("Which?", ["ask", "ask"])
        await run.cancel()
        assert len(await eventually(lambda: agent.cancelled)) == 1


@pytest.mark.parametrize(("effect", "status"), [("read", "failed"), ("write", "waiting")])
def test_a_lost_task_is_an_unknown_outcome_unless_the_tool_is_a_read(agent, effect, status):
    run = simulate(agent.desk(effect=effect), plan=plan("ask"))
    agent.refusals = [404] * 3
    assert (run.reply("write").status, agent.heard) == (status, ["ask"])


async def test_a_cancel_ends_the_wait_for_a_first_reply(agent, client, monkeypatch):
    monkeypatch.setattr(remote, "_CANCEL_SECONDS", 0.1)
    async with agent.desk().serve():
        run = await client.submit(plan=plan("slowly say"), app="desk")
        await eventually(lambda: agent.heard)
        await run.cancel()

        async def has_no_call():
            return not (await RunClient(client._bus, run.id).read()).calls.in_flight

        await eventually(has_no_call)
        assert (await run.result()).status == "cancelled"


async def test_a_cancel_outlasts_an_outage(agent, client):
    async with agent.desk().serve():
        run = await client.submit(plan=plan("ask"), app="desk")
        await asked(run)
        agent.refusals = [503, None, 503]
        await run.cancel()
        assert len(await eventually(lambda: agent.cancelled)) == 1
