"""The sample, deployed as processes, is used, scaled and hurt. For `make test-deploy`."""

import asyncio
import json
import os
import signal
import socket
import ssl
import subprocess
import sys
from contextlib import asynccontextmanager, closing
from http.client import HTTPConnection
from unittest.mock import patch

import pytest

import planbus
from deployer.environment import NODES
from deployer.local import Local
from deployer.scaling import backlog, lag, page, triggers
from deployer.state import State
from deployer.templates import DEPLOY
from deployer.topology import read_topology
from planbus_schemas.errors import StorageFull
from support.cluster import free_ports
from support.collector import Collector
from support.servers import until
from support.services import eventually, plan, step

pytestmark = pytest.mark.timeout(900)
SLOW = 180


def shell(state, user, *arguments):
    """A command, as the manual says to give one."""
    line = 'unset NATS_URL; . "$0" && exec "$@"'
    command = ["sh", "-c", line, state / "as" / user, sys.executable, "-m", "planbus", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=SLOW, stdin=subprocess.DEVNULL)


def test_the_command_deploys_and_a_run_outlives_it(tmp_path):
    state, port = tmp_path / "state", free_ports()
    command = [sys.executable, DEPLOY / "deploy.py", "local", "--state", state, "--port", str(port)]

    def deployed(use):
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            try:
                assert any("planbus is ready" in line for line in process.stderr)
                use()
            finally:
                process.send_signal(signal.SIGINT)
                process.communicate(timeout=SLOW)
        assert process.returncode == 0 and page(port + 6, "varz") is None

    def token():
        return State(state).variables("console")["PLANBUS_CONSOLE_TOKEN"]

    def console(token, path, body=None):
        headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        with closing(HTTPConnection("127.0.0.1", port + 9, timeout=SLOW)) as connection:
            connection.request("POST" if body else "GET", f"/api/v1/{path}", body, headers)
            return (reply := connection.getresponse()).status, reply.read()

    def first():
        assert shell(state, "client", "run", "tea milk", "--to", "orders", "--id", "r").returncode == 3
        for user in "shipping", "packing", "planner", "client":
            refused = shell(state, user, "approve", "r")
            assert refused.returncode == 2 and "NATS does not let this user" in refused.stderr
        again = subprocess.run(command, capture_output=True, text=True)
        assert again.returncode == 2 and f"Cannot use port {port}" in again.stderr

    def second():
        assert shell(state, "client", "wait", "r").returncode == 3
        assert console("wrong", "runs/r")[0] == 401
        [question] = json.loads(console(token(), "runs/r")[1])["questions"]
        assert console(token(), f"runs/r/questions/{question['id']}/approve", "{}")[0] == 204
        assert shell(state, "client", "wait", "r").stdout == "Shipped 2 boxes.\n"

    deployed(first)
    deployed(second)
    logs = "".join(log.read_text() for log in state.glob("logs/*"))
    assert "violation for publish" not in logs and "eof_received" not in logs
    assert token() not in logs
    assert not any(key.read_text().strip() in logs for key in state.glob("keys/*.nk"))


