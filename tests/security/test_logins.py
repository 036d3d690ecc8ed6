"""Each way to log in gets through to a real server over TLS, and a wrong one is named but never shown."""

import pytest

from deployer.certificates import new_authority, new_certificate
from planbus_bus.access.login import Key, Login
from planbus_bus.transport.address import Address
from planbus_bus.transport.connection import Connection
from planbus_schemas.errors import PlanbusError
from support.hosted import under_an_operator
from support.servers import Server
from support.services import eventually

SECRET, WRONG = "right-s3cret", "wrong-s3cret"
TLS = 'tls {cert_file: "server.pem", key_file: "server.key", ca_file: "ca.pem", timeout: 30, verify: %s}\n'


@pytest.fixture
def serve(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    authority, servers = new_authority(), []
    pairs = {"ca": authority, "server": new_certificate(authority, []), "stranger": new_authority()}
    for name, (certificate, key) in pairs.items():
        (tmp_path / f"{name}.pem").write_bytes(certificate)
        (tmp_path / f"{name}.key").write_bytes(key)

    def start(config):
        (tmp_path / "server.conf").write_text(config)
        servers.append(Server(tmp_path, "-c", "server.conf", "-js", "-sd", "store"))
        return servers[-1]

    yield start
    for server in servers:
        server.kill()


async def log_in(server, **variables):
    url = server.url.replace("tls://", "nats://")
    connection = Connection(
        Address(url, login=Login.from_environ({"NATS_CA": "ca.pem"} | variables, url)), "test"
    )
    await connection.open(20)
    return connection


async def refusal(server, **variables):
    with pytest.raises(PlanbusError) as raised:
        await log_in(server, **variables)
    assert "s3cret" not in str(raised.value) and "SU" not in str(raised.value).replace("with SU", "")
    return str(raised.value)


@pytest.mark.parametrize(
    ("block", "variables", "secret"),
    [
        (f'token: "{SECRET}"', {}, "NATS_TOKEN"),
        (f'user: ada, password: "{SECRET}"', {"NATS_USER": "ada"}, "NATS_PASSWORD"),
    ],
)
async def test_a_token_or_a_password(serve, caplog, block, variables, secret):
    server = serve(TLS % "false" + f"authorization {{{block}, timeout: 30}}")
    assert "refused the credentials in NATS_" in await refusal(server, **variables, **{secret: WRONG})
    assert "with no credentials" in await refusal(server)
    connection = await log_in(server, **variables, **{secret: SECRET})
    server.process.terminate()
    await eventually(lambda: not connection.up)
    await connection.close()
    assert [record.name for record in caplog.records] == ["planbus.bus"] and SECRET not in caplog.text


async def test_certificates_of_both_sides(serve):
    server = serve(TLS % "true")
    own = {"NATS_CERT": "server.pem", "NATS_KEY": "server.key"}
    await (await log_in(server, **own)).close()
    assert "cannot be trusted" in await refusal(server, **own, NATS_CA="stranger.pem")
    assert "wants a certificate" in await refusal(server)
    assert "is no certificate of the key" in await refusal(server, **own | {"NATS_KEY": "stranger.key"})


async def test_nothing_is_sent_to_a_server_without_tls(serve):
    server = serve(f'authorization {{token: "{SECRET}"}}')
    assert "offers no TLS" in await refusal(server, NATS_TOKEN=SECRET)
    assert "It takes a path" in await refusal(server, NATS_NKEY=Key.new().seed.decode())


async def test_a_credentials_file(serve, tmp_path):
    config, credentials = under_an_operator(ours={})
    server = serve(TLS % "false" + config)
    token = credentials["ours"].split()[0]
    (tmp_path / "right.creds").write_text(credentials["ours"])
    (tmp_path / "wrong.creds").write_text(f"{token}\n\n{Key.new().seed.decode()}\n")
    await (await log_in(server, NATS_CREDS="right.creds")).close()
    assert "refused the credentials in NATS_CREDS" in await refusal(server, NATS_CREDS="wrong.creds")
