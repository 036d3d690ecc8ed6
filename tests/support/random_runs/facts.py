"""A world that changes under a run, and what must hold of the steps that assume its facts."""

from planbus.common.json_values import compact
from planbus.common.jsonschema.validate import violations
from planbus.runs.assumptions import FactRead
from planbus.runs.fact_waits import FactWait
from planbus.world.relay import SyncWorld, run_blocking
from planbus.world.world import World
from planbus.world.writer import Author
from planbus_schemas import events as e
from planbus_schemas import messages as m
from support.random_runs.inventions import KEYS


class Facts:
    def __init__(self, bench, rng, worlds):
        self.bench, self.run, self.rng, self.worlds = bench, bench.run, rng, worlds
        self.watched = set()
        #: The keys of the writes that no router has passed on yet.
        self.unfed = []
        # The assumptions of each task that were true when it last read them.
        self.held = {}
        #: For each wait that has read its key, the values that the run could see of it since.
        self.waits = {}
        for key in () if worlds else KEYS:
            if rng.random() < 0.9:
                self._world().put(key, 1)

    def _world(self, step=None, scope=None):
        author = Author("someone", lambda: "0" * 32, step and self.run.id, step)
        return SyncWorld(World(self.bench.fact_store, author, scope))

    def change(self, step=None):
        rng = self.rng
        world = self._world(step, self.run.id if rng.random() < 0.15 else None)
        key = rng.choice(["k", *KEYS])
        if rng.random() < 0.15:
            world.delete(key)
        else:
            world.put(key, rng.choice([0, 1, 2, 3]), ttl=rng.choice([None, None, None, 1, 30]))
        for each in self.worlds.values():
            each.facts.unfed += [key] * (key in each.facts.watched)
            for wait, values in each.facts.waits.items():
                # A write to another run's own key changes nothing here.
                if wait.event.key == key and (fact := each.facts._fact(key)):
                    values.append(fact.value)

    def fact_reads(self):
        """As the fact watcher would: some writes at once, and now and then twice."""
        count = self.rng.randint(1, len(self.unfed))
        keys, self.unfed = dict.fromkeys(self.unfed[:count]), self.unfed[count:]
        return [m.Look(keys=[key]) for key in keys if key in self.watched] * self.rng.choice([1, 1, 2])

    def _versions(self, key):
        store = self.bench.fact_store
        scopes = self.run.id, None
        return [
            fact for scope in scopes for fact in run_blocking(store.snapshot(scope, [key], len(store.log)))
        ]

    def _fact(self, key):
        return next((fact for fact in self._versions(key) if fact.holds(self.bench.now)), None)

    def _assumed(self, task):
        pairs = [(self.run.resolve(key, task), schema) for key, schema in task.step.assumes.items()]
        return [(key if isinstance(key, str) else compact(key), schema) for key, schema in pairs]

    def _fits(self, key, schema):
        return not violations(schema, (fact := self._fact(key)) and fact.value)

    def _wrote(self, task, key):
        return any(fact.step == task.key for fact in self._versions(key))

    def after_turn(self, messages, events):
        read = {key for _, each in messages if isinstance(each, m.Look) for key in each.keys}
        self._check_waits(read)
        for event in events:
            if isinstance(event, e.FactsSeen):
                for task in filter(None, map(self.run.tasks.get, event.steps)):
                    # A fact that is absent is not yet true, whatever a schema says of null.
                    present = [each for each in self._assumed(task) if self._fact(each[0])]
                    self.held[task] = [each for each in present if self._fits(*each)]
            elif isinstance(event, e.Dispatched) and not event.settle:
                self._check_dispatch(event, read)

    def before_turn(self):
        self._waiting = list(self.run.waits.of(FactWait).values())

    def _check_waits(self, read):
        for wait in self._waiting:
            task, key = wait.task, wait.event.key
            values = self.waits.get(wait, []) + [fact.value for fact in [self._fact(key)] if fact]
            fitting = [value for value in values if not violations(task.step.wait.until or {}, value)]
            if wait.active and key in read:
                assert not fitting, f"{task.key} still waits, though {key} has fitted"
                self.waits.setdefault(wait, [])
            elif task.took_effect and not task.attempts:
                assert task.value == fitting[0], f"{task.key} woke with a value that {key} did not have"
            elif task.failure and task.failure.code == "timeout" and not task.attempts:
                assert not fitting and self.bench.now >= wait.event.deadline, f"{task.key} gave up too soon"
        self.waits = {wait: values for wait, values in self.waits.items() if wait.active}
        assert self.watched == set(() if self.run.end else self.run.watched), "a watch is lost or left behind"

    def _check_dispatch(self, event, read):
        task = self.run.tasks[event.step]
        revisions = {}
        for key, schema in self._assumed(task):
            assert key in read, f"{task.key} was dispatched without a fresh read of {key}"
            repeat = task.attempts > 1 and self._wrote(task, key)
            assert repeat or self._fits(key, schema), f"{task.key} was dispatched though {key} does not fit"
            revisions[key] = fact.revision if (fact := self._fact(key)) else 0
        assert {each.key: each.revision for each in event.relied_on} == revisions

    def check_no_step_waits_in_vain(self):
        """For when every fact read has been delivered."""
        run = self.run
        assert not run.waits.of(FactRead), "a step waits for a fact read that is not coming"
        for wait in run.waits.of(FactWait).values():
            fitting = [
                each for each in self.waits[wait] if not violations(wait.task.step.wait.until or {}, each)
            ]
            assert wait.external and not fitting, f"{wait.name} waits in vain"
        for task, held in self.held.items() if not run.stop else ():
            approving = task.question and task.question.kind == "approval"
            queued = task.in_flight and not (task.in_flight.started or task.in_flight.withdrawing)
            if not (approving or task.status == "delayed" or task in run.blocked or queued):
                continue
            for key, schema in held if task.status != "unknown" else ():
                # An expiry is no write.
                expired = any(not (f.deleted or f.holds(self.bench.now)) for f in self._versions(key))
                assert expired or self._wrote(task, key) or self._fits(key, schema), (
                    f"{task.key} is {task.status}, though {key} no longer fits"
                )
