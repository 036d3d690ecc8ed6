"""Drives the router's core in memory. The caller delivers each message and sets the clock."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar, get_args

from planbus.common.json_values import json_copy
from planbus.plans.secrets import Mask
from planbus.policy.budgets import Window
from planbus.policy.ledger import Ledger
from planbus.policy.policy import Policy
from planbus.router.core.commands import Command, commands
from planbus.router.core.decide import Arrival, Decision, decide
from planbus.router.core.messages import ThreadMessage
from planbus.router.fact_reads import with_facts
from planbus.router.usage_entries import entry_of
from planbus.runs.secrets import RunSecrets, tools_for_masking
from planbus.runs.state import Run
from planbus.testing.fact_store import MemoryFactStore
from planbus.testing.transcript import Transcript
from planbus.world.relay import run_blocking
from planbus_schemas import messages as m
from planbus_schemas.events import FORMAT, Record
from planbus_schemas.stored import ThreadEntry
from planbus_schemas.tools import ToolSpec

T = TypeVar("T")


def over_the_wire(value: T) -> T:
    """A copy, as its receiver would decode it."""
    decoded: T = json_copy(value, type(value))
    return decoded


@dataclass
class FakeEnvironment:
    """A router environment in which every pool has a worker, except those in `absent` or `refused`."""

    pools: dict[str, ToolSpec]
    now: float = 0.0
    absent: set[str] = field(default_factory=set)
    # The pools that have no worker because a grant leaves them out.
    refused: set[str] = field(default_factory=set)
    # By pool, when its pause ends or ended.
    paused_until: dict[str, float] = field(default_factory=dict)

    def policy_refusal(self, submission: m.Submit) -> str | None:
        return None

    def served_at(self, pool: str) -> float:
        return 0.0 if pool in self.absent or pool in self.refused else self.now

    def paused_at(self, pool: str) -> float:
        return min(self.paused_until.get(pool, 0.0), self.now)

    def only_refused(self, pool: str, within: float) -> bool:
        return pool in self.refused


class CoreHarness:
    def __init__(self, specs: Iterable[ToolSpec], policy: Policy) -> None:
        self.policy = policy
        self.trace_id = "0" * 32
        self.environment = FakeEnvironment({spec.pool: spec for spec in specs})
        self.fact_store = MemoryFactStore(lambda: self.now)
        self.ledger = Ledger(get_args(Window))
        #: The harnesses of this run and of its children and forks, by run id.
        self.runs: dict[str, CoreHarness] = {}
        self._begin("simulated", Transcript())

    def _begin(self, run_id: str, transcript: Transcript) -> None:
        self.run, self.transcript = Run(run_id), transcript
        self.records: list[Record] = []
        #: The messages of its thread that the run has not taken, and what was said before the run.
        self.waiting: list[ThreadMessage] = []
        self.earlier: list[ThreadEntry] = []
        self.earlier_runs: list[Run] = []
        self.runs[run_id] = self
        self._messages = 0

    def for_run(self, run_id: str) -> "CoreHarness":
        """The harness of a child, a fork or another run. It shares all but the run's own state."""
        if run_id not in self.runs:
            child = self.run.children.get(run_id)
            transcript = self.transcript.for_child(child.call.step) if child else Transcript()
            copy.copy(self)._begin(run_id, transcript)
        return self.runs[run_id]

    @property
    def now(self) -> float:
        return self.environment.now

    def mask(self) -> Mask:
        """The secrets of all the runs in `runs`."""
        mask = Mask()
        if schemas := tools_for_masking(self.environment.pools):
            for harness in self.runs.values():
                secrets = RunSecrets(mask)
                for record in harness.records:
                    secrets.add_record(harness.run, record)
                secrets.learn(harness.run, schemas)
        return mask

    def move_to(self, at: float) -> None:
        self.environment.now = max(at, self.now)

    def arrival(self, sender: str, payload: m.Inbound) -> Arrival:
        self._messages += 1
        envelope = m.wrap(
            payload,
            id=f"m{self._messages}",
            sender=sender,
            to="router",
            trace_id=self.trace_id,
            run_id=self.run.id,
        )
        if isinstance(payload, m.Look):
            return run_blocking(with_facts(Arrival(envelope), self.fact_store, self.run, payload.keys))
        if isinstance(payload, m.Submit) and payload.fork and (source := self.runs.get(payload.fork.run_id)):
            return Arrival(over_the_wire(envelope), source=source.records)
        return Arrival(over_the_wire(envelope))

    def deliver(self, messages: Sequence[tuple[str, m.Inbound]]) -> tuple[Decision, list[Command]]:
        """One turn of the router, on these (sender, payload) pairs."""
        for _, payload in messages:
            self.transcript.add_message(payload)
        arrivals = [self.arrival(*message) for message in messages]
        run, submitted = self.run, (each for _, each in messages if isinstance(each, m.Submit))
        principal = (run.submission if run.nonce else next(submitted, run.submission)).principal
        balances = self.ledger.balances(caps := self.policy.caps(principal), principal, run.nonce, self.now)
        decision = decide(
            run, arrivals, self.now, self.policy, self.environment, waiting=self.waiting, balances=balances
        )
        if caps:
            self.ledger.put(run.nonce, entry_of(run, caps, balances))
        taken = set(self.run.planning.message_ids.values())
        self.waiting = [each for each in self.waiting if each.id not in taken]
        self.move_to(decision.at)
        for event in decision.events:
            self.transcript.add_event(event, decision.at)
        if decision.events:
            self.records.append(self._record(decision))
        limits = self.policy.limits_for(self.run.submission.principal, self.run.submission.limits)
        return decision, list(commands(self.run, decision.events, limits))

    def _record(self, decision: Decision) -> Record:
        run = self.run
        return Record(
            v=FORMAT,
            commit=str(len(self.records)),
            run_id=run.id,
            trace_id=run.trace_id,
            at=decision.at,
            status=run.status,
            events=decision.events,
        )
