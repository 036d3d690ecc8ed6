"""Run triggers: facts, messages and a minute that comes amid the faults, and what must hold of their runs."""

import asyncio
import random
from datetime import UTC, datetime
from functools import cache

import msgspec

from planbus import Plan, Step
from planbus.triggers import control
from planbus_schemas import events as e
from simulator.loop import EPOCH
from simulator.scripts import APP, ECHO
from simulator.tools import shop

CHECK = "trigger"
SOURCES = {
    "stock": {"fact": "stock/*"},
    "intake": {"subject": "docs.new"},
    "minute": {"cron": "* * * * *", "catch_up": "all", "overlap": "allow"},
}
_WRITES = 12
# The storm begins this long before the first minute ends.
_LEAD_SECONDS = 5


@cache
def shop_with_triggers():
    """An app of its own, made once: defining a trigger on one that is served waits for its real thread."""
    app, plan = shop.__wrapped__(False), Plan([Step(ECHO, "echo", {"text": "fired"})], answer="done")
    for name, source in SOURCES.items():
        app.trigger(name, goal=name, plan=plan, **source)
    return app


class Triggers:
    def __init__(self, seed, theme, referee):
        self.seed, self.referee, self.active = seed, referee, theme.triggers
        #: What the server has stored for a trigger, or what has come due, and has no run yet.
        self.owed = set()
        self._decided = set()
        self._states = {}
        self._resuming = False

    def require(self, holds, text):
        self.referee.require(holds, CHECK, text)

    async def lead_in(self):
        if self.active:
            await asyncio.sleep(60 - _LEAD_SECONDS - self.referee.kernel.now)
            self.owed.add(("minute", datetime.fromtimestamp(EPOCH + 60, UTC).isoformat()))

    def errands(self, client, insist):
        return [self._send(client, insist), self._pause(client._bus, insist)] if self.active else []

    async def _send(self, client, insist):
        chance = random.Random(f"{self.seed} triggers")
        for number in range(_WRITES):
            await asyncio.sleep(chance.choice((0, 0.02, 0.3, 1, 3)))
            await insist(client.world.put, f"stock/{number % 3}", number)
            # The client may store it twice, and then it is two messages.
            await insist(client._bus.js.store, "docs.new", b"%d" % number)

    async def _pause(self, bus, insist):
        chance = random.Random(f"{self.seed} pauses")
        for _ in range(2):
            await asyncio.sleep(chance.uniform(0, 4))
            await insist(control.pause, bus, f"{APP}:stock", "person")
            await asyncio.sleep(chance.uniform(0, 4))
            self._resuming = True
            await insist(control.resume, bus, f"{APP}:stock")
            self._resuming = False

    def on_stored(self, message):
        words = message.subject.split(".")
        if words[2:4] == ["trigger", "on"]:
            self.owed.add(("intake", message.seq))
        elif words[2:4] == ["world", "fact"] and b'"stock/' in message.data:
            self.owed.add(("stock", message.seq))
        elif words[2:4] == ["claim", "trigger"]:
            self._on_state(words[4], msgspec.json.decode(message.data)["value"])

    def _on_state(self, key, state):
        before, self._states[key] = self._states.get(key, {}), state
        self.require(state.get("position", 0) >= before.get("position", 0), f"{key} has gone back")
        lifted = "paused_by" in before and "paused_by" not in state
        self.require(self._resuming or not lifted, f"the pause of {key} was lost")
        self._decided |= {firing["run_id"] for firing in state.get("pending", ())}

    def on_event(self, book, event):
        if not (isinstance(event, e.RunStarted) and (cause := event.submission.input.get("trigger"))):
            return
        name, run_id = cause["name"], book.run_id
        if name == "minute":
            self.require(run_id in self._decided, f"{run_id} starts, and no stored state decided on it")
            self.owed.discard((name, cause["time"]))
            return
        position = cause["revision"] if name == "stock" else int(run_id.rpartition("@m")[2])
        self.require((name, position) in self.owed, f"{run_id} is a second run for {name} at {position}")
        self.owed.discard((name, position))
