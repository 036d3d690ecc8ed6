"""The life of a named token: made, stored, backed up, expired and revoked."""

import asyncio
import json
from urllib.parse import quote

import pytest
from mcp import Client, MCPError
from mcp.client.streamable_http import streamable_http_client

from cli.harness import planbus
from console.harness import APP, TOKEN, Api, at, link_of, step
from console.tenants import bearing, gateway, new_token, on_bus, revoke, signed_in, unique
from planbus.cli.tokens.actions import identity_of
from planbus.client.client import open_client_bus
from planbus_schemas.errors import BadInput, NotGranted
from support.secured import USERS, secured
from support.servers import until
from support.services import eventually

OPTIONS = {"roles": ["client"], "goals_only": False, "days": 90}
OPTIONS |= dict.fromkeys(("tenant", "apps", "read", "write", "principal"))


def test_only_a_hash_is_stored(api):
    token = new_token(api.place, name := unique("ada"), "observer")

    async def stored(bus):
        messages = bus.js.read(bus.subjects.stream("claim"), bus.subjects.under("claim.token"))
        return str([each async for each in messages])

    text = on_bus(api.place, stored)
    assert name in text and token.removeprefix("pbt_")[:16] not in text
    assert bearing(api, token).get("v1/me")["name"] == name
    assert "wrong" in bearing(api, token[:-1] + ("0" if token[-1] != "0" else "1")).get("v1/me", 401)


def test_an_expired_token_is_refused(api):
    assert "expired" in signed_in(api, "ada", "admin", seconds=-1).get("v1/me", 401)


@pytest.mark.parametrize(
    ("name", "options", "saying"),
    [
        ("ada", {"roles": ["aprover"]}, 'Did you mean "approver"'),
        ("ada", {"roles": ["executor"]}, "cannot have the role"),
        ("ada", {"tenant": ""}, "cannot be a tenant"),
        ("ada", {"tenant": "acme::x"}, "cannot be a tenant"),
        ("ada", {"tenant": "*"}, "cannot be a tenant"),
        ("ada", {"principal": ["tenant=globex"]}, "Leave them out"),
        ("ada", {"principal": [f"note={'x' * 20_000}"]}, "the most is"),
        ("ada", {"days": float("nan")}, "--days"),
        ("ada", {"days": 0}, "--days"),
        ("ada", {"apps": [""]}, "app name"),
        ("ada\u202e", {}, "cannot be a name"),
        ("", {}, "cannot be a name"),
    ],
)
def test_a_token_that_could_mislead_is_not_made(name, options, saying):
    with pytest.raises(BadInput, match=saying):
        identity_of(name, **OPTIONS | options)


@pytest.mark.slow
def test_the_commands_and_a_restore(api, tmp_path, services):
    name = unique("ada")

    def tokens(*arguments, code=0):
        return planbus("tokens", *arguments, *api.place, code=code)

    flags = "--role", "client", "--to", "desk", "--read", "prices/*", "--principal", "tier=2"
    kept, gone, leaked = (tokens("create", name, "--tenant", each, *flags).stdout.strip() for each in "abc")
    me = bearing(api, kept).get("v1/me")
    assert me["principal"] == {"tenant": "a", "user": name, "tier": 2}
    assert (me["apps"], me["world"]) == (["desk"], {"read": ["prices/*"]})
    [listed] = [
        it for it in json.loads(tokens("list", "--tenant", "a", "--json").stdout) if it["identity"] == me
    ]
    assert me["expires_at"] - listed["created_at"] == pytest.approx(90 * 86_400, abs=60)
    assert listed["id"] in (table := tokens("list").stdout) and kept not in table
    assert "Add --tenant" in tokens("revoke", name, code=2).stderr
    tokens("revoke", name, "--tenant", "b")
    tokens("revoke", leaked)
    assert leaked not in tokens("revoke", leaked, code=2).stderr

    planbus("backup", file := str(tmp_path / "backup"), *api.place)
    planbus("restore", file, *(place := (*api.place[:3], unique("restored"))))
    console = services.spawn(
        "console", *place, "--listen", "127.0.0.1:0", env={"PLANBUS_CONSOLE_TOKEN": TOKEN}
    )
    restored = Api(link_of(console))
    assert bearing(restored, kept).get("v1/me") == me
    for token in gone, leaked:
        bearing(restored, token).get("v1/me", 401)


