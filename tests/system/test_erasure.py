"""Erasure with real processes, each under its own login. PLANBUS_TEST_CLUSTER=1 runs it on a cluster."""

import asyncio
import base64
import contextlib
import gzip
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from urllib.parse import quote

import pytest

import planbus
from console.harness import TOKEN, Api, link_of
from planbus_schemas import messages as m
from planbus_schemas.errors import NotGranted
from support import customer_app
from support.erasure import holding, nowhere
from support.secured import secured
from support.services import Services, asked, eventually, plan, step

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]

APP = customer_app.__file__
USERS = {
    "router": {"role": "router"},
    "admin": {"role": "admin"},
    "planner": {"role": "planner", "app": APP, "triggers": True},
    "executor": {"role": "executor", "app": APP},
    "console": {"role": ["client", "approver"]},
}
ACME = {"tenant": "acme"}


@pytest.fixture
def place(tmp_path):
    with secured(tmp_path, USERS) as place:
        place.services = services = Services(tmp_path)
        try:
            place.router = services.ready(services.spawn("router", env=place.env("router")))[0]
            services.ready(
                *(services.spawn(r, "--app", APP, env=place.env(r)) for r in ("planner", "executor"))
            )
            yield place
        finally:
            services.kill_all()


@pytest.fixture
async def client(place):
    async with contextlib.AsyncExitStack() as stack:
        yield await stack.enter_async_context(place.login("admin", planbus.connect()))


def start(place, *arguments):
    command = [sys.executable, "-m", "planbus", *map(str, arguments)]
    env = os.environ | place.env("admin")
    return subprocess.Popen(command, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)


async def command(place, *arguments):
    with start(place, *arguments) as process:
        return (await asyncio.to_thread(process.communicate, timeout=120))[0], process.returncode


async def use(client, tenant, text):
    """Leaves the text everywhere, and returns the ids of the runs that it submits."""
    whose = {"app": "crm", "principal": {"tenant": tenant, "user": text}}
    large = {"note": text, "file": f"{text} " * 60_000}
    recorded = await client.submit(f"record {text}", input=large, **whose)
    await recorded.result(60)
    fork = await recorded.fork()
    parent = await client.submit(plan=plan({"id": "c", "app": "crm", "goal": f"mail {text}"}), **whose)
    differing = await client.submit(f"differ {text}", **whose)
    sleeping = await client.submit(f"sleep {text}", **whose)
    thread = client.thread(f"chat-{tenant}", **whose)
    said = await thread.send(f"say {text}")
    await asyncio.gather(fork.result(60), said.result(60), differing.result(60), asked(parent))
    await asked(parked := await thread.send(f"mail {text}"))
    await recorded._run.send(m.Reply(question="q9", value=text, by="ann"))

    async def disputed():
        questions = [
            q
            for run in await client.runs(limit=99)
            for q in (await client.run(run.run_id).status()).questions
        ]
        return sum(q.run_id.startswith("dispute-") and text in q.text for q in questions) == 2

    await eventually(disputed, 60)
    return [each.id for each in (recorded, fork, parent, differing, sleeping, said, parked)]


async def python_replies(client, runs):
    replies = {"runs": await client.runs(limit=99), "aside": await client._bus.dead_letters.newest(99)}
    replies["facts"] = await client.world.list()
    replies["diff"] = await client.world.diff(0)
    replies["history"] = await client.world.history("customers/acme/profile")
    whose = {"app": "crm", "principal": ACME | {"user": "SECRET"}}
    replies["thread"] = await client.thread("chat-acme", **whose).messages()
    for run in map(client.run, runs):
        replies[f"own keys of {run.id}"] = await run.world.list()
        with contextlib.suppress(planbus.PlanbusError):
            replies[run.id] = await run.status()
    return {name: repr(reply) for name, reply in replies.items()}


async def command_replies(place, runs):
    lines = [
        ["runs"],
        ["aside"],
        ["world", "export"],
        ["world", "disputes"],
        ["world", "why", "customers/acme/profile"],
    ]
    lines += [["show", runs[0]], ["show", runs[2]]]
    return {
        " ".join(line): (await command(place, *line, *["--json"] * (line[-1] != "export")))[0]
        for line in lines
    }


def http_replies(api, runs):
    paths = ["v1/runs", "v1/questions", "v1/world/facts", "v1/world/history?key=customers/acme/profile"]
    paths.append("v1/threads/chat-acme/messages")
    for run in (quote(each, safe="") for each in runs):
        paths += [
            f"v1/runs/{run}",
            f"v1/runs/{run}/explanation",
            f"page/runs/{run}",
            f"page/runs/{run}/submission",
        ]
    # The stream of a run that has ended ends too.
    paths += [f"v1/runs/{runs[0]}/stream", f"v1/runs/{runs[0]}/events"]
    return {path: api.http.get(path).text for path in paths}


