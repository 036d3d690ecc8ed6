"""An app's run triggers on a virtual clock, with the routers' own decisions and no server."""

import contextlib
import math
import warnings
from collections.abc import Mapping
from copy import copy
from datetime import UTC, datetime
from os import PathLike
from typing import Any, Self

import msgspec
from msgspec.structs import replace

from planbus.client.submission import json_value
from planbus.common.text import preview
from planbus.hosting.app import App
from planbus.hosting.triggers import add_trigger_file, check_plans
from planbus.policy.files import Document, load_grant, load_policy
from planbus.testing.fact_store import seeded_world
from planbus.testing.shared_runs import SharedRun, SharedWorkers
from planbus.testing.simulation import checked_seconds
from planbus.testing.stubs import Apps, definitions_of, fill_stubs
from planbus.triggers import firings, states
from planbus.triggers.checks import key_named
from planbus.triggers.schedule import next_time
from planbus_bus.access.rights import covers
from planbus_bus.subjects import checked_subject
from planbus_schemas.errors import BadInput
from planbus_schemas.triggers import Firing, RunTrigger, Skipped, TriggerState


class TriggerSimulation:
    """Each method goes on until every run has ended, or waits for a person or for a later time."""

    def __init__(
        self,
        workers: SharedWorkers,
        triggers: list[RunTrigger],
        start: float,
        facts: Mapping[str, Any] | None,
    ) -> None:
        self._workers, self._clock = workers, workers.harness
        self._clock.move_to(start)
        self._facts = self._clock.fact_store.log
        self._messages: list[tuple[str, bytes]] = []
        #: After a write to it, `advance(0)` lets the triggers react. The first `facts` fire nothing.
        self.world = seeded_world(self._clock.fact_store, facts)
        self._runs: list[SharedRun] = []
        #: The reason for each skip, oldest first.
        self.skips: list[str] = []
        self._triggers = {each.key: each for each in triggers}
        self._states = {
            key: states.set_up(TriggerState(nonce=""), each.source, "", self._end_of(each), start)
            for key, each in self._triggers.items()
        }

    @property
    def now(self) -> datetime:
        return datetime.fromtimestamp(self._clock.now, UTC)

    @property
    def runs(self) -> list[SharedRun]:
        """Oldest first. Each is as `simulate` gives it, and has an `id` and an `input` too."""
        return list(self._runs)

    def advance(self, seconds: float) -> Self:
        """Let time pass, with the questions unanswered."""
        until = self._clock.now + checked_seconds(seconds)
        self._run_due()
        while self._clock.now < until:
            self._clock.move_to(min(until, self._workers.next_at(), *self._next_times()))
            self._run_due()
        return self

    def downtime(self, seconds: float) -> Self:
        """Let time pass with every service stopped, and then start them."""
        self._clock.move_to(self._clock.now + checked_seconds(seconds))
        return self.advance(0)

    def publish(self, subject: str, data: Any = b"") -> Self:
        """`data` is bytes, text, or any other value, which is sent as JSON."""
        if {"*", ">"} & set(checked_subject(subject).split(".")):
            raise BadInput(f"A message has one subject, and {preview(subject)} has a wildcard. Replace it.")
        if not isinstance(data, bytes):
            data = data.encode() if isinstance(data, str) else msgspec.json.encode(json_value("data", data))
        self._messages.append((subject, data))
        return self.advance(0)

    def pause(self, name: str) -> Self:
        key = key_named(name, self.advance(0)._triggers)
        self._states[key] = replace(self._states[key], paused_by="test")
        return self

    def resume(self, name: str, *, discard: bool = False) -> Self:
        trigger = self._triggers[key_named(name, self._triggers)]
        end = self._end_of(trigger) if discard else None
        self._store(trigger, states.resumed(self._states[trigger.key], self._clock.now, end))
        return self.advance(0)

    def close(self) -> None:
        """Exit the apps' lifespans."""
        self._workers.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _end_of(self, trigger: RunTrigger) -> int:
        ends = {"cron": int(self._clock.now), "fact": len(self._facts), "subject": len(self._messages)}
        return ends[trigger.source.kind]

    def _active(self) -> list[tuple[RunTrigger, TriggerState]]:
        return [(self._triggers[key], each) for key, each in self._states.items() if each.paused_by is None]

    def _next_times(self) -> list[float]:
        times = (next_time(each.source, state.position) for each, state in self._active() if each.source.cron)
        return [math.inf, *(at for at in times if at is not None)]

    def _run_due(self) -> None:
        while True:
            self._workers.run_due()
            before = len(self._runs)
            for trigger, state in self._active():
                self._store(trigger, self._decide(trigger, state))
            if len(self._runs) == before:
                return

    def _decide(self, trigger: RunTrigger, state: TriggerState) -> TriggerState:
        now, source, end = self._clock.now, trigger.source, self._end_of(trigger)
        if source.cron:
            runs = (self._clock.runs[each].run for each in states.last_runs(state))
            at_work = next((run.id for run in runs if states.is_at_work(run.status)), None)
            is_due = states.is_due(source, state, now)
            return states.after_times(trigger, state, now, at_work=at_work) if is_due else state
        if source.subject is None:
            new_facts = (fact for fact in self._facts[state.position :] if firings.concerns(trigger, fact))
            judged = [firings.on_fact(trigger, fact, now) for fact in new_facts]
        else:
            judged = [
                firings.on_message(trigger, "", seq, subject, data, now)
                for seq, (subject, data) in enumerate(self._messages[state.position :], state.position + 1)
                if covers(source.subject, subject)
            ]
        self.skips += [each.reason for each in judged if isinstance(each, Skipped)]
        fired = [each for each in judged if isinstance(each, Firing)]
        state = states.counted(trigger, states.after_reading(state, end, fired, now), fired, now)
        self.skips += [f"{trigger.key} is paused by {state.paused_by}."] if state.paused_by else []
        return replace(state, pending=fired)

    def _store(self, trigger: RunTrigger, state: TriggerState) -> None:
        self.skips += [each.reason for each in state.skips]
        self._states[trigger.key] = replace(state, pending=[], skips=[])
        for firing in state.pending:
            envelope = firings.envelope_of(trigger, state, firing)
            self._runs.append(self._workers.start(envelope, self.world, self.advance))


