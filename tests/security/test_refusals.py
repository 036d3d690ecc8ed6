"""What each role cannot do, on a server of the test's own. Each action also has a user for whom it works."""

import asyncio
import contextlib
import json

import nats
import pytest

from planbus_bus.access.login import Key
from planbus_bus.bus import open_bus
from planbus_bus.transport.consumer_api import consumer_config
from planbus_schemas import messages as m
from support.secured import secured
from support.services import eventually

ROOT, API = "planbus.default", "$JS.API"
CALL, LOG, CLAIM, BLOB = (f"planbus_default_{area}" for area in ("CALL", "LOG", "CLAIM", "BLOB"))
MINE, THEIRS = f"{CALL}.bank~statement", f"{CALL}.bank~pay"
SECRET = b"not for the reader"
SEEDS = {
    # The reader's own call comes after the other's, so that its consumer has passed that one.
    "call.bank:pay": SECRET,
    "call.bank:statement": b"a call",
    "log.r": SECRET,
    "claim.once.bank:pay.r.key.name": SECRET,
    "registry.@policy": b"a policy",
    "world.fact.%.key": b"a fact",
    "blob.r.bank:statement.sha.0": b"a chunk",
    "blob.r.bank:pay.sha.0": SECRET,
    "blob.r.sha.0": SECRET,
}


def add_insider(keys):
    """A user with the reader's very permissions, but in the account that has the streams."""
    head, _, body = (path := keys / "accounts.conf").read_text().partition("\naccounts ")
    accounts, key = json.loads(body), Key.new()
    (keys / "insider.nk").write_bytes(key.seed)
    accounts["planbus_default"]["users"].append(
        accounts["planbus_default__reader"]["users"][0] | {"nkey": key.public}
    )
    path.write_text(f"{head}\naccounts {json.dumps(accounts, indent=1)}\n")


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    with secured(tmp_path_factory.mktemp("secured"), edit=add_insider) as place:
        yield place


class Store:
    def __init__(self, place, admin):
        self.place, self.admin, self.js = place, admin, admin.js

    async def names(self):
        return (await self.js.api("STREAM.NAMES"))["streams"]

    async def seed(self):
        for pool in "bank:pay", "bank:statement":
            await self.admin.calls.limit(pool, None)
        for subject, data in SEEDS.items():
            await self.js.store(f"{ROOT}.{subject}", data)

    async def state(self):
        streams = (await self.js.api("STREAM.LIST"))["streams"]
        theirs = await self.js.api(f"CONSUMER.LIST.{CALL}")
        return (
            {
                s["config"]["name"]: (s["config"], s["state"]["messages"], s["state"]["last_seq"])
                for s in streams
            },
            [(c["config"], c["name"] == "bank~pay" and c["num_pending"]) for c in theirs["consumers"]],
        )

    @contextlib.asynccontextmanager
    async def actor(self, user):
        async def on_error(error):
            actor.errors.append(str(error))

        client = await nats.connect(
            self.place.url(user), nkeys_seed=str(self.place.keys / f"{user}.nk"), error_cb=on_error
        )
        actor = Actor(client)
        await client.subscribe("_INBOX.replies", cb=actor.receive)
        try:
            yield actor
        finally:
            await client.close()


def encoded(body):
    return body if isinstance(body, bytes) else json.dumps(body).encode()


class Actor:
    def __init__(self, client):
        self.client, self.received, self.errors = client, [], []

    async def receive(self, message):
        self.received.append(message)

    async def send(self, subject, body=b"", headers=None, reply="_INBOX.replies"):
        await self.client.publish(subject, encoded(body), reply, headers)

    async def round_trip(self, subject, body=b""):
        """A stream or a consumer answers in order, so it has then answered all earlier requests."""
        await self.client.request(subject, encoded(body), timeout=60, old_style=True)

    async def take(self):
        """The ack subject of its own call."""
        await self.send(f"{API}.CONSUMER.MSG.NEXT.{MINE}", {"batch": 1})
        return await eventually(lambda: next((each.reply for each in self.received if each.reply), None))

    @property
    def knows_the_secret(self):
        return any(SECRET in each.data or b"bm90IGZvciB0aGUgcmVhZGVy" in each.data for each in self.received)


