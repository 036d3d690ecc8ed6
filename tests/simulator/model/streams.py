"""A JetStream stream: what it stores, what it refuses, and what it remembers of message ids."""

import re
from functools import lru_cache
from typing import NamedTuple

EXPECTED = "Nats-Expected-Last-Subject-Sequence"
ID = "Nats-Msg-Id"


class Unmodelled(Exception):
    def __init__(self, what):
        super().__init__(f"The model of JetStream does not know {what}. Add it, and to the conformance test.")


class Refusal(Exception):
    def __init__(self, code, description):
        self.reply = {"error": {"code": 400, "err_code": code, "description": description}}


class Message(NamedTuple):
    subject: str
    data: bytes
    headers: dict
    seq: int = 0
    at: float = 0.0


@lru_cache(maxsize=4096)
def matcher(pattern):
    if is_literal(pattern):
        return pattern.__eq__
    words = [{"*": r"([^.]+)", ">": "(.+)"}.get(word) or re.escape(word) for word in pattern.split(".")]
    return re.compile(r"\.".join(words)).fullmatch


def is_literal(pattern):
    return "*" not in pattern and ">" not in pattern


@lru_cache(maxsize=4096)
def transform(subject, source, target):
    if not (found := matcher(source)(subject)):
        return None
    parts = found.groups()

    def partition(call):
        digest = 0x811C9DC5
        for byte in parts[int(call[2]) - 1].encode():
            digest = (digest ^ byte) * 0x01000193 & 0xFFFFFFFF
        return str(digest % int(call[1]))

    target = re.sub(r"\{\{partition\((\d+),(\d+)\)\}\}", partition, target)
    target = re.sub(r"\{\{wildcard\((\d+)\)\}\}", lambda call: parts[int(call[1]) - 1], target)
    return target[:-1] + parts[-1] if target.endswith(">") else target


class Stream:
    """Limits of size and age are not applied: no simulation comes near one."""

    def __init__(self, config, window):
        self.config, self.name, self.window = config, config["name"], window
        self.messages = {}
        self.by_subject = {}
        self.last_seq = config.get("first_seq", 1) - 1
        self.ids = {}
        self.consumers = {}
        self.batches = {}
        #: In a cluster, the writes that the leader has proposed and not yet committed.
        self.in_flight = []
        self.leaderless = False

    @property
    def size(self):
        return sum(len(message.data) for message in self.messages.values())

    def takes(self, subject):
        return any(matcher(pattern)(subject) for pattern in self.config["subjects"])

    def place(self, subject):
        rule = self.config.get("subject_transform")
        return (rule and transform(subject, rule["src"], rule["dest"])) or subject

    def matching(self, pattern):
        if is_literal(pattern):
            return self.by_subject.get(pattern, [])
        matches = matcher(pattern)
        return sorted(seq for subject, seqs in self.by_subject.items() if matches(subject) for seq in seqs)

    def duplicate_of(self, message, now):
        seq, at = self.ids.get(message.headers.get(ID), (0, 0))
        return seq if now - at < self.window else 0

    def forget_ids(self):
        """A restart rebuilds them from what is still stored."""
        self.ids = {name: (seq, at) for name, (seq, at) in self.ids.items() if seq in self.messages}

    def check(self, message):
        seqs = self.by_subject.get(message.subject, [])
        if expected := message.headers.get(EXPECTED):
            if any(other.subject == message.subject for write in self.in_flight for other in write):
                raise Refusal(10164, "wrong last sequence")
            if int(expected) != (last := seqs[-1] if seqs else 0):
                raise Refusal(10071, f"wrong last sequence: {last}")
        if self.config.get("discard_new_per_subject") and len(seqs) >= self.config["max_msgs_per_subject"]:
            raise Refusal(10077, "maximum messages per subject exceeded")

    def add(self, message, now):
        self.last_seq += 1
        self.messages[self.last_seq] = stored = message._replace(seq=self.last_seq, at=now)
        seqs = self.by_subject.setdefault(message.subject, [])
        seqs.append(stored.seq)
        most = 1 if "Nats-Schedule" in message.headers else self.config.get("max_msgs_per_subject", 0)
        if 0 < most < len(seqs):
            self.remove(seqs[0])
        if name := message.headers.get(ID):
            self.ids[name] = stored.seq, now
        return stored

    def remove(self, seq):
        if message := self.messages.pop(seq, None):
            self.by_subject[message.subject].remove(seq)
            if not self.by_subject[message.subject]:
                del self.by_subject[message.subject]
            for consumer in self.consumers.values():
                consumer.pending.pop(seq, None)
        return message
