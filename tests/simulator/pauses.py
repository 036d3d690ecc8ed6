"""Pauses of a quick tool. A router hears of one before it hears that any later record is stored."""

import asyncio
import random

import msgspec

from planbus_schemas import events as e
from simulator.scripts import APP

POOL = f"{APP}:append"


class Pauses:
    def __init__(self, seed, theme, fail):
        self.seed, self.active, self.fail = seed, theme.pauses_tools, fail
        self._paused = False
        # The direct calls that were recorded during the pause that is in force.
        self._barred = set()

    def errands(self, client, insist):
        return [self._pause_now_and_then(client, insist)] if self.active else []

    async def _pause_now_and_then(self, client, insist):
        chance = random.Random(f"{self.seed} pauses")
        for _ in range(12):
            await asyncio.sleep(chance.uniform(0.1, 1))
            await insist(client.pause, POOL)
            await insist(client.resume, POOL)

    def on_stored(self, message):
        words = message.subject.split(".")
        if words[2:] == ["registry", "@paused"]:
            self._paused = any(
                not each.get("resumed_at") for each in msgspec.json.decode(message.data)["pauses"]
            )
            self._barred.clear()
        elif words[2] == "log" and self._paused:
            events = msgspec.json.decode(message.data, type=e.Record).events
            self._barred.update(
                each.call
                for each in events
                if isinstance(each, e.Dispatched) and each.executor and each.pool == POOL
            )

    def on_start(self, start):
        if start.call in self._barred:
            self.fail(25, f"{start.tool} began for {start.work} in a pause that was stored before its call")