@pytest.fixture
def collector(monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", (collector := Collector()).url + "/v1/traces")
    yield collector
    collector.close()


@pytest.fixture
def deployment(app, tmp_path, collector, monkeypatch):
    text = (app / "services.yaml").read_text()
    (app / "services.yaml").write_text(text.replace("grace: 70", "grace: 70, cooldown: 2"))
    topology, state = read_topology(app), State(tmp_path / "state")
    state.prepare(topology, [*NODES], 50 << 20)
    local = Local(topology, state, free_ports())
    monkeypatch.delenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
    try:
        local.start()
        until(local.ready, SLOW)
        yield local, state, {service.name: service for service in topology.services}
    finally:
        local.stop(lambda: True)


@asynccontextmanager
async def operator(local, state):
    login = {"NATS_CA": f"{state.folder}/tls/ca.pem", "NATS_NKEY": f"{state.folder}/keys/operator.nk"}
    with patch.dict(os.environ, login):
        async with planbus.connect(",".join(node.url for node in local.nodes)) as client:
            yield client


async def test_pools_follow_their_backlog_through_the_loss_of_a_node(deployment, collector):
    local, state, services = deployment
    [packing, _], [shipping, _] = triggers(services["packing"]), triggers(services["shipping"])

    async def scaled(condition):
        async def look():
            await asyncio.to_thread(local.rescale)
            await asyncio.sleep(0.3)
            return condition({name: len(workers) for name, workers in local.workers.items()})

        await eventually(look, SLOW)

    async def order(client, items):
        return await client.submit(" ".join(f"item{n}" for n in range(items)), app="orders")

    async def approved(run):
        await eventually(lambda: asked_of(run), SLOW)
        await run.approve()

    async def asked_of(run):
        return (await run.status()).questions

    # KEDA goes from any node to those in `connect_urls`, and matches their names with the consumer's leader.
    for node in local.nodes:
        varz = json.loads(page(node.monitor, "varz"))
        assert varz["server_name"] == node.name and varz["jetstream"]["config"]["sync_always"]
        assert sorted(varz["connect_urls"]) == [f"{each.host}:{each.clients}" for each in local.nodes]
    await eventually(lambda: lag(packing, local.monitors) == lag(shipping, local.monitors) == 0)
    assert lag(packing | {"consumer": "orders:pack"}, local.monitors) is None
    await scaled(lambda count: count["packing"] == count["shipping"] == 0)
    await scaled(lambda _: not local._leaving)

    async with operator(local, state) as client:
        run = await order(client, 40)
        await eventually(lambda: backlog(services["packing"], "orders:pack", local.monitors) == 40, SLOW)
        await scaled(lambda count: count["packing"] == 4 and count["shipping"] == 0)
        await eventually(
            lambda: (backlog(services["packing"], "orders:pack", local.monitors) or 40) < 40, SLOW
        )
        [account] = json.loads(page(local.nodes[0].monitor, "jsz?acc=planbus_default&consumers=true"))[
            "account_details"
        ]
        assert {len(each["cluster"]["replicas"]) for each in account["stream_detail"]} == {2}
        [calls] = [each for each in account["stream_detail"] if each["name"] == packing["stream"]]
        [queue] = [each for each in calls["consumer_detail"] if each["name"] == packing["consumer"]]
        (victim := local.servers[NODES.index(queue["cluster"]["leader"])]).child.kill()

        await approved(run)
        await eventually(lambda: lag(shipping, local.monitors) == 1, SLOW)
        await scaled(lambda count: count["shipping"] == 1)
        assert (await run.result(SLOW)).answer == "Shipped 40 boxes."
        assert (await client.world.get("shipped")).value == 40
        assert victim.child.poll() is not None
        await scaled(lambda count: count["packing"] == count["shipping"] == 0)
        await eventually(lambda: local.restart() or local.ready(), SLOW)

        # As in a rollout, each node in turn gets SIGTERM and comes back.
        later = await order(client, 12)
        await scaled(lambda count: count["packing"] > 0)
        for server in local.servers:
            server.child.terminate()
            await asyncio.to_thread(server.child.wait, SLOW)
            await eventually(server.start().ready, SLOW)
        await approved(later)
        await scaled(lambda count: count["shipping"] == 1)
        assert (await later.result(SLOW)).answer == "Shipped 12 boxes."
        assert (await client.world.get("shipped")).value == 52

        with pytest.raises(StorageFull):
            await client.submit(
                plan=plan(step("a", "pack", item="x")), app="orders", input={"a": "a" * 10**7}
            )
    senders = {f"planbus-{name}" for name in services.keys() - {"console"}}
    until(lambda: {each.service for each in collector.spans if each.trace_id == run.trace_id} == senders)


async def test_a_new_tool_is_registered_at_zero_and_nothing_gets_in_without_its_login(deployment, app):
    local, state, _ = deployment
    [packer] = local.workers["packing"]
    until(packer.gone, SLOW)
    assert packer.child.returncode == 0
    (app / "app.py").write_text((app / "app.py").read_text().replace("Stands in for", "Does"))
    subprocess.run([*packer.command, "--register"], cwd=app, env=packer.env, check=True, timeout=SLOW)
    async with operator(local, state) as client:
        assert [tool.description[:9] for tool in await client.tools() if tool.name == "pack"] == ["Does slow"]

    def refusal(*without):
        env = {name: value for name, value in packer.env.items() if name not in without}
        done = subprocess.run(packer.command, cwd=app, env=env, capture_output=True, text=True, timeout=SLOW)
        assert done.returncode == 2
        return done.stderr

    assert "refused a login with no credentials" in refusal("NATS_NKEY")
    assert "cannot be trusted" in refusal("NATS_CA")
    context = ssl.create_default_context(cafile=state.folder / "tls/ca.pem")
    with (
        socket.create_connection(("127.0.0.1", local.nodes[0].peers), SLOW) as route,
        pytest.raises((ssl.SSLError, ConnectionResetError), match=r"CERTIFICATE|reset"),
    ):
        context.wrap_socket(route, server_hostname="127.0.0.1").recv(1)
