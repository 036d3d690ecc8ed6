"""Holds each wait for a fact to the versions of its key and to the watches, as the server stored them."""

from dataclasses import dataclass, field

import msgspec

from planbus_schemas import events as e
from planbus_schemas.plans import Step
from simulator.fleet import MAX_SKEW
from simulator.waits import manner_of

CHECK = "wait"


@dataclass
class Open:
    step: Step
    deadline: float | None
    #: Whether the log says that its key has been read. Only from then on does every version count.
    waiting: bool = False
    #: Each value that the run could see since the wait began, with when it came and whether it counts.
    seen: list = field(default_factory=list)

    def fits(self, value):
        return value in self.step.wait.until["enum"]

    def owed(self):
        """The first value that must end the wait, and when it came: one that counts, or else the present."""
        for number, (value, at, counts) in enumerate(self.seen, 1):
            if self.fits(value) and (counts or number == len(self.seen)):
                return number, value, at
        return None


class Wakeups:
    def __init__(self, referee, server):
        self.referee, self.server = referee, server
        self.writer = None
        self._open = {}
        self._values = {}
        #: By run and key, when its last wait ended.
        self._ended_at = {}

    def require(self, holds, text):
        self.referee.require(holds, CHECK, text)

    def _view(self, run, key):
        return self._values.get((run, key), self._values.get((None, key)))

    def on_stored(self, message):
        if message.subject.split(".")[2:4] != ["world", "fact"]:
            return
        fact = msgspec.json.decode(message.data)["fact"]
        scope, key = fact.get("scope"), fact["key"]
        self._values[scope, key] = fact.get("value")
        for (run, _), wait in self._open.items():
            if wait.step.wait.fact == key and scope == (run if (run, key) in self._values else None):
                wait.seen.append((fact.get("value"), self.referee.kernel.wall_clock(), wait.waiting))

    def on_event(self, book, event):
        run, now = book.run_id, self.referee.kernel.wall_clock()
        match event:
            case e.WaitBegan():
                step = book.steps[event.step]
                wait = self._open[run, event.step] = Open(step, event.deadline)
                wait.seen.append((self._view(run, step.wait.fact), now, False))
                self.writer.on_began(run, step)
            case e.WaitChecked(more=False):
                for wait in self._of(run):
                    if wait.step.wait.fact == event.key and not wait.waiting:
                        wait.waiting = True
                        self.writer.on_waiting(run, wait.step)
            case e.StepSucceeded() if (run, event.step) in self._open:
                self._on_success(f"{event.step} of {run}", self._close(run, event.step), event.value)
            case e.StepFailed() if (run, event.step) in self._open:
                self._on_timeout(f"{event.step} of {run}", self._close(run, event.step), now)
            case e.StepCancelled() | e.StepDropped() if (run, event.step) in self._open:
                self._close(run, event.step)
            case e.RunEnded():
                for wait in self._of(run):
                    self._close(run, wait.step.id)

    def _of(self, run):
        return [wait for (each, _), wait in self._open.items() if each == run]

    def _close(self, run, step):
        wait = self._open.pop((run, step))
        self._ended_at[run, wait.step.wait.fact] = self.referee.kernel.now
        return wait

    def _on_success(self, what, wait, value):
        values = [each for each, _, _ in wait.seen]
        self.require(wait.fits(value) and value in values, f"{what} got {value!r}, and its key had {values}")
        if owed := wait.owed():
            self.require(value in values[: owed[0]], f"{what} got {value!r}, and {owed[1]!r} came first")

    def _on_timeout(self, what, wait, now):
        if wait.deadline is None or now < wait.deadline - MAX_SKEW:
            self.require(False, f"{what} failed before its time was up")
        elif owed := wait.owed():
            self.require(owed[2] > wait.deadline - MAX_SKEW, f"{what} timed out, and its key had {owed[1]!r}")

    def is_open(self, run, step):
        return (run, step) in self._open

    def is_parked(self, run):
        """Whether all that the run waits for is written only after the restart. Any other wait must end."""
        waits = self._of(run)
        return waits and all(wait.waiting and manner_of(run, wait.step.id) == "parked" for wait in waits)

    def at_rest(self):
        needed = {(run, wait.step.wait.fact) for (run, _), wait in self._open.items()}
        for stream in self.server.streams.values():
            for message in map(stream.messages.get, stream.matching("planbus.*.claim.watch.>")):
                watch = msgspec.json.decode(message.data)
                run, key = name = watch["run_id"], watch["key"]
                # A router that was paused may store a watch after its removal. Retention takes that one.
                outlived = name not in needed and message.at < self._ended_at.get(name, 0)
                self.require(not outlived, f"{run} still watches {key}, and no step waits for it")
