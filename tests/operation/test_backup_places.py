"""The commands, on each kind of server."""

import asyncio
import json
import os
import sys

import pytest

import planbus
from planbus.hosting.roles import Roles, host
from support.cluster import Cluster
from support.depot import LARGE, chain, depot, question_of
from support.secured import secured

USERS = {role: {"role": role} for role in ("router", "admin", "client", "approver", "observer")}
USERS["worker"] = {"role": "executor", "tools": ["default:large", "default:scribble", "default:wire"]}
PLAN = chain("large", "scribble", "wire a") | {"answer": "${s0}"}


async def command(*words, **env):
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "planbus", *words, stdout=-1, stderr=-1, env=os.environ | env
    )
    out, errors = await process.communicate()
    return process.returncode, (errors if process.returncode else out).decode()


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path) as cluster:
        yield cluster


@pytest.fixture
def places(tmp_path):
    (old := tmp_path / "old").mkdir(), (new := tmp_path / "new").mkdir()
    with secured(old, USERS) as first, secured(new, USERS) as second:
        yield first, second


async def goes_on(app, run, approving):
    await approving.approve()
    question = await question_of(run, "unknown_outcome")
    assert app.did == []
    await run.answer(question, "retry")
    assert (await run.result(60)).answer == LARGE and app.did == ["a"]
    assert (await run.world.get("scratch")).value == 1


@pytest.mark.slow
async def test_from_the_embedded_server_to_a_cluster_and_to_another_home(app, cluster, tmp_path, monkeypatch):
    first, second = tmp_path / "first", tmp_path / "second"
    async with planbus.connect() as client, app.serve():
        await question_of(await client.submit(plan=PLAN, run_id="r"), "approval")
        history = await client.world.history("scribbles")
        assert json.loads((await command("backup", first, "--json"))[1])["runs"] == 1
    assert first.stat().st_mode & 0o777 == 0o600

    assert (await command("restore", first, "--nats", cluster.url))[1].startswith("Restored 1 run and")
    async with planbus.connect(cluster.url) as client, app.serve(cluster.url):
        await goes_on(app, client.run("r"), client.run("r"))
        assert (await command("backup", second, NATS_URL=cluster.url))[1].startswith("Backed up 1 run and")

    monkeypatch.setenv("PLANBUS_HOME", str(tmp_path / "another"))
    assert (await command("restore", second, "--final"))[0] == 0
    async with planbus.connect() as client:
        assert (await client.run("r").result(30)).answer == LARGE
        assert await client.world.history("scribbles") == history != []


@pytest.mark.slow
async def test_under_accounts_an_observer_backs_up_and_only_an_admin_restores(places, tmp_path):
    (old, new), file, app = places, tmp_path / "file", depot()
    grant = {"tools": {name.partition(":")[2]: {} for name in USERS["worker"]["tools"]}}

    def router(place):
        return place.login("router", host(Roles(router="service"), None, None))

    def worker(place):
        return place.login("worker", app.serve(grant=grant, router=False))

    async with router(old), worker(old), old.login("client", planbus.connect()) as client:
        await question_of(await client.submit(plan=PLAN, run_id="r"), "approval")
        assert (await command("backup", file, **old.env("observer")))[0] == 0
        code, said = await command("restore", file, **old.env("client"))
        assert code == 2 and "router or admin role" in said

    assert (await command("restore", file, **new.env("admin")))[0] == 0
    async with (
        router(new),
        worker(new),
        new.login("client", planbus.connect()) as client,
        new.login("approver", planbus.connect()) as approver,
    ):
        await goes_on(app, client.run("r"), approver.run("r"))
