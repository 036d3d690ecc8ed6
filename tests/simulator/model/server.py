"""A NATS server with JetStream, in memory. With `clustered`, it behaves as three replicas do."""

from collections import Counter
from datetime import datetime

import msgspec

from simulator.loop import EPOCH
from simulator.model import api
from simulator.model.streams import ID, Message, Refusal, is_literal, matcher, transform

_NO_RESPONDERS = {"Status": "503"}


class Server:
    def __init__(self, kernel, chance, *, clustered=False, window=120.0):
        self.kernel, self.chance, self.clustered, self.window = kernel, chance, clustered, window
        self.up = True
        self.streams = {}
        self.links = []
        self.refusals = Counter()
        self.on_stored = self.on_finished = lambda message: None
        #: Called for each message that arrives or leaves. If it returns True, the message is dropped.
        self.waylay = self.waylay_reply = lambda link, packet: False
        self._literal, self._wild, self._homes = {}, {}, {}

    def add_stream(self, stream):
        self.streams[stream.name] = stream
        self._homes.clear()

    def _subscriptions_near(self, subject):
        if is_literal(subject):
            return self._literal.setdefault(subject, [])
        return self._wild.setdefault(subject.partition(".")[0], [])

    def subscribe(self, subscription):
        self._subscriptions_near(subscription.subject).append(subscription)

    def unsubscribe(self, subscription):
        if subscription in (near := self._subscriptions_near(subscription.subject)):
            near.remove(subscription)

    def listeners(self, subject):
        wild = [*self._wild.get(subject.partition(".")[0], ()), *self._wild.get(">", ())]
        return self._literal.get(subject, []) + [each for each in wild if each.matches(subject)]

    def send(self, subject, data, headers=None, reply="", shown_as=None):
        listeners, groups = self.listeners(subject), {}
        for each in listeners:
            groups.setdefault(each.group or each, []).append(each)
        for members in groups.values():
            each = members[0] if len(members) == 1 else self.chance.choice(members)
            each.link.down.send((each, shown_as or subject, data, reply, headers))
        return bool(listeners)

    def receive(self, subject, data, reply, headers):
        if subject.startswith("$JS."):
            heard = self._request(subject, data, reply)
        else:
            heard = self.send(subject, data, headers, reply)
            if (stream := self.home_of(subject)) and not stream.leaderless:
                self._write(stream, Message(stream.place(subject), data, headers or {}), reply)
                heard = True
        if reply and not heard:
            self.send(reply, b"", _NO_RESPONDERS)

    def home_of(self, subject):
        if not subject.startswith("planbus."):
            # Only the stream for triggers has a second subject, which is a user's.
            wide = (each for each in self.streams.values() if each.config["subjects"][1:])
            return next((each for each in wide if each.takes(subject)), None)
        area = subject.count(".") > 2 and tuple(subject.split(".", 3)[:3])
        if area not in self._homes:
            prefix = ".".join(area or ()) + "."
            self._homes[area] = [
                each for each in self.streams.values() if each.config["subjects"][0].startswith(prefix)
            ]
        return next((each for each in self._homes[area] if each.takes(subject)), None)

    def _answer(self, reply, body):
        if reply:
            self.send(reply, msgspec.json.encode(body))

    def _request(self, subject, data, reply):
        """False if there is no responder, as for a consumer that is missing or a stream with no leader."""
        words = subject.split(".")
        if words[1] == "ACK":
            if consumer := self._consumer(*words[2:4]):
                consumer.on_ack(int(words[5]), data)
                self.send(reply, b"") if reply else None
            return bool(consumer)
        body = msgspec.json.decode(data or b"{}")
        if words[2:5] == ["CONSUMER", "MSG", "NEXT"]:
            if consumer := self._consumer(*words[5:7]):
                consumer.pull(reply, body)
            return bool(consumer)
        if words[2:4] == ["DIRECT", "GET"]:
            if stream := self.streams.get(words[4]):
                lag = self.chance.choice((0, 0, 0, 1, 3)) if self.clustered else 0
                for each in api.direct(stream, body, stream.last_seq - lag):
                    self.send(reply, *each)
            return bool(stream)
        try:
            answer = api.answer(self, ".".join(words[2:]), body)
        except Refusal as refusal:
            answer = refusal.reply
        self._answer(reply, answer)
        return True

    def _consumer(self, stream, name):
        stream = self.streams.get(stream)
        return stream and not stream.leaderless and stream.consumers.get(name)

    def _write(self, stream, message, reply):
        try:
            if not (write := self._gather(stream, message)):
                return self.send(reply, b"") if reply else None
            name = message.headers.get(ID)
            if name and any(other.headers.get(ID) == name for each in stream.in_flight for other in each):
                raise Refusal(10158, "duplicate message id is in process")
            first = stream.duplicate_of(message, self.kernel.now)
            # One node checks the sequence before the id, and a cluster the id before the sequence.
            if not (first and self.clustered):
                for each in write:
                    stream.check(each)
        except Refusal as refusal:
            self.refusals[refusal.reply["error"]["err_code"]] += 1
            return self._answer(reply, refusal.reply)
        if first:
            self._answer(reply, {"stream": stream.name, "seq": first, "duplicate": True})
        elif self.clustered:
            stream.in_flight.append(write)
            self.kernel.after(self.chance.uniform(0.001, 0.004), self._replicated, stream, write, reply)
        else:
            self._commit(stream, write, reply)

    def _gather(self, stream, message):
        """The messages to store as one, or none while an atomic batch is open."""
        if not (name := message.headers.get("Nats-Batch-Id")):
            return [message]
        batch = [*stream.batches.pop(name, ()), message]
        if int(message.headers["Nats-Batch-Sequence"]) != len(batch):
            raise Refusal(10176, "atomic publish batch is incomplete")
        if "Nats-Batch-Commit" in message.headers:
            return batch
        stream.batches[name] = batch
        return []

    def _replicated(self, stream, write, reply):
        if stream.in_flight and stream.in_flight[0] is write:
            self._commit(stream, stream.in_flight.pop(0), reply)
        elif any(each is write for each in stream.in_flight):
            self.kernel.after(0.001, self._replicated, stream, write, reply)

    def _commit(self, stream, write, reply):
        stored = [stream.add(message, self.kernel.now) for message in write]
        self._answer(reply, {"stream": stream.name, "seq": stream.last_seq})
        for message in stored:
            self.on_stored(message)
            if (rule := stream.config.get("republish")) and matcher(rule["src"])(message.subject):
                data = b"" if rule.get("headers_only") else message.data
                headers = {**message.headers, "Nats-Sequence": str(message.seq)}
                self.send(transform(message.subject, rule["src"], rule["dest"]), data, headers)
            if when := message.headers.get("Nats-Schedule"):
                wait = datetime.fromisoformat(when.removeprefix("@at ")).timestamp() - EPOCH - self.kernel.now
                self.kernel.after(wait if wait > 0 else 0.25, self._fire, stream, message)
            for consumer in stream.consumers.values():
                consumer.enqueue(message)

    def _fire(self, stream, timer):
        if stream.leaderless or not self.up:
            self.kernel.after(0.25, self._fire, stream, timer)
        elif stream.remove(timer.seq):
            headers = {name: value for name, value in timer.headers.items() if not name.startswith("Nats-")}
            headers |= {"Nats-Scheduler": timer.subject, "Nats-Schedule-Next": "purge"}
            self._commit(stream, [Message(timer.headers["Nats-Schedule-Target"], timer.data, headers)], "")

    def _depose(self, stream, status):
        """Of the writes in flight, the first few reached a majority. No client learns which."""
        for consumer in stream.consumers.values():
            consumer.drop_pulls(status)
        writes, stream.in_flight, stream.batches = stream.in_flight, [], {}
        for write in writes[: self.chance.randint(0, len(writes))]:
            self._commit(stream, write, "")

    def elect(self, stream, seconds):
        self._depose(stream, self.chance.choice(("409", None)))
        stream.leaderless = True
        self.kernel.after(seconds, setattr, stream, "leaderless", False)

    def restart(self, seconds):
        self.up = False
        for link in list(self.links):
            link.cut()
        for stream in self.streams.values():
            self._depose(stream, None)
            stream.forget_ids()
        self.kernel.after(seconds, setattr, self, "up", True)
