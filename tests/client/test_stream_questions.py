"""Which questions a stream shows after the user has written again."""

import asyncio
from contextlib import aclosing

import pytest

from planbus import App, Continue, Plan, Step


async def first_question(run, on_message=None):
    async with aclosing(run.stream()) as chunks, asyncio.timeout(30):
        async for chunk in chunks:
            if chunk.question:
                return chunk.question
            if on_message and chunk.event and chunk.event.kind == "message_received":
                on_message()


@pytest.mark.parametrize(("message", "order"), [("18", 18), ("thanks", 17)])
async def test_an_approval_is_shown_only_once_the_planner_has_kept_it(client, message, order):
    app, may_reply = App("chat"), asyncio.Event()

    @app.tool(effect="irreversible")
    def pay(order: int) -> int:
        return order

    @app.planner
    async def plan(state):
        if state.reason == "message":
            await may_reply.wait()
        said = state.messages[-1].content
        return Plan([Step(f"s{said}", "pay", {"order": int(said)})]) if said.isdigit() else Continue()

    async with app.serve():
        thread = client.thread("t", app="chat")
        await first_question(await thread.send("17"))
        question = await first_question(await thread.send(message), may_reply.set)
    assert question.args == {"order": order}
