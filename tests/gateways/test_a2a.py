"""The official A2A client, over both bindings."""

import asyncio
import json
import secrets

import httpx2
import pytest
from a2a import types as a2a
from a2a.client import ClientConfig, create_client
from a2a.utils import errors
from google.protobuf.json_format import MessageToDict, ParseDict

from support.services import eventually


class Agent:
    def __init__(self, whole, streaming):
        self.client, self.streaming = whole, streaming

    @staticmethod
    def request(*parts, wait=True, **fields):
        parts = [{"text": each} if isinstance(each, str) else each for each in parts]
        message = {"messageId": secrets.token_hex(4), "role": "ROLE_USER", "parts": parts} | fields
        return ParseDict(
            {"message": message, "configuration": {"returnImmediately": not wait}}, a2a.SendMessageRequest()
        )

    async def send(self, *parts, **fields):
        (reply,) = [each async for each in self.client.send_message(self.request(*parts, **fields))]
        return reply.task

    async def get(self, task):
        return await self.client.get_task(a2a.GetTaskRequest(id=task.id))


@pytest.fixture(params=["JSONRPC", "HTTP+JSON"])
async def agent(shop, request):
    async with httpx2.AsyncClient(headers=shop.headers, timeout=60) as http:
        configs = [
            ClientConfig(each, httpx_client=http, supported_protocol_bindings=[request.param])
            for each in (False, True)
        ]
        yield Agent(*[await create_client(f"{shop.url}/a2a/shop/", each) for each in configs])


def state(task):
    return a2a.TaskState.Name(task.status.state).removeprefix("TASK_STATE_").lower()


def said(task):
    return task.status.message.parts[0].text


def parts(task):
    return [MessageToDict(part) for each in task.artifacts for part in each.parts]


def test_the_card_names_the_address_that_the_caller_used(shop):
    url, proxy = (
        f"{shop.url}/a2a/shop/.well-known/agent-card.json",
        {"X-Forwarded-Proto": "https", "X-Forwarded-Prefix": "/bus"},
    )
    card = httpx2.get(url, headers=shop.headers | proxy)
    assert card.json()["supportedInterfaces"][0]["url"] == f"https://{shop.address}/bus/a2a/shop/"
    assert (card.json()["description"], card.headers["cache-control"]) == (
        "Orders and refunds.",
        "private, max-age=60",
    )
    assert (
        httpx2.get(url, headers=shop.headers | proxy | {"If-None-Match": card.headers["etag"]}).status_code
        == 304
    )


async def test_an_app_reads_each_message_whole(agent):
    given = [
        {"data": {"n": 3}},
        {"raw": "aGk=", "filename": "a.txt", "mediaType": "text/plain"},
        {"url": "https://example.com/b"},
    ]
    first = await agent.send("whole ", *given, messageId="m1", metadata={"k": "v"})
    assert (state(first), said(first)) == ("input_required", "More?")
    done = await agent.send("yes", messageId="m2", taskId=first.id)
    one, _, two = parts(done)[0]["data"]
    assert (one["message"]["messageId"], one["message"]["parts"][1:], one["message"]["metadata"]) == (
        "m1",
        given,
        {"k": "v"},
    )
    assert two["message"]["messageId"] == "m2"
    assert [each.message_id for each in done.history][::2] == ["m1", "m2"]


FILE = {"raw": "aGk=", "filename": "out.txt", "mediaType": "text/plain"}


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("Hi", [{"text": "Hi"}]),
        ({"n": 1}, [{"data": {"n": 1}, "mediaType": "application/json"}]),
        ({"id": 2**60 + 1}, [{"text": '{"id":1152921504606846977}', "mediaType": "application/json"}]),
        ({"artifacts": [{"parts": [FILE]}, {"parts": [{"text": "b"}]}]}, [FILE, {"text": "b"}]),
        ({"artifacts": ["a.whl"]}, [{"data": {"artifacts": ["a.whl"]}, "mediaType": "application/json"}]),
    ],
)
async def test_the_answer_is_the_artifacts(agent, answer, expected):
    task = await agent.send(f"give {json.dumps(answer)}")
    assert (state(task), parts(task), parts(await agent.get(task))) == ("completed", expected, expected)


async def test_an_answer_may_be_a_message(agent):
    request = agent.request(f"give {json.dumps({'message': {'parts': [FILE]}})}")
    (reply,) = [each async for each in agent.client.send_message(request)]
    assert [MessageToDict(each) for each in reply.message.parts] == [FILE]


