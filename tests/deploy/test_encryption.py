"""With `--encrypt`, the files of deploy/'s nodes hold no plain text."""

import asyncio
import dataclasses
import os
import shlex
from contextlib import asynccontextmanager
from unittest.mock import patch

import pytest

import planbus
from deployer.environment import NODES
from deployer.local import Local
from deployer.state import State
from deployer.topology import read_topology
from support.cluster import free_ports
from support.servers import until

pytestmark = pytest.mark.slow


async def test_no_file_of_a_store_holds_a_marker_and_it_opens_after_a_restart(app, tmp_path):
    topology = dataclasses.replace(await asyncio.to_thread(read_topology, app), services=[])
    (state := State(tmp_path / "state")).prepare(topology, [*NODES], 1 << 30)
    port = free_ports()

    @asynccontextmanager
    async def deployed():
        local = Local(topology, state, port)
        try:
            local.start()
            until(local.ready, 90, "the nodes")
            login = (
                shlex.split(line)[1].split("=", 1) for line in state.read("as/admin").decode().splitlines()
            )
            with patch.dict(os.environ, dict(login)):
                async with planbus.connect() as client:
                    yield client
        finally:
            local.stop()

    def files_with(marker):
        stored = (path for path in (state.folder / "stores").rglob("*") if path.is_file())
        return [path for path in stored if marker.encode() in path.read_bytes()]

    async with deployed() as client:
        await client.world.put("before", "PLAIN-MARKER")
    assert files_with("PLAIN-MARKER")

    state.encrypt()
    async with deployed() as client:
        await client.world.put_many({"small": "HIDDEN-MARKER", "large": "HIDDEN-MARKER" * 50_000})
        await client.submit("HIDDEN-MARKER", run_id="HIDDEN-MARKER")
        assert files_with("HIDDEN-MARKER") == []
    assert files_with("HIDDEN-MARKER") == files_with("PLAIN-MARKER") == []

    async with deployed() as client:
        values = [fact.value for fact in await client.world.list()]
        assert values == ["PLAIN-MARKER", "HIDDEN-MARKER" * 50_000, "HIDDEN-MARKER"]
        assert [each.goal for each in await client.runs()] == ["HIDDEN-MARKER"]
