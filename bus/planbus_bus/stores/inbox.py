"""The router's inbox: a work queue in partitions, with a subject for each kind of sender."""

from collections.abc import AsyncIterator, Callable

from planbus_bus.encoding.codec import MalformedMessage, peek_fields
from planbus_bus.encoding.sharing import SharedValues
from planbus_bus.provisioning.partitions import MAX_UNACKED, consumer_of, review_partitions
from planbus_bus.stores.component import Component
from planbus_bus.subjects import PARTITIONS, token
from planbus_bus.trace import trace_headers
from planbus_bus.transport.api import Stored
from planbus_bus.transport.connection import Headers
from planbus_bus.transport.consumer import Delivery, PullConsumer, Receiver
from planbus_bus.transport.jetstream import Outgoing
from planbus_schemas import messages as m
from planbus_schemas.errors import BadInput
from planbus_schemas.names import checked

CLIENT = "client"
ROUTER = "router"

_KINDS: dict[type, str] = {
    m.Submit: "submit",
    m.Verdict: "approval",
    m.Reply: "answer",
    m.Cancel: "cancel",
    m.Delete: "delete",
    m.Host: "host",
    **dict.fromkeys((m.Returned, m.Failed, m.Clarify), "result"),
    **dict.fromkeys((m.Decided, m.Checked, m.Stumbled), "intent"),
    **dict.fromkeys((m.Tick, m.Look, m.Withdrawal, m.ChildReport, m.ChildAllowance), "router"),
}
MAX_NAME = 256


def rejection_reason(envelope: m.Envelope) -> str | None:
    payload = envelope.payload
    if envelope.to != ROUTER:
        return f'it is to {envelope.to!r:.100}, and every message in the inbox must be to "{ROUTER}"'
    if _KINDS[type(payload)] == "router" and envelope.sender != ROUTER:
        return "only a router may send that"
    # These are copied into every record and call, and cannot be moved to a blob.
    names = envelope.id, envelope.sender, envelope.trace_id, getattr(payload, "app", "")
    if max(map(len, names)) > MAX_NAME:
        return f"its id, sender, trace id or app is over {MAX_NAME} characters"
    if (cost := getattr(payload, "cost", None)) and not (0 <= cost.usd < 1e15 and 0 <= cost.tokens < 1e15):
        return "its cost is negative or implausibly large"
    if (work := getattr(payload, "work", None)) and not (0 <= work.began < 1e11 and abs(work.seconds) < 1e9):
        return "the times of its work are not in seconds since 1970"
    if isinstance(payload, m.Submit):
        try:
            checked("run id", envelope.run_id)
        except BadInput as error:
            return str(error)
    return None


def message_kind(delivery: Delivery) -> str:
    """The KIND of a message in the inbox, without decoding it."""
    return delivery.subject.split(".")[-3]


def run_token_of(delivery: Delivery) -> str:
    """The `token` of its run's id, without decoding it."""
    return delivery.subject.rpartition(".")[2]


def run_id_of(delivery: Delivery) -> str | None:
    """The run id in a message, if its subject names the same. Its large parts are not fetched."""
    run_id = peek_fields(delivery.data).get("run_id")
    return run_id if isinstance(run_id, str) and token(run_id) == run_token_of(delivery) else None


class Inbox(Component):
    area = "inbox"

    async def send(self, envelope: m.Envelope, traceparent: str | None = None, more: Headers = None) -> None:
        subject, data, headers = await self.message(envelope, traceparent)
        await self._js.store(subject, data, headers | more if headers and more else headers)

    async def message(self, envelope: m.Envelope, traceparent: str | None = None) -> Outgoing:
        """The envelope's sender is part of the subject, where permissions can enforce it."""
        kind = _KINDS[type(envelope.payload)]
        headers = {"Nats-Msg-Id": self._js.salted_id(envelope.id)}
        headers |= trace_headers(traceparent)
        subject = self.subject(kind, envelope.sender, envelope.run_id or "")
        return Outgoing(subject, await self._codec.encode(envelope), headers)

    def accepts(self, envelope: m.Envelope) -> bool:
        return type(envelope.payload) in _KINDS and bool(envelope.run_id) and not rejection_reason(envelope)

    def may_send(self, kind: str) -> bool:
        """Whether this user may send a client's messages of that KIND."""
        return self._connection.may_publish(self.subject(kind, CLIENT, "run"))

    def subject(self, kind: str, sender: str, run_id: str) -> str:
        return self._subjects.of(f"inbox.{kind}", sender, run_id)

    async def open(self, delivery: Delivery, shared: SharedValues | None = None) -> m.Envelope:
        """Decode a delivery and check it against its subject. Raises MalformedMessage, UnsupportedVersion."""
        envelope = await self._codec.decode(delivery.data, m.Envelope, shared)
        claimed = [_KINDS.get(type(envelope.payload)), token(envelope.sender), token(envelope.run_id or "")]
        if delivery.subject.split(".")[-3:] != claimed or not envelope.run_id:
            raise MalformedMessage("its payload, sender or run id is not the one that its subject names")
        if reason := rejection_reason(envelope):
            raise MalformedMessage(reason)
        return envelope

    def partitions(
        self, deliver: Callable[[Delivery], None], indexes: range = range(PARTITIONS)
    ) -> list[PullConsumer]:
        receiver = Receiver(self._connection)
        configs = (consumer_of(self._subjects, index) for index in indexes)
        # More slots than may be unacknowledged, or the server would send the excess to another router.
        slots = 4 * MAX_UNACKED
        return [PullConsumer(self._js, self._stream, each, slots, deliver, receiver) for each in configs]

    async def review_partitions(self) -> int:
        return await review_partitions(self._js, self._subjects)

    async def is_pending(self, seq: int) -> bool:
        """Whether the message at that sequence is still unacknowledged."""
        found = await self._js.next(self._stream, self._subjects.under("part"), seq - 1)
        return found is not None and found.seq == seq

    def pending(self, kind: str | None, run_id: str | None) -> AsyncIterator[Stored]:
        """The messages that no router has acknowledged yet. None matches every kind, or every run."""
        subject = f"{self._subjects.root}.part.*.{kind or '*'}.*.{'*' if run_id is None else token(run_id)}"
        return self._js.read(self._stream, subject)

    async def has_submission(self, run_id: str) -> bool:
        return await anext(self.pending("submit", run_id), None) is not None
