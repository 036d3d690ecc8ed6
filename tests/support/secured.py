"""A loopback server, or with PLANBUS_TEST_CLUSTER=1 a cluster, under what `planbus accounts` writes."""

import asyncio
import json
import os
import signal
from contextlib import ExitStack, asynccontextmanager, contextmanager
from pathlib import Path
from unittest.mock import patch

from planbus.admin.accounts import read_users, write_accounts
from planbus_bus.subjects import Subjects
from support.cluster import Cluster
from support.servers import Server

APP = str(Path(__file__).with_name("bank_app.py"))
USERS = {
    "router": {"role": "router"},
    "admin": {"role": "admin"},
    "planner": {"role": "planner", "app": APP},
    "reader": {"role": "executor", "app": APP, "tools": ["statement", "linger"]},
    "payer": {"role": "executor", "app": APP, "tools": ["pay"]},
    "blind": {"role": "executor", "tools": ["bank:other"], "world": "none"},
    "client": {"role": "client"},
    "approver": {"role": "approver"},
    "observer": {"role": "observer"},
    "agent": {"role": "agent"},
}


class Secured:
    def __init__(self, folder):
        self.folder, self.keys = folder, folder / "keys"
        self.urls, self.processes = [], []

    async def describe(self, users, storage=None):
        (path := self.folder / "users.json").write_text(json.dumps({"users": users}))
        write_accounts(await read_users(path), Subjects("default"), self.keys, storage)

    def reload(self):
        for process in self.processes:
            process.send_signal(signal.SIGHUP)

    def url(self, user):
        """On a cluster, users are spread over the nodes."""
        return self.urls[sum(user.encode()) % len(self.urls)]

    def env(self, user):
        return {"NATS_URL": self.url(user), "NATS_NKEY": str(self.keys / f"{user}.nk")}

    @asynccontextmanager
    async def login(self, user, manager):
        """Enter `manager` as that user. The environment is read only on the way in."""
        with patch.dict(os.environ, self.env(user)):
            value = await manager.__aenter__()
        try:
            yield value
        finally:
            await manager.__aexit__(None, None, None)


@contextmanager
def secured(folder, users=USERS, edit=lambda keys: None, storage=None):
    place = Secured(folder)
    asyncio.run(place.describe(users, storage))
    edit(place.keys)
    include = 'include "keys/accounts.conf"'
    with ExitStack() as stack:
        if os.environ.get("PLANBUS_TEST_CLUSTER"):
            servers = stack.enter_context(Cluster(folder, config=include)).nodes
        else:
            (config := folder / "server.conf").write_text(
                f'jetstream {{ store_dir: "{folder}" }}\n{include}\n'
            )
            servers = [Server(folder, "-c", str(config), "-l", str(folder / "server.log"))]
            stack.callback(servers[0].kill)
        place.urls, place.processes = [each.url for each in servers], [each.process for each in servers]
        yield place
