"""What a named token makes of a request, and how far it reaches."""

import json

import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from console.harness import at, step
from console.tenants import gateway, on_bus, signed_in, unique
from support.servers import until

PAY, ECHO, FAIL = step("pay", "send", {"value": 5}), step("echo", "echo"), step("a", "fail", {"text": "no"})


@pytest.fixture
def acme():
    return unique("acme")


@pytest.fixture
def ada(api, acme):
    return signed_in(api, "ada", "client", "approver", tenant=acme, entries={"tier": 2}, write=[f"{acme}/*"])


@pytest.fixture
def gus(api):
    return signed_in(api, "gus", "client", "approver", tenant=unique("globex"))


def closing(api, question):
    return api.get(question.replace("v1/", "page/"))["closed"]


def test_the_name_and_the_principal_come_from_the_token(api, ada, acme):
    principal = {"tenant": acme, "user": "ada", "tier": 2}
    assert ada.get("v1/me").items() >= {"name": "ada", "tenant": acme, "principal": principal}.items()
    question = ada.asked(run := ada.start(PAY, principal={"tenant": acme}))
    assert api.get(at(run, "page"))["principal"]["value"] == principal
    for stated in {"tenant": "globex"}, {"user": "bob"}, {"tier": 3}, {"boss": True}, {"tenant": None}:
        assert "and no other" in ada.post("v1/runs", 403, app="desk", goal="x", principal=stated)
        assert "and no other" in ada.post("v1/threads/t/messages", 403, text="x", principal=stated)
    for path in f"{question}/approve", f"{question}/deny", f"{at(run)}/cancel":
        assert "`by` cannot be" in ada.post(path, 403, by="bob")
    ada.post(f"{question}/answer", 403, by="bob", value=1)
    ada.request("put", "v1/world/fact", 403, params={"key": f"{acme}/k", "by": "bob"}, json=1)
    ada.request("put", "v1/world/fact", 200, params={"key": f"{acme}/k"}, json=1)
    signed_in(api, "bob", "approver", tenant=acme).post(f"{question}/approve", 204)
    assert (closing(api, question)["by"], api.get("v1/world/fact", key=f"{acme}/k")["author"]) == (
        "bob",
        "ada",
    )


def test_the_consoles_own_token_states_any_name_and_principal(api, ada, acme):
    assert api.get("v1/me")["name"] is None
    question = ada.asked(api.start(PAY, principal={"tenant": acme, "user": "eve"}))
    api.post(f"{question}/approve", 204, by="anyone")
    assert closing(api, question)["by"] == "anyone"


def test_policy_refuses_the_one_who_asked_and_no_fork_changes_who_that_is(api, ada, acme):
    bob = signed_in(api, "bob", "client", "approver", tenant=acme)
    question = ada.asked(run := ada.start(step("pay", "wire", {"usd": 5})))
    assert "ada" in ada.post(f"{question}/approve", 403)
    edited = {"steps": [step("pay", "wire", {"usd": 5000})], "answer": "done"}
    for caller in bob, signed_in(api, "root", "admin"):
        assert "another principal" in caller.post(f"{at(run)}/fork", 403, plan=edited)
    ada.post(f"{ada.asked(ada.post(f'{at(run)}/fork', 202, plan=edited)['run_id'])}/approve", 403)
    assert "usd" in bob.post(f"{question}/approve", 400, args={"usd": "much"})
    bob.post(f"{question}/approve", 204, args={"usd": 4})
    assert until(lambda: ada.get(f"{at(run, 'page')}/step", step="pay")["result"])["value"] == 4
    ada.post(f"{at(run)}/cancel", 202)


def test_two_tenants_may_choose_the_same_ids(api, ada, gus, acme):
    name = unique("id")
    first, second = ada.start(PAY, run_id=name), gus.start(ECHO, run_id=name)
    assert first == f"{acme}::{name}" != second
    assert ada.start(PAY, run_id=name) == ada.start(PAY, run_id=first) == first
    assert ada.until(name, "waiting")["run_id"] == first and gus.until(name, "succeeded")["run_id"] == second
    assert gus.start(ECHO, run_id=first).endswith(f"::{first}")
    assert gus.start(ECHO, follows=name)
    for caller, text in (ada, "child: one"), (gus, "child: two"):
        caller.asked(
            caller.post(f"v1/threads/{name}/messages", 202, app="desk", text=text, id="m1")["run_id"]
        )
        [said] = until(lambda it=caller: it.get(f"v1/threads/{name}/messages")["messages"])
        assert said["content"] == text
    api.get(at(name), 404)


