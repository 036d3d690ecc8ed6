"""Callers with named tokens, and a tenant with a little of everything, all of which holds its marker."""

import asyncio
import copy
import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import httpx2

from console.harness import at, step
from planbus.client.client import open_client_bus
from planbus_bus.access.identity import named_identity
from planbus_schemas.messages import WorldKeys
from support.servers import until


def unique(word):
    return f"{word}{secrets.token_hex(4)}"


def on_bus(place, work):
    """On a thread of its own, so that a test with a running loop can call it too."""

    async def main():
        async with open_client_bus(place[1], place[3]) as bus:
            return await work(bus)

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(asyncio.run, main()).result()


def bearing(api, token):
    other, headers = copy.copy(api), {"Authorization": f"Bearer {token}"}
    other.http = httpx2.Client(
        base_url=api.http.base_url, headers=headers, timeout=60, trust_env=False, verify=False
    )
    other.token = token
    return other


def new_token(place, name, *roles, seconds=3600, read=(), write=(), **confines):
    world = WorldKeys(tuple(read), tuple(write)) if read or write else None
    identity = named_identity(name, roles, time.time() + seconds, world=world, **confines)
    return on_bus(place, lambda bus: bus.tokens.create(identity, "a test"))[0]


def signed_in(api, name, *roles, **confines):
    return bearing(api, new_token(api.place, name, *roles, **confines))


def gateway(api, caller, path):
    headers = {"Authorization": f"Bearer {caller.token}", "A2A-Version": "1.0"}
    return httpx2.AsyncClient(
        base_url=api.link + path, headers=headers, timeout=60, trust_env=False, verify=False
    )


def revoke(place, token):
    async def work(bus):
        wanted = await bus.tokens.find(token)
        [hashed] = [hashed for hashed, each in (await bus.tokens.all()).items() if each == wanted]
        await bus.tokens.revoke(hashed)

    on_bus(place, work)


class Tenant:
    """Its `run` has written `key` and a key of its own, and waits for an approval."""

    def __init__(self, api):
        self.name, self.marker = name, marker = unique("tenant"), unique("marker")
        self.user = f"{marker}-user"
        self.api = own = signed_in(api, self.user, "admin", tenant=name, write=[f"{name}/*"])
        self.key = f"{name}/{marker}"
        steps = (
            step("spend", "shaky", {"text": marker}),
            step("note", "note", {"key": self.key, "value": marker}, why=marker),
            step("pay", "send", {"value": marker}, after=["note", "spend"]),
        )
        self.run = own.start(*steps, goal=marker, input={"text": marker})
        self.question = own.asked(self.run).rpartition("/")[2]
        own.request("put", "v1/world/fact", 200, params={"key": "own", "run": self.run}, json=marker)
        self.failed = own.start(step("a", "fail", {"text": marker}), goal=marker)
        self.talk = own.post("v1/threads/chat/messages", 202, app="desk", text=f"child: {marker}")["run_id"]
        self.thread = self.talk.rpartition("~")[0]
        own.until(self.failed, "failed"), own.asked(self.talk)
        until(lambda: len(own.get("v1/questions")["questions"]) == 2)
        until(lambda: own.get(f"v1/threads/{quote(self.thread)}/messages")["messages"])

    def state(self):
        """All that a stranger might have changed."""
        runs = [self.api.get(at(each)) for each in (self.run, self.failed, self.talk)]
        return (
            [(each["status"], each["stopping"], each["questions"]) for each in runs],
            [each["run_id"] for each in self.api.get("v1/runs")["runs"]],
            self.api.get("v1/threads/chat/messages"),
            self.api.get("v1/world/history", key=self.key),
            self.api.get("v1/world/history", key="own", run=self.run),
        )