@pytest.mark.slow
@pytest.mark.parametrize("end", ["revoked", "expired"])
def test_open_streams_end_with_their_token(api, end):
    api.asked(run := api.start(step("pay", "send")))
    ada = signed_in(api, "ada", "observer", seconds=3 if end == "expired" else 3600)
    paths = f"{at(run)}/events", f"{at(run)}/stream", "v1/questions/events", "page/changes"
    streams = [ada.http.send(ada.http.build_request("GET", path), stream=True) for path in paths]
    assert {each.status_code for each in streams} == {200}
    if end == "revoked":
        revoke(api.place, ada.token)
    for each in streams:
        assert end in each.read().decode().partition("event: refusal\n")[2]
    ada.get("v1/me", 401)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_an_mcp_call_ends_with_its_token_and_leaves_its_run(api, mode):
    ada = signed_in(api, "ada", "client", tenant=(tenant := unique("acme")))
    watcher = signed_in(api, "bob", "client", tenant=tenant)
    async with (
        gateway(api, ada, "") as http,
        Client(streamable_http_client(f"{api.link}mcp/desk", http_client=http), mode=mode) as mcp,
    ):
        call = asyncio.create_task(mcp.call_tool("toil", {"text": "busy"}))
        [run] = await eventually(lambda: watcher.get("v1/runs", status="running")["runs"])
        revoke(api.place, ada.token)
        for request in call, mcp.list_tools(), mcp.call_tool("echo", {}):
            with pytest.raises(MCPError):
                await asyncio.wait_for(request, 30)
    watcher.post(f"{at(run['run_id'])}/cancel", 202)
    assert "bob" in watcher.until(run["run_id"], "cancelled")["error"]["message"]


@pytest.mark.slow
async def test_an_a2a_stream_ends_with_its_token(api):
    ada = signed_in(api, "ada", "client", tenant=unique("acme"))
    ada.asked(run := ada.post("v1/threads/t/messages", 202, app="desk", text="child: a")["run_id"])
    async with gateway(api, ada, "a2a/desk/") as http:
        async with http.stream("GET", f"tasks/{quote(run, safe='')}:subscribe") as stream:
            revoke(api.place, ada.token)
            assert "AUTH_REQUIRED" in (await stream.aread()).decode()
        assert (await http.get("tasks")).status_code == 401
    assert api.get(at(run))["status"] == "waiting"


@pytest.mark.slow
def test_under_accounts_only_an_admin_writes_tokens_and_every_console_sees_them(tmp_path, services):
    with secured(tmp_path, USERS | {"console": {"role": ["client", "approver"]}}) as place:
        services.ready(services.spawn("up", "--app", APP, "--no-console", env=place.env("admin")))
        env = {"PLANBUS_CONSOLE_TOKEN": TOKEN}
        consoles = [
            services.spawn("console", "--listen", "127.0.0.1:0", env=place.env(user) | env)
            for user in ("console", "observer")
        ]
        made = planbus("tokens", "create", "ada", "--role", "admin", "--tenant", "acme", **place.env("admin"))
        ada, reader = (bearing(Api(link_of(each)), made.stdout.strip()) for each in consoles)
        ada.post(f"{reader.asked(ada.start(step('pay', 'send'), run_id='one'))}/approve", 204)
        reader.until("one", "succeeded")
        assert "admin role" in ada.request("delete", at("one"), 403).text

        async def forge(user):
            async with place.login(user, open_client_bus(None, None)) as bus:
                with pytest.raises(NotGranted):
                    await bus.claims.swap("token", "forged", value={}, version=0)
                with pytest.raises(NotGranted):
                    await bus.claims.remove("token", "forged")

        for user in "payer", "planner", "console":
            asyncio.run(forge(user))
        assert "admin role" in planbus("tokens", "revoke", "ada", code=2, **place.env("console")).stderr
        planbus("tokens", "revoke", "ada", **place.env("admin"))
        until(lambda: {each.http.get("v1/me").status_code for each in (ada, reader)} == {401})
