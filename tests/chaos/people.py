"""The clients: customers who submit orders, and a clerk who settles questions from the ledger."""

import asyncio
import contextlib
from collections import Counter

from chaos.orders import submission_of
from chaos.payments import pay
from chaos.triggered import NOTICES
from planbus_schemas.errors import BadInput, Unreachable

_TALLIES = 4


class People:
    def __init__(self, stage, client):
        self.stage, self.client, self.ledger = stage, client, stage.ledger
        #: By name, the orders whose submission was acknowledged, and those of them that have not ended.
        self.accepted, self.open = {}, set()
        self.counts = Counter()
        #: By the sequence that the server gave it, the order that each notice is of.
        self.notices = {}
        #: The mails that are to be approved, and by order what its approval waits for.
        self.wanted, self.parked = set(), {}
        #: Set by whoever runs the trial. Each order is a task of the group.
        self.group, self.orders = None, []

    def place(self, order, wait=0):
        self.orders.append(task := self.group.create_task(self._order(order, wait)))
        return task

    async def insist(self, action):
        while True:
            try:
                return await action()
            except Unreachable:
                self.counts["client calls that gave up, and were repeated"] += 1
                await asyncio.sleep(0.5)

    async def _order(self, order, wait):
        await asyncio.sleep(wait)
        name = order["name"]
        submission = {"app": "chaos", "run_id": name} | submission_of(order)
        if order["pays"] == "early":
            await pay(self, order)
        run = await self.insist(lambda: self.client.submit(**submission))
        self.accepted[name] = order
        self.open.add(name)
        await self._tally(name, f"tally/{order['usd'] % _TALLIES}")
        self.notices[await self.insist(lambda: self.client._bus.js.store(NOTICES, name.encode()))] = name
        if order["pays"] == "late":
            await pay(self, order)
        await run.result()
        self.open.remove(name)

    async def _tally(self, name, key):
        """A client's write has no mark to make it safe, unlike a step's. One that gave up is not repeated."""
        world = self.client.world
        try:
            fact = await world.update(key, lambda old: {"n": old["n"] + 1, "by": name}, default={"n": 0})
            self.ledger.note("wrote", name, key=key, version=fact.version)
            if not any(
                each.key == key and each.version >= fact.version for each in await world.list("tally/")
            ):
                self.ledger.note("stale", name)
        except Unreachable:
            self.counts["client writes or listings that gave up"] += 1

    async def clerk(self):
        seen = set()
        async with asyncio.TaskGroup() as group, contextlib.aclosing(self.client.questions()) as questions:
            async for question in questions:
                origin = question.child
                key = (origin.run_id, origin.question) if origin else (question.run_id, question.id)
                if key not in seen:
                    seen.add(key)
                    group.create_task(self._settle(question, *key))

    async def _settle(self, question, run_id, question_id):
        run, name = self.client.run(question.run_id), question.args["name"]
        if question.kind == "approval" and question.tool == "mail":
            if name in self.wanted:
                self.ledger.note("approved", name, usd=question.args["usd"])
                await self._say("approved", lambda: run.approve(question))
        elif question.kind == "approval":
            # A run can be under way before its submission is acknowledged.
            while name not in self.accepted:
                await asyncio.sleep(0.2)
            if self.accepted[name].get("parked"):
                await self.parked.setdefault(name, asyncio.Event()).wait()
            word = "approved" if self.accepted[name]["approve"] else "denied"
            self.ledger.note(word, name, usd=question.args["usd"])
            answer = run.approve if word == "approved" else run.deny
            await self._say(word, lambda: answer(question))
        elif verdict := await self.insist(lambda: self._find_out(name, run_id, question_id)):
            self.ledger.note(verdict["outcome"], name)
            await self._say(f"unknown, answered {verdict['outcome']}", lambda: run.answer(question, verdict))

    async def _say(self, what, action):
        try:
            await self.insist(action)
            self.counts[what] += 1
        except BadInput:
            self.counts["questions that closed before the answer came"] += 1

    async def _find_out(self, name, run_id, question_id):
        """It happened if the ledger says so. It did not only if the process that had it is dead."""
        handle = self.client.run(run_id)
        while question := (run := await handle._run.read()).questions.get(question_id):
            call = run.tasks[question.step].last_call
            claim = await self.client._bus.claims.find(call.pool, run_id, call.call)
            dead = self.stage.is_dead(call.executor or claim.holder)
            if effects := self.ledger.find("effect", name):
                return {"outcome": "succeeded", "value": effects[0]["receipt"]}
            if dead:
                return {"outcome": "retry"}
            await asyncio.sleep(0.5)
        return None
