"""Our nats-py client: its fast paths change no byte, and the plain client has each fault that it fixes."""

import asyncio
import itertools
import ssl
from contextlib import asynccontextmanager, closing, suppress

import pytest
from nats.aio.client import Client
from nats.errors import ConnectionClosedError, MaxPayloadError, NoServersError

from deployer.certificates import new_authority, new_certificate
from planbus_bus.transport.nats_patches import PatchedClient
from support.servers import Server
from support.services import eventually

# If the plain client passes such a test, nats-py has fixed the fault, and our override can go.
STILL_FAULTY = pytest.mark.xfail(strict=True, raises=AssertionError, reason="a fault of nats-py")
NAMES = ["Nats-Msg-Id", "a", "", " a", "a b", "a:", "a: b\r\nc", "é", "a\n"]
VALUES = ["1", "a:b", "a:", "", " a", "a ", "a b", "a\r\nB: c", "a\n", "a\rb", "é", "\x7f", "\x00"]
HEADERS = [
    None,
    {},
    *({name: value} for name, value in itertools.product(NAMES, VALUES)),
    *({"First": "1", "Second": value} for value in VALUES),
    *({"First": value, "Second": "2"} for value in VALUES),
]


@pytest.fixture
async def client(nats):
    await (client := PatchedClient()).connect(nats)
    yield client
    await client.close()


async def test_a_fast_publish_is_written_as_nats_py_writes_it(client):
    taken = []
    for subject, reply, data, headers in itertools.product(["a.é"], ["", "b"], [b"", b"\r\n\xff"], HEADERS):
        await client.flush()
        before = list(client._pending)
        if client.publish_nowait(subject, data, reply, headers):
            await client.publish(subject, data, reply, headers)
            ours, theirs = client._pending[len(before) :]
            assert ours == theirs
            taken.append(headers)
        else:
            assert client._pending == before
    assert None in taken and {"Nats-Msg-Id": "1"} in taken and {"First": "1", "Second": "a:b"} in taken


async def test_a_fast_publish_is_sent_without_a_flush(client):
    subscription = await client.subscribe(subject := client.new_inbox())
    await client.flush()
    assert client.publish_nowait(subject, b"hello", "back", {"Name": "1"})
    message = await subscription.next_msg(30)
    assert (message.subject, message.data, message.reply) == (subject, b"hello", "back")
    assert message.headers == {"Name": "1"}


async def test_what_must_fail_or_wait_is_left_to_nats_py(client):
    # As after a reconnect to a node with a lower limit.
    client._max_payload, large = 2000, bytes(2001)
    assert not client.publish_nowait("a", large, "", None)
    with pytest.raises(MaxPayloadError):
        await client.publish("a", large)
    await client.close()
    assert not client.publish_nowait("a", b"", "", None)
    with pytest.raises(ConnectionClosedError):
        await client.publish("a")


@pytest.mark.parametrize("first", ["NATS/1.0", "NATS/1.0 408 Request Timeout"])
async def test_headers_are_read_as_nats_py_reads_them(client, first):
    for headers in filter(None, HEADERS):
        lines = [first, *(f"{name}: {value}" for name, value in headers.items()), "", ""]
        block = "\r\n".join(lines).encode()
        assert await client._process_headers(block) == await Client._process_headers(client, block)


# The faults of nats-py


@pytest.fixture(params=[PatchedClient, pytest.param(Client, marks=STILL_FAULTY)], ids=["patched", "plain"])
def either(request):
    return request.param()


@asynccontextmanager
async def connected(client, url, **options):
    await client.connect(url, allow_reconnect=False, max_reconnect_attempts=1, **options)
    try:
        yield client
    finally:
        with suppress(OSError, RuntimeError):
            await client.close()


@asynccontextmanager
async def fake_server(script):
    """Yields a URL. `script(reader, writer)` takes over at the client's first PING."""

    async def serve(reader, writer):
        with closing(writer), suppress(OSError, EOFError):
            writer.write(b'INFO {"max_payload":1048576}\r\n')
            await reader.readuntil(b"PING\r\n")
            await script(reader, writer)

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as listener:
        yield f"nats://127.0.0.1:{listener.sockets[0].getsockname()[1]}"


async def next_data(client, subscription):
    """Fails at once if the client's reader has ended."""
    await eventually(lambda: subscription.pending_msgs or client._reading_task.done())
    assert subscription.pending_msgs and not client._reading_task.done()
    return (await subscription.next_msg()).data