def test_a_tenant_reaches_what_its_backend_began_and_cannot_put_another_run_in_its_place(api, ada, gus, acme):
    name, principal = unique("id"), ada.get("v1/me")["principal"]
    ada.asked(api.start(PAY, run_id=name, principal=principal))
    ada.post("v1/runs", 409, app="desk", goal="other", run_id=name)
    assert gus.start(ECHO, run_id=name) != name
    run = api.post(f"v1/threads/{name}/messages", 202, app="desk", text="child: a", principal=principal)[
        "run_id"
    ]
    ada.post(f"{ada.asked(run)}/approve", 204)
    ada.until(run, "succeeded")
    assert ada.post(f"v1/threads/{name}/messages", 202, app="desk", text="child: b")["run_id"].startswith(
        f"{name}~"
    )
    gus.get(f"v1/threads/{name}/messages", 404)


def test_lists_counts_and_streams_have_only_the_tenants_own(ada, gus):
    with ada.events("v1/questions/events") as questions, ada.events("page/changes") as changes:
        next(changes)
        gus.asked(gus.start(PAY))
        ada.asked(own := ada.start(PAY))
        assert next(questions)[1]["run_id"] == own
        assert next(changes)[1].items() >= {"runs": [own], "more": False}.items()
    assert [each["run_id"] for each in ada.get("v1/runs")["runs"]] == [own]
    assert [each["run_id"] for each in ada.get("v1/questions")["questions"]] == [own]
    assert ada.get("page/deployment")["questions"] == 1


def test_runs_are_filtered(api, ada, acme):
    failed, fine = ada.start(FAIL, goal="x"), ada.start(ECHO)
    code = ada.until(failed, "failed")["error"]["code"]
    ada.until(fine, "succeeded")

    def found(**filters):
        return [
            it["run_id"]
            for it in api.get("v1/runs", principal=json.dumps({"tenant": acme}), **filters)["runs"]
        ]

    until(lambda: found(error=code) == found(status="failed") == [failed])
    assert (found(since="1h"), found(until="1h"), found(tool="echo")) == ([fine, failed], [], [fine])
    assert "JSON object" in api.get("v1/runs", 400, principal="tenant=acme")
    assert "not a time" in api.get("v1/runs", 400, since="soon")


def test_a_tenant_has_no_keys_but_those_it_is_given(api, ada, gus, acme):
    rates, own = unique("rates"), f"{acme}/k"
    reader = signed_in(api, "ray", "client", tenant=acme, read=[rates])
    for key in rates, own:
        api.request("put", "v1/world/fact", 200, params={"key": key}, json=1)
    for caller, keys in (gus, []), (ada, [own]), (reader, [rates]):
        listed = caller.get("v1/world/facts")
        assert ([each["key"] for each in listed["facts"]], listed["total"]) == (keys, len(keys))
    reader.request("put", "v1/world/fact", 403, params={"key": rates}, json=2)
    reader.request("delete", "v1/world/fact", 403, params={"key": rates})
    gus.asked(run := gus.start(PAY))
    gus.request("put", "v1/world/fact", 200, params={"key": "paid", "run": run}, json=1)
    assert gus.get("v1/world/facts", run=run)["total"] == 1


async def test_every_way_to_start_a_run_holds_it_to_the_tokens_keys(api, ada, acme):
    stray = step("note", "note", {"key": (key := unique("stray")), "value": 1})
    run = ada.start(stray, goal="x")
    until(lambda: "does not let it write" in json.dumps(ada.get(f"{at(run)}/explanation")))
    api.get("v1/world/fact", 404, key=key)
    ada.post("v1/runs", 403, app="desk", goal="x", world={"read": ["*"]})
    wide = api.start(ECHO, principal=ada.get("v1/me")["principal"])
    ada.until(wide, "succeeded")
    runs = [run, ada.post(f"{at(wide)}/fork", 202)["run_id"]]
    runs.append(ada.post("v1/threads/t/messages", 202, app="desk", text="child: a")["run_id"])
    async with gateway(api, ada, "") as http:
        message = {"messageId": "m", "role": "ROLE_USER", "parts": [{"text": "child: b"}], "contextId": "c"}
        task = (await http.post("a2a/desk/message:send", json={"message": message})).json()["task"]
        async with Client(streamable_http_client(f"{api.link}mcp/desk", http_client=http)) as mcp:
            runs += [task["id"], (await mcp.call_tool("send", {})).structured_content["run_id"]]
        assert {task["contextId"], task["history"][0]["contextId"]} == {"c"}
        assert (await http.get("a2a/desk/tasks", params={"contextId": "c"})).json()["totalSize"] == 1
    for each in runs:
        until(lambda run=each: ada.get(at(run))["status"] != "planning")

    async def submissions(bus):
        return [(await anext(bus.log.read(each)))[1].events[0].submission for each in runs]

    started = {(it.world.read, it.world.write, it.principal["user"]) for it in on_bus(api.place, submissions)}
    assert started == {((), (f"{acme}/*",), "ada")}


