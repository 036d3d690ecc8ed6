import signal
import socket
import time

import pytest

import planbus
from planbus.hosting.health import Health, serve_health
from support.probes import probe
from support.servers import Server, until
from support.services import APP, Services, eventually, plan, step


@pytest.fixture
def address():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return f"127.0.0.1:{taken.getsockname()[1]}"


@pytest.mark.slow
async def test_a_service_is_alive_throughout_and_ready_only_while_it_serves(tmp_path, address, monkeypatch):
    server, services = Server(tmp_path), Services(tmp_path)
    monkeypatch.setenv("NATS_URL", server.url)

    def reaches(*state):
        def first_line():
            return (answer := probe(address, "readyz")) and (answer[0], answer[1].splitlines()[0])

        until(lambda: first_line() == state, what=str(state))
        assert probe(address, "healthz") == (200, "ok")

    try:
        server.kill()
        process = services.spawn("up", "--app", APP, env={"PLANBUS_HEALTH": address})
        reaches(503, "starting")
        server.start()
        reaches(200, "ok")
        server.kill()
        reaches(503, "not connected to NATS")
        server.start()
        reaches(200, "ok")
        async with planbus.connect() as client:
            await client.submit(plan=plan(step("a", "charge", name="a", gated=True)))
            await eventually(lambda: services.entries("start"))
        process.send_signal(signal.SIGTERM)
        reaches(503, "draining")
        services.open_gate("a")
        assert process.wait(30) == 0
    finally:
        services.kill_all()
        server.kill()


async def test_a_loop_that_does_not_turn_is_not_alive(address, monkeypatch):
    health = Health()
    with serve_health(health, address), health.watch_loop("the app"):
        assert probe(address, "healthz") == (200, "ok") and probe(address, "other")[0] == 404
        monkeypatch.setattr("planbus.hosting.health.STUCK_SECONDS", 0.05)
        time.sleep(0.06)
        assert probe(address, "healthz")[0] == 503 and "the app" in probe(address, "readyz")[1]
        with pytest.raises(planbus.PlanbusError, match="free port"), serve_health(health, address):
            pass


@pytest.mark.parametrize(
    "text", ["", "8080", ":8080", "localhost", "127.0.0.1:0", "127.0.0.1:70000", "http://a:1"]
)
def test_an_address_is_a_host_and_a_port(text):
    with pytest.raises(planbus.PlanbusError, match="HOST:PORT"), serve_health(Health(), text):
        pass