@pytest.mark.parametrize(
    "frame",
    [
        pytest.param(b"PUB %s.a\fb 2\r\n", id="form feed"),
        pytest.param(b"HPUB %s.a\vb 12 14\r\nNATS/1.0\r\n\r\n", id="vertical tab"),
        pytest.param(b"PUB %s.\xff 2\r\n", id="subject not UTF-8"),
        pytest.param(b"PUB %s.a \xff 2\r\n", id="reply not UTF-8"),
        pytest.param(b"HPUB %s.a 8 10\r\nNATS/1.0", id="header cut short"),
        pytest.param(b"HPUB %s.a 16 18\r\nNATS/1.0 \xff\xff\xff\r\n\r\n", id="status not UTF-8"),
    ],
)
async def test_any_message_that_the_server_delivers_is_read(either, server, frame):
    async with connected(either, server.url) as client:
        subscription = await client.subscribe(f"{(inbox := client.new_inbox())}.>")
        await client._send_command(frame % inbox.encode() + b"hi\r\n")
        await client._flush_pending()
        assert await next_data(client, subscription) == b"hi"


async def test_a_message_that_arrives_slowly_does_not_make_the_connection_stale(either):
    async def one_byte_for_each_ping(reader, writer):
        writer.write(b"PONG\r\n")
        await reader.readuntil(b"SUB")
        writer.write(b"MSG a 1 30\r\n")
        for _ in range(30):
            await reader.readuntil(b"PING\r\n")
            writer.write(b"x")
        writer.write(b"\r\n")
        while await reader.readuntil(b"PING\r\n"):
            writer.write(b"PONG\r\n")

    pings = {"ping_interval": 0.005, "max_outstanding_pings": 10}
    async with fake_server(one_byte_for_each_ping) as url, connected(either, url, **pings) as client:
        assert await next_data(client, await client.subscribe("a")) == b"x" * 30


async def test_fast_publishes_to_a_server_that_reads_nothing_end_and_later_arrive_in_order():
    may_read, received = asyncio.Event(), asyncio.get_running_loop().create_future()

    async def read_late(reader, writer):
        writer.write(b"PONG\r\n")
        await may_read.wait()
        subjects = []
        while (subject := (await reader.readline()).split()[1]) != b"end":
            subjects.append(int(subject))
            await reader.readline()
        received.set_result(subjects)

    async with fake_server(read_late) as url, connected(PatchedClient(), url) as client:
        sent = 0
        while sent < 2000 and client.publish_nowait(str(sent), bytes(50_000), "", None):
            sent += 1
            await asyncio.sleep(0)
        may_read.set()
        await client.publish("end")
        assert await asyncio.wait_for(received, 30) == list(range(sent)) and sent < 2000


async def test_a_server_that_hangs_up_during_the_handshake_is_an_error(either):
    async def hang_up(reader, writer):
        pass

    async with fake_server(hang_up) as url:
        with suppress(OSError, NoServersError):
            async with connected(either, url):
                raise AssertionError("connect() returned")


async def test_the_end_of_a_tls_connection_logs_no_warning(either, tmp_path, caplog):
    authority = new_authority()
    for name, data in zip(("server.pem", "server.key"), new_certificate(authority, []), strict=True):
        (tmp_path / name).write_bytes(data)
    server = Server(
        tmp_path, "--tls", "--tlscert", tmp_path / "server.pem", "--tlskey", tmp_path / "server.key"
    )
    try:
        tls = ssl.create_default_context(cadata=authority[0].decode())
        async with connected(either, server.url, tls=tls) as client:
            server.kill()
            await eventually(lambda: client.is_closed)
    finally:
        server.kill()
    assert not [record.message for record in caplog.records if record.name == "asyncio"]


async def reset_socket(client):
    """As after a reset that has ended the flusher, and that the reader has not yet seen."""
    client._flusher_task.cancel()
    await asyncio.sleep(0)
    client._transport._io_writer.transport.abort()


def test_a_write_to_a_reset_socket_raises_a_connection_error_on_uvloop(either, server):
    async def main():
        async with connected(either, server.url) as client:
            await reset_socket(client)
            await asyncio.sleep(0)
            try:
                await client.publish("a")
            except (ConnectionError, RuntimeError) as error:
                return error

    assert isinstance(pytest.importorskip("uvloop").run(main()), ConnectionError)


async def test_closing_with_unsent_data_on_a_reset_socket_calls_back(either, server):
    closed = []

    async def on_closed():
        closed.append(True)

    async with connected(either, server.url, closed_cb=on_closed) as client:
        await client._send_command(b"PUB a 0\r\n\r\n")
        await reset_socket(client)
    assert closed
