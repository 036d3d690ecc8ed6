"""What tools and people really did, in a file that planbus knows nothing of."""

import json
import os
from collections import defaultdict


class Ledger:
    def __init__(self, path):
        self._fd = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT)
        self._read = 0
        self.entries = []
        self._by_name = defaultdict(list)

    def note(self, event, name, **more):
        """One write, so that a kill leaves all of a line or none."""
        os.write(
            self._fd, json.dumps({"event": event, "name": name, "pid": os.getpid(), **more}).encode() + b"\n"
        )

    def catch_up(self):
        data = os.pread(self._fd, os.fstat(self._fd).st_size - self._read, self._read)
        data = data[: data.rfind(b"\n") + 1]
        self._read += len(data)
        for entry in map(json.loads, data.splitlines()):
            self.entries.append(entry)
            self._by_name[entry["name"]].append(entry)
        return self.entries

    def find(self, event, name):
        self.catch_up()
        return [entry for entry in self._by_name[name] if entry["event"] == event]
