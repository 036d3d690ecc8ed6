"""The official MCP client, over both transports and in both eras of the protocol."""

import asyncio
import secrets
import sys
from contextlib import asynccontextmanager

import httpx2
import mcp_types as types
import pytest
from mcp import Client, MCPError, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

from cli.harness import planbus
from support.services import asked, eventually


@pytest.fixture(params=["auto", "legacy"])
def mode(request):
    return request.param


@asynccontextmanager
async def connect(shop, mode="auto", answers=None, before=None):
    async def elicit(context, params):
        client.forms.append(params)
        if before:
            await asyncio.to_thread(before)
        answer = answers.pop(0)
        return types.ElicitResult(
            **({"action": answer} if isinstance(answer, str) else {"action": "accept", "content": answer})
        )

    async with httpx2.AsyncClient(headers=shop.headers, timeout=60) as http:
        transport = streamable_http_client(f"{shop.url}/mcp/shop", http_client=http)
        async with Client(
            transport, mode=mode, elicitation_callback=None if answers is None else elicit
        ) as client:
            client.forms = []
            yield client


def text(result):
    return result.content[0].text


async def test_tools_have_their_schemas_and_their_effects_as_annotations(shop, mode):
    async with connect(shop, mode) as client:
        tools = {each.name: each for each in (await client.list_tools()).tools}
        assert (await client.call_tool("item", {"name": "${x}"})).structured_content == {
            "name": "${x}",
            "usd": 3.5,
        }
    assert list(tools) == ["shop", "item", "login", "refund", "ship", "work"]
    hints = [(it.annotations.read_only_hint, it.annotations.destructive_hint) for it in tools.values()]
    assert hints[1:5] == [(True, False), (True, False), (False, True), (False, False)]
    assert tools["shop"].description.startswith("Orders and refunds.")
    assert tools["refund"].output_schema["properties"] == {"result": {"type": "string"}}


async def test_a_goal_takes_typed_input(shop):
    async with connect(shop) as client:
        result = await client.call_tool("shop", {"goal": "echo", "input": {"order": 3}})
        assert result.structured_content["answer"] == {"order": 3}
        assert (await client.call_tool("shop", {"goal": "echo", "input": {"order": "x"}})).is_error


async def test_a_failure_is_the_tools_own_and_asks_no_planner(shop):
    async with connect(shop) as client:
        failed = await client.call_tool("item", {"name": "sofa"})
        assert failed.is_error and "we sell no sofa" in text(failed) and "planner" not in text(failed)
        assert "hunter2" not in text(await client.call_tool("login", {"password": "hunter2-hunter2"}))
        assert "do not fit" in text(await client.call_tool("item", {"nmae": "tea"}))
        assert "Give a goal" in text(await client.call_tool("shop", {}))
        assert "started no run" in text(await client.call_tool("shop", {"run_id": "mcp-other"}))
        with pytest.raises(MCPError, match="no tool"):
            await client.call_tool("nothing")


async def test_an_approval_is_never_the_callers_and_the_call_is_picked_up(shop, operator, mode):
    order = secrets.randbelow(10**9)
    async with connect(shop, mode, answers=[{"answer": True}]) as client:
        waiting = await client.call_tool("refund", {"order": order})
        run = {"run_id": waiting.structured_content["run_id"]}
        again = await client.call_tool("shop", run | {"answer": "true"})
        assert waiting.is_error and again.structured_content["status"] == "waiting"
        assert "only an approver" in text(again) and not client.forms
        assert not shop.services.entries("refund", order=order)
        await operator.run(run["run_id"]).approve(by="dana")
        assert text(await client.call_tool("shop", run)) == f"refunded {order}"
    assert len(shop.services.entries("refund", order=order)) == 1


async def test_a_denials_note_stays_with_the_approver(shop, operator):
    async with connect(shop) as client:
        run_id = (await client.call_tool("refund", {"order": 1})).structured_content["run_id"]
        await operator.run(run_id).deny(by="dana", reason="known fraudster")
        assert text(await client.call_tool("shop", {"run_id": run_id})) == "The call was not allowed."


async def test_an_answer_that_quotes_an_approver_is_withheld(shop, operator):
    async with connect(shop) as client:
        run_id = (await client.call_tool("shop", {"goal": "blab"})).structured_content["run_id"]
        await operator.run(run_id).deny(by="dana", reason="known fraudster")
        assert "fraudster" in (await operator.run(run_id).result()).answer
        ended = await client.call_tool("shop", {"run_id": run_id})
    assert (text(ended), ended.structured_content) == (
        "That has ended.",
        {"run_id": run_id, "status": "succeeded"},
    )


async def test_the_reason_for_a_cancel_stays_with_the_operator(shop, operator):
    async with connect(shop) as client:
        run_id = (await client.call_tool("refund", {"order": 1})).structured_content["run_id"]
        await operator.run(run_id).cancel(by="dana", reason="known fraudster")
        assert text(await client.call_tool("shop", {"run_id": run_id})) == "The run was cancelled."
        run_id = (await client.call_tool("ship")).structured_content["run_id"]
        await operator.run(run_id).cancel(by="dana", reason="known fraudster")
        begun = text(await client.call_tool("shop", {"run_id": run_id}))
        assert begun == "The run was cancelled. The call had been made, and may have taken effect."


