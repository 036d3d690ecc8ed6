"""Feeds orders to the stage, lands each fault among them, and gathers the evidence."""

import asyncio
import random
import time
from collections import Counter, defaultdict

from chaos import payments, triggered
from chaos.faults import EVERYTHING, OF_NODES, OF_SERVICES, inflict, schedule
from chaos.orders import OPEN, make_order
from chaos.people import People
from chaos.stage import within
from chaos.verdict import Evidence
from planbus.history.reader import History
from planbus.runs.views import report_of

_MAX_OPEN = 120
# With no fault left, the time in which some tool or run must get on.
_HUNG_SECONDS = 90


class Trial:
    def __init__(self, stage, client, seed, runs, faults, kinds, longest):
        chance = random.Random(seed)
        self.stage, self.client = stage, client
        self.people = People(stage, client)
        self._acts = schedule(faults, kinds, longest, chance)
        self._orders = [(make_order(number, chance), chance.random()) for number in range(runs)]
        self._aim_seconds = min(4, longest / 3)
        self._faults_left = sum(map(len, self._acts))
        #: The faults that landed while runs were open, and those of them that came just after a tool's work.
        self.landed, self.amid_calls = Counter(), Counter()
        self.events = Counter()
        self._began_at = time.time()

    async def run(self):
        await self.client.world.put(OPEN, True)
        async with asyncio.TaskGroup() as self.people.group:
            clerk = self.people.group.create_task(self.people.clerk())
            for act in self._acts:
                await asyncio.gather(self._lane(act, OF_NODES), self._lane(act, OF_SERVICES))
                await self._lane(act, [EVERYTHING])
            self._release(len(self._orders), 0)
            await self._drain()
            for task in clerk, *self.people.orders:
                task.cancel()

    def _release(self, count, seconds):
        share, self._orders = self._orders[:count], self._orders[count:]
        for index, (order, when) in enumerate(share):
            # Half go before the fault, and the rest while it lasts.
            wait = when * seconds if index % 2 else 0
            self.people.place(order, wait)

    async def _lane(self, act, kinds):
        for fault in (fault for fault in act if fault.kind in kinds):
            await within(60, lambda: len(self.people.open) < _MAX_OPEN)
            self._release(-(-len(self._orders) // self._faults_left), fault.seconds)
            self._faults_left -= 1
            await within(60, lambda: self.people.open)
            # Not for long: a fault should sometimes land in the election that another has caused.
            seen = len(self.stage.ledger.catch_up())
            amid = await within(self._aim_seconds, lambda seen=seen: self._began_since(seen))
            # The runs that were open may have ended, with an election still holding up the new ones.
            await within(60, lambda: self.people.open)
            open_runs = len(self.people.open)
            self.landed[fault.kind] += bool(open_runs)
            self.amid_calls[fault.kind] += bool(open_runs and amid)
            print(
                f"{time.strftime('%X')}  {fault.kind}, with {open_runs} runs open",
                flush=True,
            )
            await inflict(self.people, fault)

    def _began_since(self, seen):
        return any(entry["event"] == "start" for entry in self.stage.ledger.catch_up()[seen:])

    async def _drain(self):
        def progress():
            return sum(not task.done() for task in self.people.orders), len(self.stage.ledger.catch_up())

        while (before := progress())[0] and await within(_HUNG_SECONDS, lambda b=before: progress() != b):
            await asyncio.sleep(0.2)

    async def evidence(self):
        """From the stores alone, with nothing that a client heard along the way."""
        runs, world = {}, defaultdict(list)
        names = [*self.people.accepted]
        while names:
            page, names = names[:16], names[16:]
            for report in filter(None, await asyncio.gather(*map(self._replay, page))):
                runs[report.run_id] = {
                    "status": report.status,
                    "answer": report.answer,
                    "error": report.error and f"{report.error.code}: {report.error.message}",
                }
                names += [step.child for step in report.steps.values() if step.child]
        after = 0
        while (page := await self.client._bus.facts.changes(None, "", after, False)).facts:
            after = page.cursor
            for fact in page.facts:
                world[fact.key].append(fact.value)
        world.pop(OPEN)
        paid = {key: world.pop(key) for key in list(world) if key.startswith(payments.PREFIX)}
        causes = triggered.causes(world, self.people.notices, self._began_at, time.time())
        fired = await triggered.fired(self.client, causes, _HUNG_SECONDS)
        ledger = self.stage.ledger.catch_up()
        return Evidence(self.people.accepted, runs, ledger, dict(world), causes, fired, paid)

    async def _replay(self, run_id):
        history = History(self.client._bus.log, run_id)
        async for record in history.read_new():
            self.events.update(event.__struct_config__.tag for event in record.events)
            direct = (event for event in record.events if getattr(event, "executor", None))
            self.events.update(f"direct {event.effect}" for event in direct)
        return report_of(history.run) if history.seq else None
