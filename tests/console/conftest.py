import re
import secrets

import pytest

from console.harness import APP, TOKEN, Api, link_of
from support.services import Services

# `make test-browser` names it.
collect_ignore = ["browser"]


@pytest.fixture(scope="session")
def api(server, tmp_path_factory):
    """One `planbus up` for all tests, each of which looks only at its own runs and keys."""
    services = Services(tmp_path_factory.mktemp("console"))
    place = "--nats", server.url, "--namespace", f"c{secrets.token_hex(5)}"
    flags = "--app", APP, "--listen", "127.0.0.1:0", "--allow-host", "Console.Example"
    flags += "--policy", APP.with_name("policy.yaml")
    process = services.spawn("up", *place, *flags, env={"PLANBUS_CONSOLE_TOKEN": TOKEN})
    try:
        api = Api(link_of(process))
        api.place = place
        yield api
        api.http.close()
        assert not re.search(r"planbus.console.\w+.*line|ASGI|never retrieved", process.log.read_text())
    finally:
        services.kill_all()


@pytest.fixture
def services(tmp_path):
    yield (services := Services(tmp_path))
    services.kill_all()
