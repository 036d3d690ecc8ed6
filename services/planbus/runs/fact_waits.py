"""The state behind `wait`: the tasks that wait for a fact, by key."""

from dataclasses import dataclass, field

from planbus.runs.tasks import StepWait
from planbus.runs.transitions import Move
from planbus.runs.waits import Waits
from planbus_schemas import events as e
from planbus_schemas.outcomes import WaitReport


@dataclass(slots=True, eq=False)
class FactWait(StepWait):
    event: e.WaitBegan
    #: The revision of the world up to which it has seen its key. Until the first read it is None, and the
    #: task is still pending: a step that shows as waiting misses no version.
    since: int | None = None
    #: Its time is up, so the next read ends it either way.
    due: bool = False

    def report(self) -> WaitReport:
        assert self.task.step.wait
        return WaitReport(fact=self.event.key, until=self.task.step.wait.until, deadline=self.event.deadline)


@dataclass(slots=True, eq=False)
class FactWaits:
    by_key: dict[str, dict[FactWait, None]] = field(default_factory=dict)
    #: The keys that are still watched, though their last wait has ended.
    idle: dict[str, None] = field(default_factory=dict)
    #: How often keys have been unwatched. It tells a key's new watch from an earlier one.
    generation: int = 0

    def add(self, wait: FactWait) -> None:
        self.by_key.setdefault(wait.event.key, {})[wait] = None
        self.idle.pop(wait.event.key, None)

    def remove(self, wait: FactWait) -> None:
        del (waits := self.by_key[key := wait.event.key])[wait]
        if not waits:
            del self.by_key[key]
            self.idle[key] = None

    def since(self, key: str) -> int | None:
        """The revision after which some wait has yet to see the key's versions."""
        return min((each.since for each in self.by_key.get(key, ()) if each.since is not None), default=None)

    def on_checked(self, waits: Waits, event: e.WaitChecked) -> None:
        for wait in self.by_key[event.key]:
            # A wait sees no version from before its first read, and a partial read does not count as one.
            if wait.since is not None:
                wait.since = max(wait.since, event.revision)
            elif not event.more:
                wait.since = event.revision
                wait.task.move(Move.WAIT)
            times = [each for each in (wait.event.deadline, event.again_at) if each is not None]
            waits.set_deadline(wait, None if wait.due else min(times, default=None))
            waits.set_external(wait, not (event.more or wait.due))

    def on_unwatched(self) -> None:
        self.idle.clear()
        self.generation += 1