def test_provenance_stops_at_another_tenants_run_and_at_keys_that_are_not_given(api, acme):
    shared, hidden, marker = unique("shared"), unique("hidden"), unique("marker")
    api.request("put", "v1/world/fact", 200, params={"key": hidden}, json=marker)
    writing = step("note", "note", {"key": shared, "value": 1}, assumes={hidden: {"type": "string"}})
    api.until(run := api.start(writing, goal="the goal", principal={"tenant": acme}), "succeeded")
    assert marker in json.dumps(api.get("v1/world/why", key=shared))
    own = signed_in(api, "ada", "observer", tenant=acme, read=[shared]).get("v1/world/why", key=shared)
    assert (own["step"]["run_id"], own["step"]["relied_on"]) == (run, [])
    other = signed_in(api, "gus", "observer", tenant=unique("globex"), read=[shared])
    for route, query in (
        ("why", {"key": shared}),
        ("fact", {"key": shared}),
        ("history", {"key": shared}),
        ("facts", {}),
    ):
        text = json.dumps(other.get(f"v1/world/{route}", **query))
        assert shared in text and not any(each in text for each in (run, marker, "the goal"))


def test_a_token_of_some_apps_reaches_no_other_even_through_a_plan(api):
    desk, shop = (signed_in(api, "ada", "client", apps=(app,)) for app in ("desk", "shop"))
    desk.asked(run := desk.start(PAY))
    shop.get(at(run), 404)
    assert (
        shop.get("v1/tools")["tools"]
        == shop.get("v1/runs")["runs"]
        == shop.get("page/deployment")["apps"]
        == []
    )
    assert desk.get("v1/tools")["tools"]
    for other in (
        step("a", "desk:echo"),
        {"id": "a", "app": "desk", "goal": "child: a"},
        step("a", "own", fallbacks=[{"tool": "desk:echo"}]),
        step("a", "own", undo={"tool": "desk:send"}),
    ):
        assert 'app "desk"' in shop.post("v1/runs", 403, app="shop", plan={"steps": [other]})
    shop.post("v1/runs", 403, app="desk", goal="x")
    shop.post("v1/runs", 403, app="shop", goal="x", tools=["*:*"])
    shop.post("v1/threads/t/messages", 403, app="desk", text="x")
    assert {shop.http.post(f"{api.link}{each}/desk/").status_code for each in ("mcp", "a2a")} == {403}


async def test_a_token_for_goals_only_can_write_no_plan_and_call_no_tool(api, acme):
    guest = signed_in(api, "guest", "client", tenant=acme, goals_only=True)
    guest.asked(run := guest.start(goal="child: hello"))
    plan = {"steps": [ECHO]}
    guest.post("v1/runs", 403, app="desk", goal="x", plan=plan)
    guest.post("v1/runs", 403, app="desk", plan=json.dumps(plan))
    guest.post(f"{at(run)}/fork", 403, plan=plan)
    guest.post(f"{at(run)}/fork", 403, input={"usd": 5000})
    async with (
        gateway(api, guest, "") as http,
        Client(streamable_http_client(f"{api.link}mcp/desk", http_client=http)) as mcp,
    ):
        assert [each.name for each in (await mcp.list_tools()).tools] == ["desk"]
        with pytest.raises(Exception, match="no tool"):
            await mcp.call_tool("echo", {})


def test_an_mcp_session_is_only_for_the_user_who_began_it(api, ada, gus):
    url, accept = f"{api.link}mcp/desk", {"Accept": "application/json, text/event-stream"}
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "a", "version": "1"}}
    begun = ada.http.post(
        url, headers=accept, json={"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello}
    )
    headers = accept | {"Mcp-Session-Id": begun.headers["mcp-session-id"]}
    ping = {"jsonrpc": "2.0", "id": 2, "method": "ping"}
    assert [each.http.post(url, headers=headers, json=ping).status_code for each in (gus, api, ada)] == [
        404,
        404,
        200,
    ]
