"""A durable pull consumer. Its acks are not fenced: an ack of any delivery counts for the message."""

import json
from collections import Counter, deque
from dataclasses import dataclass

from simulator.loop import EPOCH
from simulator.model.streams import Unmodelled, matcher


@dataclass(eq=False)
class Pull:
    reply: str
    left: int
    priority: int
    #: The bytes that it may still be sent, if it has set a bound.
    room: int | None


class Consumer:
    def __init__(self, server, stream, config):
        self.server, self.kernel, self.stream, self.config = server, server.kernel, stream, config
        self.name = config["durable_name"]
        self.filters = config.get("filter_subjects") or [config.get("filter_subject") or ">"]
        self.fresh = deque()
        #: By sequence, when each unacknowledged message is to be delivered again.
        self.pending = {}
        self.again = {}
        self.deliveries = Counter()
        self.pulls = []
        if config.get("deliver_policy") != "new":
            for message in stream.messages.values():
                self.enqueue(message)

    def enqueue(self, message):
        if any(matcher(each)(message.subject) for each in self.filters):
            self.fresh.append(message.seq)
            self.serve()

    def forget(self, seq):
        """Its message is deleted."""
        self.pending.pop(seq, None)
        if seq in self.fresh:
            self.fresh.remove(seq)

    def pull(self, reply, request):
        pull = Pull(reply, request.get("batch", 1), request.get("priority", 0), request.get("max_bytes"))
        self.pulls.append(pull)
        if expires := request.get("expires"):
            self.kernel.after(expires / 1e9, self._expire, pull)
        self.serve()

    def _expire(self, pull):
        if pull in self.pulls:
            self.pulls.remove(pull)
            self._end(pull, "408", "Request Timeout")

    def _end(self, pull, status, description):
        headers = {"Status": status, "Description": description, "Nats-Pending-Messages": str(pull.left)}
        self.server.send(pull.reply, b"", headers)

    def drop_pulls(self, status=None):
        pulls, self.pulls = self.pulls, []
        for pull in pulls if status else ():
            self.server.send(pull.reply, b"", {"Status": status})

    def serve(self):
        while self.pulls and not self.config.get("pause_until") and (queue := self._next()):
            pull = min(self.pulls, key=lambda each: each.priority)
            self.pulls.remove(pull)
            if not self.server.listeners(pull.reply):
                continue
            if pull.room is not None:
                pull.room -= len(self.stream.messages[next(iter(queue))].data)
                if pull.room < 0:
                    self._end(pull, "409", "Message Size Exceeds MaxBytes")
                    continue
            pull.left -= 1
            if pull.left:
                self.pulls.append(pull)
            if queue is self.fresh:
                seq = self.fresh.popleft()
            else:
                del self.again[seq := next(iter(self.again))]
            self._deliver(self.stream.messages[seq], pull)
            if pull.room and not pull.left:
                self._end(pull, "409", "Batch Completed")

    def _next(self):
        while self.again and (seq := next(iter(self.again))) not in self.pending:
            del self.again[seq]
        while self.fresh and self.fresh[0] not in self.stream.messages:
            self.fresh.popleft()
        full = 0 < self.config.get("max_ack_pending", 1000) <= len(self.pending)
        return self.again or (not full and self.fresh)

    def _deliver(self, message, pull):
        self.deliveries[message.seq] += 1
        self._lease(message.seq)
        numbers = self.deliveries[message.seq], message.seq, self.deliveries.total()
        stamp = int((EPOCH + message.at) * 1e9)
        ack = ".".join(map(str, ("$JS.ACK", self.stream.name, self.name, *numbers, stamp, len(self.fresh))))
        self.server.send(pull.reply, message.data, message.headers, ack, shown_as=message.subject)

    def _lease(self, seq, seconds=None):
        seconds = self.config.get("ack_wait", 30e9) / 1e9 if seconds is None else seconds
        self.pending[seq] = until = self.kernel.now + seconds
        self.kernel.at(until, self._lapse, seq, until)

    def _lapse(self, seq, until):
        if self.pending.get(seq) == until:
            self.again[seq] = None
            self.serve()

    def on_ack(self, seq, body):
        if seq not in self.pending:
            return
        if body in (b"", b"+ACK", b"+TERM"):
            del self.pending[seq]
            if self.stream.config.get("retention") == "workqueue":
                self.server.on_finished(self.stream.remove(seq))
            self.serve()
        elif body == b"+WPI":
            self._lease(seq)
        elif body.startswith(b"-NAK"):
            self._lease(seq, json.loads(body[4:] or b"{}").get("delay", 0) / 1e9)
        else:
            raise Unmodelled(f"the acknowledgement {body!r}")

    def info(self):
        waiting = [seq for seq in self.fresh if seq in self.stream.messages]
        floor = min([*self.pending, *waiting], default=self.stream.last_seq + 1) - 1
        return {
            "name": self.name,
            "stream_name": self.stream.name,
            "config": self.config,
            "num_pending": len(waiting),
            "num_waiting": len(self.pulls),
            "num_ack_pending": len(self.pending),
            "ack_floor": {"stream_seq": floor},
        }
