import pytest

from support.services import Services


@pytest.fixture
def services(nats, tmp_path):
    services = Services(tmp_path)
    yield services
    services.kill_all()
    for process in services.processes:
        print(f"--- {process.log.name}\n{process.log.read_text()}")