async def test_a_context_is_a_thread_and_a_repeat_starts_nothing(agent):
    first = await agent.send("count")
    again = [await agent.send("count", messageId="m", contextId=first.context_id) for _ in range(2)]
    assert again[0].id == again[1].id != first.id and said(again[1]) == "3 messages"
    listed = await agent.client.list_tasks(a2a.ListTasksRequest(context_id=first.context_id, page_size=1))
    assert ([each.id for each in listed.tasks], listed.total_size, parts(listed.tasks[0])) == (
        [again[0].id],
        2,
        [],
    )
    rest = await agent.client.list_tasks(
        a2a.ListTasksRequest(context_id=first.context_id, page_token=listed.next_page_token)
    )
    assert ([each.id for each in rest.tasks], rest.next_page_token) == ([first.id], "")


async def test_a_tools_question_takes_an_answer_that_fits_and_only_once(agent):
    task = await agent.send("ship")
    assert (state(task), said(task)) == ("input_required", "How many?")
    waiting = a2a.ListTasksRequest(context_id=task.context_id, status=task.status.state)
    assert (await agent.client.list_tasks(waiting)).total_size == 1
    with pytest.raises(errors.InvalidParamsError, match="does not fit"):
        await agent.send("none", taskId=task.id)
    for _ in range(2):
        assert said(await agent.send("2", messageId="m", taskId=task.id)) == "2 shipped"
    assert (await agent.client.list_tasks(waiting)).total_size == 0


async def test_no_message_approves_a_call(agent, operator):
    task = await agent.send("refund")
    assert state(task) == state(await agent.send("approve", taskId=task.id)) == "auth_required"
    events = agent.streaming.subscribe(a2a.SubscribeToTaskRequest(id=task.id))
    assert state((await anext(events)).task) == "auth_required"
    await operator.run(task.id).deny(by="dana", reason="known fraudster")
    last = [each async for each in events][-1].status_update
    assert (state(last), said(last)) == ("failed", "That did not work.")
    assert "fraudster" not in str(await agent.get(task))


async def test_a_stream_has_the_text_and_a_second_reader_gets_it_from_its_start(agent, shop):
    gate = secrets.token_hex(4)
    first = agent.streaming.send_message(agent.request(f"work {gate}"))
    task = (await anext(first)).task
    for events in (first, second := agent.streaming.subscribe(a2a.SubscribeToTaskRequest(id=task.id))):
        while not (event := await anext(events)).HasField("artifact_update"):
            pass
        assert event.artifact_update.artifact.parts[0].text == "Working"
    shop.services.open_gate(gate)
    for events in first, second:
        *_, whole, end = [each async for each in events]
        assert (whole.artifact_update.artifact.parts[0].text, whole.artifact_update.append) == (
            "Working is done.",
            False,
        )
        assert state(end.status_update) == "completed"


async def test_a_cancel_reaches_the_tool_and_an_ended_task_takes_nothing_more(agent, shop):
    task = await agent.send(f"work {(gate := secrets.token_hex(4))}", wait=False)
    await eventually(lambda: shop.services.entries("start", gate=gate))
    assert state(await agent.client.cancel_task(a2a.CancelTaskRequest(id=task.id))) == "canceled"
    await eventually(lambda: shop.services.entries("cancelled", gate=gate))
    with pytest.raises(errors.TaskNotCancelableError):
        await agent.client.cancel_task(a2a.CancelTaskRequest(id=task.id))
    with pytest.raises(errors.UnsupportedOperationError):
        await agent.send("more", taskId=task.id)
    with pytest.raises(errors.UnsupportedOperationError):
        await anext(agent.streaming.subscribe(a2a.SubscribeToTaskRequest(id=task.id)))


async def test_what_cannot_be_done_has_its_error(agent, operator):
    task = await agent.send("dance")
    assert state(task) == "rejected"
    private = await operator.thread(secrets.token_hex(4), app="shop", principal={"tenant": "acme"}).send(
        "count"
    )
    for task_id in "nothing", private.id:
        with pytest.raises(errors.TaskNotFoundError):
            await agent.client.get_task(a2a.GetTaskRequest(id=task_id))
    with pytest.raises(errors.ContentTypeNotSupportedError):
        await agent.send({"raw": "aGk=", "mediaType": "application/x-odd"})
    for fields in (
        {"taskId": task.id, "contextId": "other"},
        {"contextId": "a b"},
        {"contextId": private.id[:8]},
    ):
        with pytest.raises(errors.InvalidParamsError):
            await agent.send("count", **fields)


@pytest.mark.slow
async def test_a_question_is_answered_across_a_restart_of_the_server(agent, shop):
    task = await agent.send("ask")
    await asyncio.to_thread(shop.restart_console)
    assert state(await agent.get(task)) == "input_required"
    assert said(await agent.send("Ada", taskId=task.id)) == "Hello, Ada"
