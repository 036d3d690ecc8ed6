import re

import pytest

from console.harness import APP, served
from support.services import Services

# `make test-browser` names it.
collect_ignore = ["browser"]


@pytest.fixture(scope="session")
def api(server, tmp_path_factory):
    """One `planbus up` for all tests, each of which looks only at its own runs and keys."""
    flags = "--app", APP, "--allow-host", "Console.Example", "--policy", APP.with_name("policy.yaml")
    with served(server, tmp_path_factory.mktemp("console"), *flags) as api:
        yield api
        assert not re.search(r"planbus.console.\w+.*line|ASGI|never retrieved", api.log.read_text())


@pytest.fixture
def services(tmp_path):
    yield (services := Services(tmp_path))
    services.kill_all()
