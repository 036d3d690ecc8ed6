"""Records what `run --app` leaves in a store: `python -m stores.commands.record FOLDER`.

`1/` is from the first release, whose commands shared the services' queues and the registry.
"""

import asyncio
import gzip
import json
import os
import sys
import tempfile
import time
from pathlib import Path

from cli.harness import Background, calls, plan, planbus, step
from stores.recordings import FORMATS, NAMESPACE, streams_of
from support.parts import a_bus, stored
from support.servers import Server, until
from support.services import eventually

APP = str(Path(__file__).with_name("till.py").resolve())
POLICY = {"rules": [{"tool": "mail", "review": "allow"}]}
GRANT = {"tools": {"pay": {}, "mail": {"args": {"properties": {"to": {"const": "ada"}}}}}}


def park(run_id):
    steps = plan(
        step("first", "pay", {"name": run_id}),
        step("second", "mail", {"to": "ada"}, after=["first"]),
        step("third", "mail", {"to": "eve"}, after=["second"]),
    )
    bounds = ["--policy", "policy.json", "--grant", "grant.json"]
    planbus("run", "--app", APP, *steps, *bounds, "--id", run_id, code=3)


async def record(folder):
    Path("policy.json").write_text(json.dumps(POLICY))
    Path("grant.json").write_text(json.dumps(GRANT))
    for run_id in "parked", "queued", "killed":
        park(run_id)
    planbus("approve", "killed", "--by", "ada")
    command = Background(["wait", "killed", "--app", APP], Path("wait.log"))
    until(calls)
    command.process.kill()
    planbus("approve", "queued", "--by", "ada")
    router = Background(["router"], Path("router.log")).expect("ready")
    async with a_bus() as bus:

        async def both_queued():
            return len(await stored(bus, "call")) == 2 and not await stored(bus, "inbox")

        await eventually(both_queued)
        router.process.terminate()
        router.finish()
        data = {"at": time.time(), "formats": FORMATS, "seen": {}, "streams": await streams_of(bus)}
    folder.mkdir()
    (folder / "store.json.gz").write_bytes(gzip.compress(json.dumps(data, indent=1).encode(), mtime=0))


def main():
    folder = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        server = Server(Path(scratch))
        os.environ.update(NATS_URL=server.url, PLANBUS_NAMESPACE=NAMESPACE)
        try:
            asyncio.run(record(folder))
        finally:
            server.kill()


if __name__ == "__main__":
    main()