async def test_a_new_goal_does_not_get_an_old_runs_answer(shop):
    async with connect(shop) as client:
        run = {"run_id": (await client.call_tool("shop", {"goal": "give 1"})).structured_content["run_id"]}
        assert text(await client.call_tool("shop", run | {"goal": "give 1"})) == "1"
        other = await client.call_tool("shop", run | {"goal": "give 2"})
        assert other.is_error and "leave run_id out" in text(other)


async def test_a_dismissed_question_stays_open_and_shows_no_secret(shop, mode):
    async with connect(shop, mode, answers=["cancel"]) as client:
        waiting = await client.call_tool("shop", {"goal": "login hunter2-hunter2"})
    assert waiting.structured_content["status"] == "waiting" and len(client.forms) == 1
    for shown in (client.forms[0].message, text(waiting)):
        assert "still right?" in shown and "hunter2" not in shown


async def test_a_question_is_an_elicitation_and_a_bad_answer_is_asked_again(shop, mode):
    async with connect(shop, mode, answers=[{"answer": 0}, {"answer": 2}, "decline"]) as client:
        assert (await client.call_tool("ship")).structured_content == {"result": "2 shipped"}
        assert client.forms[0].requested_schema["properties"]["answer"]["type"] == "integer"
        assert "does not fit" in client.forms[1].message
        assert (await client.call_tool("ship")).structured_content["status"] == "cancelled"


async def test_a_client_that_cannot_be_asked_answers_by_a_call(shop, mode):
    async with connect(shop, mode) as client:
        waiting = await client.call_tool("ship")
        assert "How many?" in text(waiting)
        done = await client.call_tool("shop", {"run_id": waiting.structured_content["run_id"], "answer": "3"})
        assert text(done) == "3 shipped"


async def test_progress_rises_and_a_cancel_reaches_the_tool(shop, mode):
    gate, seen = secrets.token_hex(4), []

    async def on_progress(progress, total, message):
        seen.append(progress)

    async with connect(shop, mode) as client:
        call = asyncio.create_task(client.call_tool("work", {"gate": gate}, progress_callback=on_progress))
        await eventually(lambda: len(seen) > 2)
        call.cancel()
        await eventually(lambda: shop.services.entries("cancelled", gate=gate))
    assert seen == sorted(set(seen))


@pytest.mark.slow
async def test_a_question_is_answered_across_a_restart_of_the_server(shop):
    async with connect(shop, answers=[{"answer": "Ada"}], before=shop.restart_console) as client:
        assert text(await client.call_tool("shop", {"goal": "ask"})) == "Hello, Ada"


@pytest.mark.slow
async def test_a_server_that_stops_leaves_its_runs_going(shop, operator):
    gate = secrets.token_hex(4)
    async with connect(shop) as client:
        await client.list_tools()
        call = asyncio.create_task(client.call_tool("work", {"gate": gate}))
        await eventually(lambda: shop.services.entries("start", gate=gate))
        shop.console.terminate()
        run_id = (await call).structured_content["run_id"]
    await asyncio.to_thread(shop.console.wait)
    shop.start_console()
    shop.services.open_gate(gate)
    assert (await operator.run(run_id).result(30)).status == "succeeded"


@pytest.mark.slow
async def test_over_stdio_a_question_is_answered_across_a_restart(shop, operator, mode):
    args = ["-m", "planbus", "mcp", "--to", "shop", "--principal", "tenant=acme", *shop.place]
    server = StdioServerParameters(command=sys.executable, args=args)
    async with Client(server, mode=mode) as client:
        run_id = (await client.call_tool("shop", {"goal": "ask"})).structured_content["run_id"]
    await asked(run := operator.run(run_id))
    assert (await run.status()).principal == {"tenant": "acme"}

    async def elicit(context, params):
        return types.ElicitResult(action="accept", content={"answer": "Ada"})

    async with Client(server, mode=mode, elicitation_callback=elicit) as client:
        assert text(await client.call_tool("shop", {"run_id": run_id})) == "Hello, Ada"
    async with connect(shop) as other:
        assert "started no run" in text(await other.call_tool("shop", {"run_id": run_id}))


@pytest.mark.slow
def test_an_unknown_app_is_named(shop):
    assert 'Did you mean "shop"' in planbus("mcp", "--to", "shpo", *shop.place, code=2).stderr


@pytest.mark.parametrize("path", ["/mcp/shop", "/a2a/shop/", "/a2a/shop/.well-known/agent-card.json"])
def test_the_token_the_host_and_the_origin_are_checked(shop, path):
    def status(path, **headers):
        return httpx2.post(shop.url + path, json={}, headers=headers).status_code

    assert status(path) == 401
    assert status(path, **shop.headers, Host="evil.example") == 403
    assert status(path, **shop.headers, Origin="https://evil.example") == 403
    assert status(path.replace("shop", "other"), **shop.headers) == 404
