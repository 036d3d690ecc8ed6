import os
import secrets

import pytest
from hypothesis import HealthCheck, settings

import planbus
from support.servers import Server
from support.services import Services

# A busy machine must not fail a test.
settings.register_profile("untimed", deadline=None, suppress_health_check=[HealthCheck.too_slow])
settings.load_profile("untimed")


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    """No test reaches a server, a collector, a store or a namespace other than its own."""
    monkeypatch.delenv("NATS_URL", raising=False)
    monkeypatch.delenv("PLANBUS_NAMESPACE", raising=False)
    for name in [name for name in os.environ if name.startswith(("OTEL_", "TRACEPARENT", "PLANBUS_LOG_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PLANBUS_HOME", str(tmp_path / "planbus-home"))
    # Or a pytest that the test starts would delete the folders of earlier test runs, which can take minutes.
    monkeypatch.setenv("PYTEST_DEBUG_TEMPROOT", str(tmp_path))


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("nats"))
    yield server
    server.kill()


@pytest.fixture
def nats(server, own_home, monkeypatch):
    """Points this process and its children at a fresh namespace on the shared server."""
    monkeypatch.setenv("NATS_URL", server.url)
    monkeypatch.setenv("PLANBUS_NAMESPACE", f"t{secrets.token_hex(5)}")
    return server.url


@pytest.fixture
def services(nats, tmp_path):
    services = Services(tmp_path)
    yield services
    services.kill_all()
    for process in services.processes:
        print(f"--- {process.log.name}\n{process.log.read_text()}")


@pytest.fixture
async def client(nats):
    async with planbus.connect() as client:
        yield client
