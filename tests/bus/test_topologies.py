"""The ways in which a deployment may reach its JetStream."""

import asyncio
from urllib.parse import quote

import pytest

import planbus
from planbus import App
from planbus_bus.bus import open_bus
from planbus_bus.transport.address import Address
from planbus_schemas.errors import BadInput, Unreachable
from support.cluster import free_port
from support.servers import Server
from support.services import eventually, plan, step

# nats-py gives aiohttp a timeout in an older form.
pytestmark = pytest.mark.filterwarnings("ignore:parameter 'timeout':DeprecationWarning")

app = App()


@app.tool(effect="write")
async def double(text: str) -> str:
    return text * 2


@pytest.fixture
def start(tmp_path):
    servers = []

    def start(config, jetstream=""):
        (folder := tmp_path / str(len(servers))).mkdir()
        store = "" if jetstream is None else f'jetstream {{ store_dir: "{folder}"\n{jetstream}\n}}'
        (folder / "nats.conf").write_text(f"{store}\n{config}")
        servers.append(Server(folder, "-c", str(folder / "nats.conf")))
        return servers[-1]

    yield start
    for server in servers:
        server.kill()


async def works(url):
    """A run with a claim, a timer and values that travel by reference, and a batch of facts."""
    text = "x" * 300_000
    steps = plan(step("a", "double", text="${input.text}") | {"delay": 0.05}, answer="${a}")
    async with app.serve(url), planbus.connect(url) as client:
        run = await client.submit(plan=steps, input={"text": text})
        assert (await run.result(30)).answer == text * 2
        await client.world.put_many({"k/a": 1, "k/b": 2})
        assert [fact.value for fact in await client.world.list("k/")] == [1, 2]


async def test_over_websocket_with_a_password_in_the_url(start):
    password, port = "p@ss:w/ord, 100%", free_port()
    start(
        f'authorization {{ user: "a@b", password: "{password}" }}\n'
        f'websocket {{ listen: "127.0.0.1:{port}", no_tls: true }}'
    )
    await works(f"ws://a%40b:{quote(password, safe='')}@127.0.0.1:{port}")


async def test_a_websocket_connection_comes_back(start):
    server = start(f'websocket {{ listen: "127.0.0.1:{(port := free_port())}", no_tls: true }}')
    async with planbus.connect(f"ws://127.0.0.1:{port}") as client:
        await client.world.put("k", 1)
        server.kill()
        await eventually(lambda: not client._bus.connection.up)
        await asyncio.to_thread(server.start)
        assert (await client.world.put("k", 2)).version == 2


async def test_websocket_without_its_library_names_the_extra(monkeypatch):
    monkeypatch.setattr("planbus_bus.transport.address.find_spec", lambda name: None)
    with pytest.raises(BadInput, match=r"^ws://127\.0\.0\.1:1 needs the `websocket` extra"):
        async with planbus.connect("ws://me:secret@127.0.0.1:1"):
            pass


@pytest.mark.parametrize(
    ("login", "given"), [('user: me, password: "a/b%c"', "me:a%2Fb%25c"), ('token: "a b"', "a%20b")]
)
async def test_credentials_in_a_url_are_percent_decoded(start, login, given):
    server = start(f"authorization {{ {login} }}")
    async with planbus.connect(f"nats://{given}@127.0.0.1:{server.port}") as client:
        assert await client.runs() == []


def leaf_of(start, hub, own):
    port = free_port()
    start(f'leafnodes {{ listen: "127.0.0.1:{port}" }}', hub)
    return start(f'leafnodes {{ remotes: [{{ url: "nats://127.0.0.1:{port}" }}] }}', own)


async def linked(leaf):
    async with open_bus(leaf.url, None, name="test", retry_timeout=20, connect_timeout=30):
        pass


@pytest.mark.parametrize("login", ["nats://u:sec,ret", "u:sec,ret", "nats://sec,r,et", "nats://u:p@sec,ret"])
def test_a_bare_comma_in_credentials_is_refused_without_repeating_them(login):
    with pytest.raises(BadInput, match="Write it as %2C") as refusal:
        Address(f"{login}@127.0.0.1:4222")
    assert "sec" not in str(refusal.value)


@pytest.mark.parametrize("url", ["u:p@a,u:p@b", "nats://u:p@a,b", "nats://a,nats://u:p@b"])
def test_each_server_of_a_list_may_have_credentials(url):
    assert str(Address(url)) == url.replace("u:p@", "")


@pytest.mark.parametrize("own", [None, "domain: edge"])
async def test_on_a_leaf_node_with_the_domain_of_its_hub(start, tmp_path, monkeypatch, caplog, own):
    leaf = leaf_of(start, "domain: hub", own)
    monkeypatch.setenv("PLANBUS_JS_DOMAIN", "hub")
    await linked(leaf)
    await works(leaf.url)
    assert list(tmp_path.glob("0/**/planbus_default_LOG")) and not list(tmp_path.glob("1/**/planbus_*"))
    assert not caplog.text


async def test_on_a_leaf_node_that_is_given_its_hubs_jetstream_with_no_domain(start):
    port, mapping = free_port(), 'default_js_domain { "$G": "" }'
    start(f'{mapping}\nleafnodes {{ listen: "127.0.0.1:{port}" }}')
    leaf = start(f'{mapping}\nleafnodes {{ remotes: [{{ url: "nats://127.0.0.1:{port}" }}] }}', None)
    await linked(leaf)
    await works(leaf.url)


@pytest.mark.parametrize(
    ("domain", "words"),
    [("", "If it is a leaf node, set PLANBUS_JS_DOMAIN"), ("hbu", "in the domain 'hbu'"), ("a.b", "no dot")],
)
async def test_a_domain_that_is_missing_or_wrong_is_named(start, monkeypatch, domain, words):
    leaf = leaf_of(start, "domain: hub", None)
    monkeypatch.setenv("PLANBUS_JS_DOMAIN", domain)
    with pytest.raises(planbus.PlanbusError, match=words):
        async with planbus.connect(leaf.url):
            pass


async def test_a_limit_on_connections_is_named(start):
    server = start("max_connections: 1")
    async with planbus.connect(server.url):
        with pytest.raises(Unreachable, match=r"maximum (of )?connections.*Raise that limit"):
            async with planbus.connect(server.url):
                pass


async def test_a_client_says_at_once_that_it_belongs_to_another_loop(nats):
    async with planbus.connect() as client:
        run = await client.submit(plan=plan(step("a", "double", text="a")))
        calls = [
            lambda: client.submit(plan=plan(step("a", "double", text="a"))),
            lambda: client.world.get("k"),
            lambda: run.result(),
            lambda: run.cancel(),
        ]
        for call in calls:
            with pytest.raises(BadInput, match="another event loop"):
                await asyncio.to_thread(lambda c=call: asyncio.run(c()))
        assert await client.world.get("k") is None
