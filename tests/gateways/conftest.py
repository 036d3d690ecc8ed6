import secrets
from pathlib import Path

import pytest

import planbus
from console.harness import TOKEN, link_of
from support.services import Services


class Shop:
    """Its app runs throughout. Its console is a process of its own, which a test may kill."""

    def __init__(self, services, place):
        self.services, self.place, self.address = services, place, "127.0.0.1:0"
        self.headers = {"Authorization": f"Bearer {TOKEN}"}
        app = services.spawn("up", *place, "--app", Path(__file__).with_name("app.py"), "--no-console")
        self.start_console()
        services.ready(app)

    def start_console(self):
        env = {"PLANBUS_CONSOLE_TOKEN": TOKEN}
        self.console = self.services.spawn("console", *self.place, "--listen", self.address, env=env)
        self.url = link_of(self.console).rstrip("/")
        self.address = self.url.removeprefix("http://")

    def restart_console(self):
        self.console.kill()
        self.console.wait()
        self.start_console()


@pytest.fixture(scope="session")
def shop(server, tmp_path_factory):
    services = Services(tmp_path_factory.mktemp("gateways"))
    try:
        yield Shop(services, ("--nats", server.url, "--namespace", f"g{secrets.token_hex(5)}"))
    finally:
        services.kill_all()


@pytest.fixture
async def operator(shop):
    async with planbus.connect(shop.place[1], namespace=shop.place[3]) as client:
        yield client
