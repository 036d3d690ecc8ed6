"""Plain HTTP requests, as A2A's test kit and clients without the SDK make them."""

import asyncio
import json
import secrets
import threading
from urllib.parse import quote

import httpx2
import pytest

from planbus import Action, Answer, App, Plan, Step
from planbus.gateways.a2a_http import a2a_app
from planbus.gateways.callers import CALLER, Caller
from support.services import eventually

A2A_JSON = "application/a2a+json"


@pytest.fixture
async def http(shop):
    headers = shop.headers | {"A2A-Version": "1.0"}
    async with httpx2.AsyncClient(base_url=f"{shop.url}/a2a/shop/", headers=headers, timeout=60) as client:
        yield client


def saying(*parts, **fields):
    parts = [{"text": each} if isinstance(each, str) else each for each in parts]
    return {"message": {"messageId": secrets.token_hex(4), "role": "ROLE_USER", "parts": parts} | fields}


def nested(levels):
    return json.loads('{"a":' * levels + "1" + "}" * levels)


def reason(response):
    return response.json()["error"]["details"][0]["reason"]


async def test_a_path_may_be_appended_to_the_cards_url_with_its_slash(http):
    response = await http.post(f"{http.base_url}/message:send", json=saying("count"))
    assert response.json()["task"]["status"]["state"] == "TASK_STATE_COMPLETED"


async def test_a_tasks_id_may_hold_what_a_path_has_to_escape(http):
    context = f"a/b%2F:{secrets.token_hex(4)}"
    task = (await http.post("/message:send", json=saying("ask", contextId=context))).json()["task"]
    path = f"tasks/{quote(task['id'], safe='')}"
    assert (await http.get(path)).json() == task
    status = (await http.post(f"{path}:cancel")).json()["status"]
    assert status["message"]["parts"] == [{"text": "The run was cancelled."}]


async def test_a2as_own_media_type_goes_to_a_caller_that_names_it(http):
    asked = [{}, {"Accept": A2A_JSON}, {"Content-Type": A2A_JSON}]
    kinds = [(await http.get("tasks/none", headers=each)).headers["content-type"] for each in asked]
    assert kinds == ["application/json", A2A_JSON, A2A_JSON]


async def test_json_rpc_takes_only_json(http):
    response = await http.post("", content="hello", headers={"Content-Type": "text/plain"})
    assert response.json()["error"]["code"] == -32005


async def test_the_version_is_in_a_header_or_in_the_query(http):
    del http.headers["A2A-Version"]
    reasons = [reason(await http.get(f"tasks/none{query}")) for query in ("", "?A2A-Version=1.0")]
    assert reasons == ["VERSION_NOT_SUPPORTED", "TASK_NOT_FOUND"]


@pytest.mark.parametrize(
    "part",
    [{"data": nested(40)}, {"text": "a", "metadata": nested(40)}, {"data": 1.5e300}, {"filename": "a"}],
)
async def test_a_message_that_no_task_could_hold_starts_nothing(http, part):
    body = json.dumps(saying("count", part, contextId=(context := secrets.token_hex(4))))
    assert reason(await http.post("/message:send", content=body.replace("e+300", "e999"))) in (
        "INVALID_PARAMS",
        "INVALID_REQUEST",
    )
    assert (await http.get(f"tasks?contextId={context}")).json()["tasks"] == []


@pytest.mark.parametrize(
    "answer",
    [
        nested(40),
        {"artifacts": [{"parts": [{"data": nested(40)}]}]},
        {"message": {"parts": [{"data": nested(40)}]}},
        {"artifacts": [{"parts": [{"data": 2**60 + 1}]}]},
        {"artifacts": [{"parts": [{}]}]},
    ],
)
async def test_an_answer_that_parts_cannot_hold_is_given_whole(http, answer):
    task = (await http.post("/message:send", json=saying(f"give {json.dumps(answer)}"))).json()["task"]
    (part,) = task["artifacts"][0]["parts"]
    assert (part.get("data") or json.loads(part["text"])) == answer


@pytest.mark.parametrize("token", ["abc", "nan x", "-5"])
async def test_a_page_token_from_elsewhere_is_refused(http, token):
    assert reason(await http.get("tasks", params={"pageToken": token})) == "INVALID_PARAMS"


async def test_a_run_that_is_only_named_as_one_of_a_context_is_no_task(http, operator):
    task = (await http.post("/message:send", json=saying("count"))).json()["task"]
    other = await operator.submit(
        "count", app="shop", run_id=f"{task['contextId']}~{'0' * 16}", principal={"a": 1}
    )
    await other.result()
    assert reason(await http.get(f"tasks/{other.id}")) == "TASK_NOT_FOUND"
    assert (await http.get(f"tasks?contextId={task['contextId']}")).json()["tasks"][0]["id"] == task["id"]


async def test_an_answer_whose_text_quotes_an_approver_is_withheld(http, shop, operator):
    app = App(name := f"teller{secrets.token_hex(4)}")

    @app.tool
    def pay() -> None: ...

    @app.planner
    def plan(state):
        said = [each.message for each in state.failures.values()]
        return Answer({"text": said[0], "paid": False}) if said else Plan([Step("a", "pay")])

    async with app.serve(shop.place[1], namespace=shop.place[3], router=False):
        http.base_url = f"{shop.url}/a2a/{name}/"
        task = (await http.post("/message:send", json=saying("pay"))).json()["task"]
        await (run := operator.run(task["id"])).deny(by="dana", reason="known fraudster")
        assert "fraudster" in (await run.result()).answer["text"]
        task = (await http.get(f"tasks/{run.id}")).json()
    assert "fraudster" not in str(task)
    assert task["status"]["message"]["parts"] == [{"text": "That has ended."}]


async def test_the_wait_for_a_task_ends_when_its_caller_has_left(shop, operator):
    body = json.dumps(saying(f"work {(gate := secrets.token_hex(4))}")).encode()
    received, sent = [{"type": "http.request", "body": body}], []

    async def receive():
        return received.pop() if received else {"type": "http.disconnect"}

    async def send(message):
        sent.append(message)

    scope = {"type": "http", "method": "POST", "path": "/message:send", "query_string": b"A2A-Version=1.0"}
    async with asyncio.timeout(10):
        await a2a_app(operator._bus, "shop", asyncio.Event())(
            scope | {"headers": [], CALLER: Caller.unnamed()}, receive, send
        )
    shop.services.open_gate(gate)
    assert (
        await operator.run(json.loads(sent[1]["body"])["task"]["id"]).result()
    ).answer == "Working is done."


async def test_a_task_that_is_ending_takes_no_message(http, shop, operator):
    app, began, released = App(name := f"slow{secrets.token_hex(4)}"), threading.Event(), threading.Event()

    @app.tool(effect="write")
    def hold() -> None:
        began.set()
        released.wait(30)

    @app.planner
    def plan(state):
        return Plan([Step("a", "hold", undo=Action(tool="hold"))])

    async def is_stopping():
        return (await run.status()).stopping

    async with app.serve(shop.place[1], namespace=shop.place[3], router=False):
        http.base_url, at_once = f"{shop.url}/a2a/{name}/", {"configuration": {"returnImmediately": True}}
        run = operator.run(
            (await http.post("/message:send", json=saying("go") | at_once)).json()["task"]["id"]
        )
        await eventually(began.is_set)
        await run.cancel()
        await eventually(is_stopping)
        response = await http.post("/message:send", json=saying("more", taskId=run.id))
        released.set()
    assert reason(response) == "UNSUPPORTED_OPERATION"
