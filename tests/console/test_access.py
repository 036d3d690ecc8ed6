"""Walks every route, stream, MCP tool and A2A method, as another tenant and as each lesser role."""

import json
import re
import secrets
from itertools import takewhile
from types import SimpleNamespace
from urllib.parse import quote

import pytest
from a2a.server.routes import create_rest_routes
from a2a.server.routes.jsonrpc_dispatcher import JsonRpcDispatcher
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from starlette.routing import Route

from console.harness import step
from console.tenants import Tenant, gateway, signed_in, unique
from planbus.console import web
from planbus.console.gateways import Gateways
from planbus.console.openapi import ROUTES
from planbus.console.routing import Routes

LESSER = "observer", "client", "approver"
#: The lesser roles that may use each route. It is written apart from the routes' own rules, to check them.
ALLOWED = {
    **dict.fromkeys(
        [
            *(
                "get_identity",
                "get_openapi",
                "get_deployment",
                "list_tools",
                "list_agents",
                "follow_changes",
                "list_pauses",
                "get_usage",
            ),
            *("list_runs", "get_run", "explain_run", "follow_run", "stream_run", "list_messages"),
            *("get_overview", "get_step", "get_submission", "get_waterfall", "get_versions"),
            *("list_questions", "follow_questions", "get_question"),
            *("list_threads", "get_thread", "list_triggers", "get_policies"),
            *("list_facts", "get_fact", "get_history", "get_provenance"),
        ],
        LESSER,
    ),
    **dict.fromkeys(
        [
            *("submit_run", "cancel_run", "fork_run", "preview_fork", "send_message"),
            *("put_fact", "post_fact", "delete_fact", "cancel_runs", "continue_thread"),
        ],
        ("client",),
    ),
    **dict.fromkeys(["approve", "deny", "approve_many", "deny_many"], ("approver",)),
    "answer": ("client", "approver"),
    **dict.fromkeys(["retry_run", "retry_runs", "delete_run", "delete_runs"], ()),
    **dict.fromkeys(["pause", "resume", "erase", "purge_facts"], ()),
    **dict.fromkeys(["pause_trigger", "resume_trigger", "fire_trigger", "remove_trigger"], ()),
}
#: What no tenant may use, even as its admin.
SHARED = {"list_agents", "list_pauses", "pause", "resume", "erase", "purge_facts", "get_policies"}
SHARED |= {"list_triggers", "pause_trigger", "resume_trigger", "fire_trigger", "remove_trigger"}
each_route = pytest.mark.parametrize("route", ROUTES, ids=lambda route: route.operation_id)


@pytest.fixture(scope="module")
def victim(api):
    """In the end, nothing that anyone has tried has changed it."""
    before = (tenant := Tenant(api)).state()
    yield tenant
    assert tenant.state() == before


@pytest.fixture
def stranger(api):
    return signed_in(api, "eve", "admin", tenant=unique("other"))


@pytest.fixture(scope="module")
def lesser(api):
    return {role: signed_in(api, role, role) for role in LESSER}


def nobody(victim):
    """Names that look like the victim's, and name nothing."""
    name = unique("tenant")
    return SimpleNamespace(
        name=name,
        user=unique("user"),
        run=secrets.token_hex(8),
        thread=f"{name}::chat",
        key=f"{name}/{victim.marker}",
        question="q1",
    )


def aimed_at(route, target):
    """Each way in which a request to the route can name what is the target's."""
    path = route.path.replace("{trigger}", "digest")
    path = re.sub(r"{(\w+)}", lambda it: quote(getattr(target, it[1]), safe=""), path)
    fields = set(getattr(route.body, "__struct_fields__", ()))
    bodies = [
        {
            "submit_run": {"app": "desk", "goal": "child: more", "follows": target.run},
            "send_message": {"app": "desk", "text": "child: hello"},
            "continue_thread": {"id": "next", "text": "child: hello"},
            "answer": {"value": 1},
        }.get(route.operation_id, {})
    ]
    if "questions" in fields:
        bodies = [{"questions": [{"run_id": target.run, "question": target.question}]}]
    elif "dry_run" in fields:
        bodies = [{"principal": each} for each in ({"tenant": target.name}, {"user": target.user})]
    names = {each.name for each in route.parameters if each.place == "query"}
    given = {"key": target.key, "prefix": target.key, "step": "pay", "name": "desk"}
    queries = [{name: value for name, value in given.items() if name in names}]
    if "run" in names:
        queries.append({"run": target.run} | dict.fromkeys(names & {"key", "prefix"}, "own"))
    if "tenant" in names:
        queries.append({"tenant": target.name})
    if "principal" in names:
        queries += [
            {"principal": json.dumps(each)} for each in ({"tenant": target.name}, {"user": target.user})
        ]
    return [
        (path.removeprefix("/api/"), query, body if route.body else None)
        for query in queries
        for body in bodies
    ]


def attempt(caller, route, path, query, body, *, reading=False):
    """The status and the text. With `reading`, a stream is read until it tells of the caller's new run."""
    with caller.http.stream(route.method, path, params=query, json=body) as response:
        if not (route.streams and response.is_success):
            return response.status_code, response.read().decode()
        if not reading:
            return response.status_code, ""
        caller.asked(own := caller.start(step("pay", "send")))
        return response.status_code, "".join(takewhile(lambda it: own not in it, response.iter_lines()))


