"""Checks that no live queue ever holds more of a tenant's calls than its `concurrency`."""

import json
from collections import Counter


class Quotas:
    def __init__(self, server, fail):
        self.server, self.fail = server, fail
        self._first_stored = {}

    def on_stored(self, message):
        if message.subject.split(".")[2] != "call" or "@held" in message.subject:
            return
        stream = next(each for each in self.server.streams.values() if each.takes(message.subject))
        calls = {}
        for stored in map(stream.messages.get, stream.matching(message.subject)):
            name = json.loads(stored.data)["id"]
            # A router that was frozen may store a call that has had its turn. Its claim stops that copy.
            if self._first_stored.setdefault((stored.subject, name), stored.seq) == stored.seq:
                calls[name] = json.loads(stored.headers.get("Planbus-Limits", "[]"))
        limits = [limit for each in calls.values() for limit in each if "concurrency" in limit]
        used = Counter(limit["key"] for limit in limits)
        if any(used[limit["key"]] > limit["concurrency"] for limit in limits):
            self.fail("quota", f"{', '.join(calls)} are queued at once, which is over their tenant's limit")
