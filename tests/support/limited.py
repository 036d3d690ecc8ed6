"""A server with limits of its own, or of its account."""

import signal

import pytest

from support.servers import Server


@pytest.fixture
def limited(tmp_path, monkeypatch):
    """Starts a server with these limits. A second call reloads it with others."""
    servers = []

    def configure(server="", account="", top=""):
        (tmp_path / "nats.conf").write_text(
            f'{top}\njetstream {{ store_dir: "{tmp_path}/store", limits {{ {server} }} }}\nno_auth_user: u\n'
            f"accounts {{ A {{ jetstream {{ {account or 'max_streams: -1'} }}, users: [{{ user: u }}] }} }}"
        )
        if servers:
            return servers[0].process.send_signal(signal.SIGHUP)
        servers.append(Server(tmp_path, "-c", str(tmp_path / "nats.conf")))
        monkeypatch.setenv("NATS_URL", servers[0].url)

    yield configure
    for server in servers:
        server.kill()
