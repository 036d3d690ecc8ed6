"""Steps that wait for a fact, and the person's writes to their keys."""

import asyncio
import random
from collections import defaultdict

from planbus import Step
from planbus_schemas.plans import Wait

#: When the value that fits is written. After a "flash" another overwrites it at once.
_MANNERS = ("at the start", "at the start", "during", "during", "flash", "just in time", "never", "parked")
_MISFIT = "not yet"


def manner_of(run, step):
    """Only a first step has its value beforehand: an earlier wait's writes would overwrite a later one's."""
    return random.Random(f"{run} {step} manner").choice(_MANNERS + ("before",) * 3 * (step == "s0"))


def wait_step(chance, run, name, earlier):
    """Half of them wait again for the key of an earlier one, once that has ended."""
    last = {step.wait.fact: step for step in earlier if step.wait}
    step = Step(name, after=[each.id for each in earlier if chance.random() < 0.2])
    key = f"{chance.choice(('shared', 'own'))}/{run}/{name}"
    if last and chance.random() < 0.5:
        key = chance.choice(list(last))
        # With no delay the watch is kept, and with one it is removed and stored again.
        step.after, step.delay = [last[key].id], chance.choice((0, 0.05, 0.3, 1))
    timeouts = {"never": (0.5, 3), "just in time": (2, 4), "parked": (None,)}
    timeout = chance.choice(timeouts.get(manner_of(run, name), (None, None, 12)))
    step.wait = Wait(fact=key, until={"enum": [f"{name} first", f"{name} second"]}, timeout=timeout)
    step.optional = timeout is not None
    return step


class Writer:
    def __init__(self, person, insist):
        self.person, self.insist = person, insist
        # Or the writes for an earlier wait could overwrite a later one's value before that has begun.
        self._turns = defaultdict(asyncio.Lock)

    def on_submitting(self, script):
        for step in script.plan.steps:
            if step.wait and manner_of(script.name, step.id) == "before":
                self.person.errand(self._write(script.name, step, 0))

    def on_began(self, run, step):
        if manner_of(run, step.id) == "at the start":
            seconds = random.Random(f"{run} {step.id} start").uniform(0, 0.02)
            self.person.errand(self._write(run, step, seconds))

    def on_waiting(self, run, step):
        manner, chance = manner_of(run, step.id), random.Random(f"{run} {step.id} seconds")
        if manner == "parked":
            self.person.on_return(lambda: self._write(run, step, 0))
        elif manner == "just in time":
            self.person.errand(self._write(run, step, step.wait.timeout - chance.uniform(0, 1.2)))
        elif manner not in ("before", "at the start"):
            self.person.errand(self._write(run, step, chance.choice((0, 0.3, 2, 6, 10))))

    async def _write(self, run, step, seconds):
        key, manner, chance = (
            step.wait.fact,
            manner_of(run, step.id),
            random.Random(f"{run} {step.id} values"),
        )
        first, second = step.wait.until["enum"]
        shared = self.person.client.world
        world = self.person.client.run(run).world if key.startswith("own/") else shared
        async with self._turns[key]:
            if manner in ("during", "never"):
                await self.insist(world.put, key, _MISFIT)
                if world is not shared:
                    # It fits, but the run's own key hides it.
                    await self.insist(shared.put, key, second)
            await asyncio.sleep(seconds)
            if manner != "never":
                await self.insist(world.put, key, first)
            if manner == "flash":
                await self.insist(world.put, key, chance.choice((_MISFIT, _MISFIT, second)))