@pytest.fixture
async def store(place):
    async with place.login("admin", open_bus(None, None, name="test", retry_timeout=30)) as admin:
        store = Store(place, admin)
        await store.seed()
        yield store
        await asyncio.gather(*(admin.js.api(f"STREAM.DELETE.{name}") for name in await store.names()))


TIMER = {"Nats-Schedule": "@at 2000-01-01T00:00:00Z", "Nats-Schedule-Target": f"{ROOT}.timer.due.r"}
WRITES = {
    "approve": (f"{ROOT}.inbox.approval.client.r",),
    "approve as a pool": (f"{ROOT}.inbox.approval.bank:statement.r",),
    "answer": (f"{ROOT}.inbox.answer.client.r",),
    "submit": (f"{ROOT}.inbox.submit.client.r",),
    "cancel": (f"{ROOT}.inbox.cancel.client.r",),
    "delete a run": (f"{ROOT}.inbox.delete.client.r",),
    "speak as a router": (f"{ROOT}.inbox.router.router.r",),
    "submit as a router": (f"{ROOT}.inbox.submit.router.r",),
    "plan": (f"{ROOT}.inbox.intent.bank:@planner.r",),
    "write the log": (f"{ROOT}.log.r",),
    "send a call": (f"{ROOT}.call.bank:statement",),
    "ask a question": (f"{ROOT}.question.r.q1",),
    "forge a result": (f"{ROOT}.inbox.result.bank:pay.r",),
    "forge a claim": (f"{ROOT}.claim.call.bank:pay.r.c",),
    "forge a once": (f"{ROOT}.claim.once.bank:pay.r.key.name",),
    "forge a registration": (f"{ROOT}.registry.bank:pay",),
    "drop a check": (f"{ROOT}.registry.bank:@check",),
    "set the policy": (f"{ROOT}.registry.@policy",),
    "declare other keys": (f"{ROOT}.registry.@world:%2A",),
    "spoil a blob of the log": (f"{ROOT}.blob.r.other.done",),
    "spoil a blob of a pool": (f"{ROOT}.blob.r.bank:pay.other.done",),
    "set a timer": (f"{ROOT}.timer.set.r.t", b"", TIMER),
    "roll up the timers": (f"{ROOT}.timer.set.r.t", b"", {"Nats-Rollup": "all"}),
    "take a call": (f"{API}.CONSUMER.MSG.NEXT.{THEIRS}", {"batch": 1}),
    "take a call by an ack": (f"$JS.ACK.{THEIRS}.{MINE}.1.1.1", b"+NXT"),
    "change a consumer": (
        f"{API}.CONSUMER.CREATE.{MINE}",
        {
            "stream_name": CALL,
            "config": consumer_config("bank~statement", f"{ROOT}.call.bank:statement", ack_wait=10**9),
        },
    ),
    "delete a consumer": (f"{API}.CONSUMER.DELETE.{THEIRS}",),
    "delete a message": (f"{API}.STREAM.MSG.DELETE.{LOG}", {"seq": 1}),
    "purge": (f"{API}.STREAM.PURGE.{BLOB}",),
    "delete a stream": (f"{API}.STREAM.DELETE.{CLAIM}",),
}
WORLD_WRITE = (f"{ROOT}.world.fact.%.key",)
ALLOWED = {
    "reader": [],
    "planner": ["plan", "drop a check"],
    "client": ["submit", "cancel", "answer"],
    "approver": ["approve", "answer"],
    "observer": [],
}
READS = [
    (f"{API}.STREAM.MSG.GET.{CALL}", {"seq": 1}),
    (f"{API}.DIRECT.GET.{CALL}.{ROOT}.call.bank:pay",),
    (f"{API}.STREAM.MSG.GET.{LOG}", {"seq": 1}),
    (f"{API}.STREAM.MSG.GET.{CLAIM}", {"seq": 1}),
    (f"{API}.DIRECT.GET.{CLAIM}.{ROOT}.claim.once.bank:pay.r.key.name",),
    (f"{API}.DIRECT.GET.{CLAIM}.{ROOT}.claim.once.*.>",),
    (f"{API}.DIRECT.GET.{BLOB}", {"seq": 2}),
    (f"{API}.DIRECT.GET.{BLOB}.{ROOT}.blob.r.bank:pay.sha.0",),
    (f"{API}.DIRECT.GET.{BLOB}.{ROOT}.blob.*.*.*",),
]


