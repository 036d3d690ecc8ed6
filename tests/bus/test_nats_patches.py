"""The short cuts past nats-py give the very bytes and headers that it would."""

import itertools

import pytest
from nats.aio.client import Client
from nats.errors import ConnectionClosedError, MaxPayloadError

from planbus_bus.transport.nats_patches import PatchedClient

NAMES = ["Nats-Msg-Id", "a", "", " a", "a b", "a:", "a: b\r\nc", "é", "a\n"]
VALUES = ["1", "a:b", "", " a", "a ", "a b", "a\r\nB: c", "a\n", "a\rb", "é", "\x7f", "\x00"]
HEADERS = [
    None,
    {},
    *({name: value} for name, value in itertools.product(NAMES, VALUES)),
    *({"First": "1", "Second": value} for value in VALUES),
]


@pytest.fixture
async def client(nats):
    await (client := PatchedClient()).connect(nats)
    yield client
    await client.close()


async def test_a_plain_publish_is_written_as_nats_py_writes_it(client):
    taken = []
    for subject, reply, data, headers in itertools.product(["a.é"], ["", "b"], [b"", b"\r\n\xff"], HEADERS):
        await client.flush()
        before = list(client._pending)
        if client.publish_plainly(subject, data, reply, headers):
            await client.publish(subject, data, reply, headers)
            ours, theirs = client._pending[len(before) :]
            assert ours == theirs
            taken.append(headers)
        else:
            assert client._pending == before
    assert None in taken and {"Nats-Msg-Id": "1"} in taken and {"First": "1", "Second": "a:b"} in taken


async def test_a_plain_publish_is_sent_unprompted(client):
    subscription = await client.subscribe(subject := client.new_inbox())
    await client.flush()
    assert client.publish_plainly(subject, b"hello", "back", {"Name": "1"})
    message = await subscription.next_msg(30)
    assert (message.subject, message.data, message.reply) == (subject, b"hello", "back")
    assert message.headers == {"Name": "1"}


async def test_what_must_fail_or_wait_is_left_to_nats_py(client):
    # As after a reconnect to a node with a lower limit.
    client._max_payload, large = 2000, bytes(2001)
    assert not client.publish_plainly("a", large, "", None)
    with pytest.raises(MaxPayloadError):
        await client.publish("a", large)
    assert not all(client.publish_plainly("a", bytes(1000), "", None) for _ in range(1000))
    await client.close()
    assert not client.publish_plainly("a", b"", "", None)
    with pytest.raises(ConnectionClosedError):
        await client.publish("a")


@pytest.mark.parametrize("first", ["NATS/1.0", "NATS/1.0 408 Request Timeout"])
async def test_headers_are_read_as_nats_py_reads_them(client, first):
    for headers in filter(None, HEADERS):
        lines = [first, *(f"{name}: {value}" for name, value in headers.items()), "", ""]
        block = "\r\n".join(lines).encode()
        assert await client._process_headers(block) == await Client._process_headers(client, block)