def test_nothing_is_served_but_files_and_routes_that_have_a_rule():
    settings, backend = SimpleNamespace(issuer=None), SimpleNamespace(bus=None)
    app = web.application(settings, backend)
    gateways = {each.path for each in app.app.routes if isinstance(each.endpoint, Gateways)}
    assert {each.path for each in app.app.routes} == app._files | {each.path for each in ROUTES} | gateways
    assert all(re.fullmatch(r"/|.*\.(js|css|svg)", path) for path in app._files)
    assert {path.split("/")[1] for path in gateways} == {"mcp", "a2a"}
    assert {route.operation_id for route in ROUTES} == ALLOWED.keys()
    with pytest.raises(TypeError, match="access"):
        Routes().get("/api/v1/open")


@each_route
def test_a_lesser_role_is_refused_exactly_where_it_should_be(route, lesser, victim):
    for role, caller in lesser.items():
        allowed = role in ALLOWED[route.operation_id]
        for request in aimed_at(route, nobody(victim) if allowed else victim):
            status, text = attempt(caller, route, *request)
            assert status in ((200, 202, 204, 404) if allowed else (403,)), (role, text)
            assert allowed or "needs the role" in text


@each_route
def test_another_tenant_cannot_tell_what_is_the_victims_from_what_never_was(route, stranger, victim):
    absent = nobody(victim)
    for real, unreal in zip(aimed_at(route, victim), aimed_at(route, absent), strict=True):
        answers = []
        for request, target in (real, victim), (unreal, absent):
            status, text = attempt(stranger, route, *request, reading=True)
            # It may be told back what it has sent.
            for name in "key", "thread", "run", "name":
                if quote(value := getattr(target, name), safe="") in request[0] or value in str(request):
                    text = text.replace(value, name)
            theirs = victim.marker, victim.run, victim.failed, victim.name
            assert not any(each in text for each in theirs), text
            answers.append((status, text if status >= 400 else ""))
        assert answers[0] == answers[1]
        if route.operation_id in SHARED:
            assert answers[0][0] == 403
        elif "{run}" in route.path or "run" in real[1]:
            assert answers[0][0] == 404


@pytest.mark.parametrize(
    "route", [each for each in ROUTES if each.method == "GET"], ids=lambda route: route.operation_id
)
def test_the_same_reads_succeed_for_the_tenant_itself(route, victim):
    """Or the walk above could pass with requests that name nothing."""
    for request in aimed_at(route, victim):
        status, text = attempt(victim.api, route, *request)
        assert status == (403 if route.operation_id in SHARED else 200), text


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_every_mcp_tool(api, victim, lesser, mode):
    url, owner = f"{api.link}mcp/desk", signed_in(api, "ada", "client", tenant=unique("tenant"))
    twin = signed_in(api, "ada", "client", tenant=unique("other"))
    async with (
        gateway(api, owner, "") as http,
        Client(streamable_http_client(url, http_client=http), mode=mode) as mcp,
    ):
        tools = [each.name for each in (await mcp.list_tools()).tools]
        run = (await mcp.call_tool("send", {"value": victim.marker})).structured_content["run_id"]
        assert (await mcp.call_tool("desk", {"run_id": run})).structured_content["status"] == "waiting"
    assert {"desk", "send", "echo"} < set(tools)
    async with (
        gateway(api, twin, "") as http,
        Client(streamable_http_client(url, http_client=http), mode=mode) as mcp,
    ):
        results = [await mcp.call_tool("desk", {"run_id": each}) for each in (run, victim.run)]
        results += [await mcp.session.call_tool(name, {}, request_state=run) for name in tools]
    assert all(each.is_error and "has started no run" in each.content[0].text for each in results)
    for role in "observer", "approver":
        async with gateway(api, lesser[role], "") as http:
            for name in tools:
                call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": name}}
                assert (await http.post(url, json=call)).status_code == 403
    assert owner.get(f"v1/runs/{run}")["status"] == "waiting"


def a2a_requests(task, context):
    message = {"message": {"messageId": "m", "role": "ROLE_USER", "parts": [{"text": "hi"}], "taskId": task}}
    fields = message | {"id": task, "taskId": task, "contextId": context, "url": "https://hook.invalid"}
    for method, model in JsonRpcDispatcher.METHOD_TO_MODEL.items():
        params = {
            it.json_name: fields[it.json_name] for it in model.DESCRIPTOR.fields if it.json_name in fields
        }
        yield "POST", "", {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
    for route in (each for each in create_rest_routes(None) if isinstance(each, Route)):
        for method in route.methods - {"HEAD"}:
            path = re.sub(r"{\w+}", quote(task, safe=""), route.path)
            yield method, path, (message if "message" in path else {}) if method == "POST" else None
    yield "GET", ".well-known/agent-card.json", None


async def test_every_a2a_method(api, victim, lesser):
    twin = signed_in(api, victim.user, "client", tenant=unique("other"))
    async with gateway(api, victim.api, "a2a/desk/") as http:
        assert victim.marker in (await http.get(f"tasks/{quote(victim.talk, safe='')}")).text
        assert victim.marker in (await http.get("tasks")).text
    absent = f"{(context := nobody(victim).thread)}~{'0' * 16}"
    pairs = zip(a2a_requests(victim.talk, victim.thread), a2a_requests(absent, context), strict=True)
    async with gateway(api, twin, "a2a/desk/") as http:
        for requests in pairs:
            real, unreal = [await http.request(method, path, json=body) for method, path, body in requests]
            assert (real.status_code, real.text) == (unreal.status_code, unreal.text)
            assert real.status_code != 403 and victim.marker not in real.text
    for role in "observer", "approver":
        async with gateway(api, lesser[role], "a2a/desk/") as http:
            for method, path, body in a2a_requests(victim.talk, victim.thread):
                assert (await http.request(method, path, json=body)).status_code == 403