async def backup_of(place, name):
    said, code = await command(place, "backup", path := Path(place.folder, name))
    assert code == 0, said
    text = gzip.decompress(path.read_bytes()).decode()
    messages = map(json.loads, text.splitlines())
    return text + "".join(str(base64.b64decode(each["data"])) for each in messages if "encoding" in each)


def with_marker(replies, marker="SECRET"):
    return {name for name, reply in replies.items() if marker in reply}


async def test_after_an_erasure_the_marker_is_nowhere_and_the_other_tenant_is_whole(place, client):
    env = place.env("console") | {"PLANBUS_CONSOLE_TOKEN": TOKEN}
    api = Api(link_of(place.services.spawn("console", "--listen", "127.0.0.1:0", env=env)))
    theirs, ours = await use(client, "other", "PUBLIC"), await use(client, "acme", "SECRET")
    bus = client._bus

    async def replies():
        http = await asyncio.to_thread(http_replies, api, ours)
        return await python_replies(client, ours) | await command_replies(place, ours) | http

    # So that no check below passes for want of anything to find.
    before, stored = await replies(), await holding(bus, "SECRET")
    silent = before.keys() - with_marker(before)
    assert [name for name in silent if not ("own keys" in name or name.endswith("/explanation"))] == []
    kinds = "log", "blob", "run", "question", "aside", "call", "world.fact", "claim.message", "claim.thread"
    for kind in *kinds, "claim.text", "claim.once":
        assert any(subject.startswith(f"{kind}.") for subject in stored), kind
    assert "SECRET" in await backup_of(place, "before")
    public = sorted(await holding(bus, "PUBLIC"))

    async with place.login("console", planbus.connect()) as lesser:
        with pytest.raises(NotGranted, match="router or admin"):
            await lesser.erase(principal=ACME)
        with pytest.raises(NotGranted, match="router or admin"):
            await lesser.world.purge("customers/")
    erase = "erase", "--principal", "tenant=acme", "--keys", "customers/acme/", "--keys", "opinions/acme/"
    said, code = await command(place, *erase, "--dry-run")
    # Those that were submitted, a child, a trigger's and two disputes.
    assert code == 0 and "Would erase 11 runs, 1 thread and 3 shared keys." in said
    assert await holding(bus, "SECRET") == stored
    said, code = await command(place, *erase)
    assert code == 0 and "Erased 11 runs, 1 thread and 3 shared keys." in said and "  visits" in said

    assert await holding(bus, "SECRET") == []
    assert with_marker(await replies()) == set()
    backup = await backup_of(place, "after")
    assert "SECRET" not in backup and "PUBLIC" in backup
    assert sorted(await holding(bus, "PUBLIC")) == public
    assert (await client.run(theirs[0]).result()).answer == "PUBLIC " * 60_000
    assert (await client.world.get("visits")).value == 2
    for run in map(client.run, (theirs[2], theirs[-1])):
        await run.approve()
        assert (await run.result(60)).status == "succeeded"

    assert (await command(place, "world", "purge", "customers/other/")) == ("Purged 2 keys.\n", 0)
    assert await client.world.list("customers/") == []


async def test_routers_finish_an_erasure_whose_command_was_killed(place, client):
    await use(client, "acme", "SECRET")
    place.router.send_signal(signal.SIGSTOP)
    with start(
        place, "erase", "--principal", "tenant=acme", "--keys", "customers/", "--keys", "opinions/"
    ) as erasing:
        await eventually(lambda: holding(client._bus, "claim.erased"), 60)
        erasing.kill()
    place.router.kill()
    assert await holding(client._bus, "SECRET")

    place.services.ready(place.services.spawn("router", env=place.env("router")))
    await eventually(lambda: nowhere(client._bus, "SECRET"), 120)
    assert await client.runs() == []
    assert (await client.erase(principal=ACME)).shared_keys == ["visits"]


async def test_what_a_tool_stores_after_the_erasure_goes_too(place, client):
    lingering = step("s", "linger", text="SECRET", folder=str(place.folder))
    await client.submit(plan=plan(lingering), app="crm", principal=ACME)
    await eventually((place.folder / "started").exists)
    await client.erase(principal=ACME, keys=["customers/acme/"])
    assert await holding(client._bus, "SECRET") == []

    place.router.send_signal(signal.SIGSTOP)
    (place.folder / "go").touch()
    await eventually((place.folder / "wrote").exists)
    assert len(await holding(client._bus, "SECRET")) >= 3
    place.router.send_signal(signal.SIGCONT)
    await eventually(lambda: nowhere(client._bus, "SECRET"), 120)