def _seconds_of(start: datetime | str) -> float:
    with contextlib.suppress(ValueError):
        start = datetime.fromisoformat(start) if isinstance(start, str) else start
    if not isinstance(start, datetime) or start.utcoffset() is None:
        raise BadInput(f'`start` is a time with its zone, such as "2027-03-26T12:00+01:00", not {start!r}.')
    return start.timestamp()


def simulate_triggers(
    app: App,
    *,
    start: datetime | str = "2030-01-01T00:00Z",
    triggers: str | PathLike[str] | None = None,
    policy: Document | None = None,
    grant: Document | None = None,
    stubs: Mapping[str, Any] | None = None,
    facts: Mapping[str, Any] | None = None,
    apps: Apps | None = None,
    fills: Mapping[str, Any] | None = None,
    prompts: Mapping[str, Any] | None = None,
) -> TriggerSimulation:
    """Serve the app from the time `start`, with the triggers of all the apps and of the file `triggers`.

    The other options are those of `simulate`.
    """
    if not isinstance(app, App):
        raise BadInput(f"simulate_triggers takes the App first, not a {type(app).__name__}.")
    at, definitions = _seconds_of(start), definitions_of(app, apps)
    if triggers is not None:
        definitions[0] = copy(definitions[0])
        add_trigger_file(definitions[0], triggers)
    if not (declared := [each for definition in definitions for each in definition.triggers.values()]):
        raise BadInput(f'App "{app.name}" has no trigger. Add app.trigger(…), or name a file as triggers=.')
    for definition in definitions:
        check_plans(definition, {}, servers_started=False)
    loaded = load_policy({} if policy is None else policy), None if grant is None else load_grant(grant)
    workers = SharedWorkers(definitions, *loaded, stubs or {}, fill_stubs(fills, prompts))
    for warning in workers.warnings:
        warnings.warn(warning, stacklevel=2)
    return TriggerSimulation(workers, declared, at, facts)
