"""A recorded store on disk: `store.json.gz` has the streams as they were and what a client saw of them,
and `store.backup` is the backup that was taken at that moment.
"""

import base64
import gzip
import json
import re
import time
from datetime import datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import msgspec

from planbus.admin.backups import archive
from planbus_bus.provisioning.store_format import STORE_FORMAT
from planbus_bus.stores import fact_codec
from planbus_schemas import events, messages

RECORDINGS = Path(__file__).parent
NAMESPACE = "recorded"
FORMATS = {
    "store": STORE_FORMAT,
    "backup": archive.FORMAT,
    "record": events.FORMAT,
    "envelope": messages.VERSION,
    "fact": fact_codec.FORMAT,
}
KEYS = ("stock/widget", "stock/bolt", "manual", "gone", "booked", "open", "owner", "colour")
_YEAR = 365 * 86_400


async def streams_of(bus):
    """Each stream's configuration, and its messages as subject, sequence, headers and text."""
    found = []
    for name in (await bus.js.api("STREAM.NAMES", {"subject": f"{bus.subjects.root}.>"}))["streams"]:
        config, kept = (await bus.js.api(f"STREAM.INFO.{name}"))["config"], []
        # The server's own notes.
        config["metadata"] = {k: text for k, text in config["metadata"].items() if not k.startswith("_")}
        async for stored in bus.js.read(name, ">"):
            raw = (await bus.js.api(f"STREAM.MSG.GET.{name}", {"seq": stored.seq}))["message"]
            headers = re.findall(r"([\w-]+): (.*)\r", base64.b64decode(raw.get("hdrs", "")).decode())
            lasting = {k: text for k, text in headers if not k.startswith(("Nats-Expected", "Nats-Batch"))}
            kept.append([stored.subject, stored.seq, lasting, stored.data.decode()])
        found.append({"config": config, "messages": kept})
    return found


async def seen_by(client):
    """All that a client can read, as plain data."""
    world, runs = client.world, await client.runs()
    seen = {
        "runs": {each.run_id: each for each in runs},
        "reports": {each.run_id: await client.run(each.run_id).status() for each in runs},
        "history": {key: await world.history(key) for key in KEYS},
        "facts": await world.list(""),
        "earlier": await world.list("", at=2),
        "own": await client.run("asking").world.list(""),
        "revision": await world.revision(),
        "tools": await client.tools(),
        "declarations": client._bus.registry.declarations,
        "policy": client._bus.registry.policies[None].policy,
    }
    return json.loads(msgspec.json.encode(seen))


class Recorded:
    """With every time in it moved, as if it had been recorded just now. No deadline in it ever passes."""

    def __init__(self, folder):
        self.folder = folder
        data = json.loads(gzip.decompress((folder / "store.json.gz").read_bytes()))
        self.at, self.formats, self.streams = data["at"], data["formats"], data["streams"]
        self._shift = int(time.time() - self.at)
        self.seen = json.loads(self._moved(json.dumps(data["seen"], separators=",:")))

    def _moved(self, text):
        def move(found):
            near = abs(int(found[0]) - self.at) < 11 * _YEAR
            return str(int(found[0]) + self._shift) if near else found[0]

        return re.sub(r"(?<=[:,\[])\d{10}(?=[.,}\]])", move, text)

    async def put_back(self, js):
        """The very streams and messages, with no help from the code that is under test."""
        for stream in self.streams:
            await js.api(f"STREAM.CREATE.{stream['config']['name']}", stream["config"])
            for subject, seq, headers, text in stream["messages"]:
                if when := headers.get("Nats-Schedule"):
                    due = datetime.fromisoformat(when.removeprefix("@at ")) + timedelta(seconds=self._shift)
                    headers = headers | {"Nats-Schedule": f"@at {due:%Y-%m-%dT%H:%M:%S.%fZ}"}
                subject = re.sub(r"\.part\.\d+\.", ".inbox.", subject, count=1)
                stored = await js.store(subject, self._moved(text).encode(), headers or None)
                assert stored == seq or ".world." not in subject, "a fact's revision is its sequence"

    def backup(self):
        with archive.reading(self.folder / "store.backup") as found:
            moved = [msgspec.structs.replace(each, data=self._moved(each.data)) for each in found.messages()]
        return SimpleNamespace(header=found.header, trailer=found.trailer, messages=lambda: iter(moved))


def recorded():
    return sorted(path.parent for path in RECORDINGS.glob("*/store.json.gz"))