async def changes(store, before, act):
    async def changed():
        return await store.state() != before

    try:
        await eventually(changed, 20)
    except TimeoutError:
        pytest.fail(f"{act} changed nothing for a user who may do it")


async def test_each_role_is_refused_what_is_not_its_own_and_an_admin_is_not(store):
    before = await store.state()
    for user, allowed in ALLOWED.items():
        acts = [act for name, act in WRITES.items() if name not in allowed]
        acts += [WORLD_WRITE] * (user in ("planner", "approver", "observer"))
        async with store.actor(user) as actor:
            for act in acts:
                await actor.send(*act)
            await eventually(lambda a=actor, n=acts: len(a.errors) >= len(n) or a.received)
            assert actor.received == []
            assert all(act[0].lower() in error for act, error in zip(acts, actor.errors, strict=True))
    assert await store.state() == before

    await store.js.store(f"{ROOT}.call.bank:pay", b"a second one to take")
    async with store.actor("admin") as admin:
        for act in [WORLD_WRITE, *WRITES.values()]:
            before = await store.state()
            await admin.send(*act)
            await changes(store, before, act)


async def test_an_executor_reads_nothing_of_other_pools(store):
    async with store.actor("reader") as reader:
        for act in READS:
            await reader.send(*act)
        await eventually(lambda: len(reader.errors) == len(READS))
        # What it may ask cannot be widened by a wildcard or a body.
        own = f"{API}.DIRECT.GET.{BLOB}.{ROOT}.blob"
        for tail in "*.bank:statement.*.*", ">.bank:statement.*.*", "r.bank:statement.sha.>":
            for body in b"", {"seq": 2}, {"last_by_subj": ">"}, {"multi_last": [">"]}:
                await reader.send(f"{own}.{tail}", body)
        await eventually(lambda: len(reader.received) >= 8)
        await reader.round_trip(f"{own}.r.bank:statement.sha.0")
        assert any(each.data == b"a chunk" for each in reader.received) and not reader.knows_the_secret
        for subject in ">", f"{ROOT}.call.>", f"{ROOT}.events.>", f"{ROOT}.inbox.>":
            await reader.client.subscribe(subject)
        await eventually(lambda: sum("for subscription" in error for error in reader.errors) == 4)
    async with store.actor("blind") as blind:
        await blind.send(f"{API}.STREAM.MSG.GET.planbus_default_WORLD", {"seq": 1})
        await blind.send(*WORLD_WRITE)
        await eventually(lambda: len(blind.errors) == 2)
    async with store.actor("admin") as admin:
        for act in READS:
            admin.received.clear()
            await admin.send(*act)
            await eventually(lambda: admin.knows_the_secret)


async def test_headers_erase_nothing_where_an_executor_may_write(store):
    before = await store.state()
    own = (
        "inbox.result.bank:statement.r",
        "registry.bank:statement",
        "claim.call.bank:statement.r.c",
        "blob.r.bank:statement.sha.1",
        "world.fact.%.key",
        "aside.x",
    )
    async with store.actor("reader") as reader:
        for tail in own:
            for headers in {"Nats-Rollup": "all"}, {"Nats-Rollup": "sub"}, TIMER, {"Nats-TTL": "1s"}:
                await reader.send(f"{ROOT}.{tail}", b"", headers)
        await reader.send(f"{ROOT}.blob.r.bank:statement.sha.0", b"another chunk")
        await eventually(lambda: len(reader.received) == 4 * len(own) + 1)
        assert all(b'"error"' in each.data for each in reader.received)
        assert await store.state() == before
        for tail in own:
            before = await store.state()
            await reader.send(f"{ROOT}.{tail}")
            await changes(store, before, tail)


