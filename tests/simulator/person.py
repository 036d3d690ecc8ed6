"""Somebody with a real client, who submits, approves, denies, answers, cancels and writes to the world."""

import asyncio
import contextlib
import random
from functools import partial

from planbus.client.submission import make_submission
from planbus.client.submit import submit
from planbus_schemas.errors import BadInput, Unreachable
from simulator.ledger import work_of
from simulator.scripts import APP, script_of
from simulator.tools import TALLIES
from simulator.waits import Writer

NAME = "person"


async def insist(request, *args, **options):
    while True:
        with contextlib.suppress(Unreachable):
            return await request(*args, **options)


class Person:
    def __init__(self, client, ledger, seed, theme):
        self.client, self.ledger, self.seed, self.theme = client, ledger, seed, theme
        self.loop = asyncio.get_running_loop()
        self.scripts = [script_of(f"{seed}-r{number}") for number in range(theme.runs)]
        #: The questions that are left open until the person is `back`.
        self.parked = []
        self.back = asyncio.Event()
        self.errands = 0
        #: By run, the app that a command hosts for it.
        self.private = {}
        self.writer = Writer(self, insist)
        self._guarded = set()

    def begin(self, chats, triggers):
        for errand in triggers.errands(self.client, insist):
            self.errand(errand)
        for thread in chats.sent:
            self.errand(chats.talk(self.client, thread, insist, APP))
        self._spawn(self._attend())
        for script in self.scripts:
            self.writer.on_submitting(script)
            self._spawn(self._follow(script))
        for number in range(self.theme.steps.count("note") * 3):
            self.errand(self._write(f"{NAME} {number}"))

    def _chance(self, about):
        return random.Random(f"{self.seed} {about}")

    def _spawn(self, work):
        task = self.loop.create_task(work)
        task.add_done_callback(lambda _: task.cancelled() or task.result())
        return task

    def errand(self, work):
        def done(_):
            self.errands -= 1

        self.errands += 1
        self._spawn(work).add_done_callback(done)

    async def _submit(self, script):
        plan = None if script.planned else script.plan
        submission = make_submission(
            script.name, plan, None, script.app, script.principal, script.limits, None
        )
        submission.private = self.private.get(script.name)
        return await insist(submit, self.client._bus, submission, script.name)

    async def _follow(self, script):
        await asyncio.sleep(script.starts_at)
        run = await self._submit(script)
        self.ledger.accepted[script.name] = run.trace_id
        self.ledger.note(NAME, f"has submitted {script.name}")
        if script.cancels_after is not None:
            self.errand(self._cancel(run, script.cancels_after))
        self.ledger.outcomes[script.name] = await run.result()
        if script.deleted:
            self.errand(self._delete(run, script))

    async def _cancel(self, run, seconds):
        await asyncio.sleep(seconds)
        self.ledger.note(NAME, f"cancels {run.id}")
        await insist(run.cancel, by=NAME)

    async def _delete(self, run, script):
        with contextlib.suppress(BadInput):
            await insist(run.delete, by=NAME)
            await asyncio.sleep(1)
            await self._submit(script)

    async def _write(self, token):
        chance = self._chance(token)
        await asyncio.sleep(chance.uniform(0, 10))
        self.ledger.writes[token] = NAME, None
        # After Unreachable nobody knows whether it was applied, so it is not tried again.
        with contextlib.suppress(Unreachable):
            await self.client.world.update(
                chance.choice(TALLIES), lambda tokens: [*tokens, token], default=[]
            )
            self.ledger.confirmed.add(token)

    def notice_look(self, key):
        """Most keys that a step assumes are closed just as the router first goes to read them."""
        if key not in self._guarded and (chance := self._chance(key)).random() < 0.7:
            self.errand(self._close(key, chance.choice((0, 0.004, 0.008, 0.015, 0.03, 0.5, 2))))
        self._guarded.add(key)

    async def _close(self, key, seconds):
        await asyncio.sleep(seconds)
        await insist(self.client.world.put, key, False)
        self.ledger.closed[key] = self.loop.time()
        self.ledger.note(NAME, f"has closed {key}")

    async def _attend(self):
        seen = set()
        async for question in self.client.questions():
            if (name := f"{question.run_id} {question.id}") in seen:
                continue
            seen.add(name)
            chance = self._chance(name)
            if chance.random() < self.theme.parks and not self.back.is_set():
                self.parked.append(question)
                self.on_return(partial(self._answer, question, chance))
            else:
                self.errand(self._answer(question, chance))

    def on_return(self, work):
        async def later():
            await self.back.wait()
            self.errand(work())

        self._spawn(later())

    async def _answer(self, question, chance):
        await asyncio.sleep(chance.choice((0, 0, 0.2, 1, 3)))
        run, ledger = self.client.run(question.run_id), self.ledger
        if question.kind != "approval":
            word = "yes" if question.kind == "clarification" else self._find_out(question, chance)
            request, args = run.answer, [word]
        elif chance.random() < 0.8:
            ledger.approvals.append((question.tool.rpartition(":")[2], question.args))
            request, args = run.approve, []
        else:
            request, args = run.deny, []
        ledger.note(NAME, f"gives {request.__name__}{args or ''} to {question.id} of {run.id}")
        while True:
            try:
                return await insist(request, question, *args, by=NAME)
            except BadInput as error:
                # It may have been closed meanwhile. But an unknown outcome outlasts a cancel, for the undos.
                if "no router has acted" not in str(error):
                    return None
            await asyncio.sleep(1)

    def _find_out(self, question, chance):
        if "tag" not in (question.args or {}):
            return "failed"
        work = work_of(question.args)
        if any(start.took_effect for start in self.ledger.of(work)):
            self.ledger.vouched.add(value := f"the person's word on {question.args['tag']}")
            return {"outcome": "succeeded", "value": value}
        self.ledger.releases[work] += 1
        return chance.choice(("retry", "retry", "failed"))