# Each gives a request that the actor may send, and a reply subject that it may not publish to.
async def purge_by_an_ack(actor):
    return await actor.take(), b"+WPI", f"{API}.STREAM.PURGE.{LOG}"


async def delete_by_an_ack(actor):
    return await actor.take(), b"+WPI", f"{API}.STREAM.DELETE.{LOG}"


async def write_the_log_by_a_refusal(actor):
    return f"{ROOT}.blob.r.bank:statement.sha.0", b"again", f"{ROOT}.log.r"


async def write_the_log_by_a_pull(actor):
    return f"{API}.CONSUMER.MSG.NEXT.{MINE}", {"batch": 1}, f"{ROOT}.log.r"


async def approve_by_a_read(actor):
    own = f"{API}.DIRECT.GET.{BLOB}.{ROOT}.blob.r.bank:statement.sha.0"
    return own, b"", f"{ROOT}.inbox.approval.client.r"


async def perform(store, actor, act):
    """Returns once the server has sent its reply, and the reply's target has handled what it got."""
    subject, body, reply = await act(actor)
    await actor.send(subject, body, reply=reply)
    await actor.round_trip(subject, body)
    if reply.startswith(API):
        # Not a request for info, which the server would put in another queue.
        assert await store.js.last(CALL, f"{ROOT}.call.none") is None
    else:
        # A write that is refused, and so changes nothing.
        assert await store.js.swap(reply, b"", 2**40) is None


@pytest.mark.parametrize(
    "act",
    [
        purge_by_an_ack,
        delete_by_an_ack,
        write_the_log_by_a_refusal,
        write_the_log_by_a_pull,
        approve_by_a_read,
    ],
)
async def test_a_reply_subject_can_be_abused_only_within_one_account(store, act):
    for _ in range(3):
        await store.js.store(f"{ROOT}.call.bank:statement", b"two for each actor to pull")
    before = await store.state()
    async with store.actor("reader") as reader:
        await perform(store, reader, act)
        assert reader.errors == []
    assert await store.state() == before
    async with store.actor("insider") as insider:
        await perform(store, insider, act)
        await changes(store, before, act)


@pytest.mark.parametrize("ack", [b"+ACK", b"+TERM"])
async def test_an_ack_of_its_own_consumer_does_not_remove_another_pools_call(store, ack):
    async with store.actor("reader") as reader:
        tokens = (await reader.take()).split(".")
        # The stream's sequence, in both forms of the subject.
        await reader.send(".".join([*tokens[:-4], "1", *tokens[-3:]]), ack)
        await reader.send(".".join(tokens), ack)

        async def own_is_gone():
            return await store.js.last(CALL, f"{ROOT}.call.bank:statement") is None

        await eventually(own_is_gone)
    assert (await store.js.last(CALL, f"{ROOT}.call.bank:pay")).data == SECRET


async def test_a_guessed_message_id_does_not_block_another_pools_result(store):
    result = m.wrap(
        m.Returned(call="n-1"), id="n-1-result", sender="bank:pay", to="router", trace_id="", run_id="r"
    )
    async with store.actor("reader") as reader:
        await reader.send(f"{ROOT}.inbox.result.bank:statement.r", b"", {"Nats-Msg-Id": result.id})
        await eventually(lambda: reader.received)
    async with store.place.login("payer", open_bus(None, None, name="test", retry_timeout=30)) as payer:
        await payer.inbox.send(result)
        await payer.inbox.send(result)
    senders = [each.subject.split(".")[-2] async for each in store.admin.inbox.pending("result", "r")]
    assert senders == ["bank:statement", "bank:pay"]
