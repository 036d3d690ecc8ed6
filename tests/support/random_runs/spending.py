"""One budget for a run and all its descendants, judged from their logs and from what each reply cost."""

import re
from collections import Counter

from planbus.runs.assumptions import FactRead
from planbus.runs.fills import Fill
from planbus_schemas import events as e
from planbus_schemas.outcomes import Cost

TOOL_COST, PLANNER_COST, FILL_COST = Cost(0.05, 5), Cost(0.02, 3), Cost(0.01, 7)
_UNITS = ("usd", "tokens")


class Spending:
    def __init__(self, limits, *, fixed_prices):
        self.limits = limits
        #: Every call costs the same each time. Only then can the first ones tell what the others will.
        self.fixed_prices = fixed_prices
        self.counts, self.ever = Counter(), Counter()
        self.attempts = Counter()
        self.steps = {}
        #: The cost of the calls that were reserved for until they reported, and the most open in one run.
        self.timely, self.most_open = Counter(), Counter()
        self.whole = True

    def on_message(self, run, messages):
        """Before the turn. A call that was given up on holds no reservation, and an undo needs none."""
        open_ = {fill.event.request for fill in run.waits.of(Fill).values()} | {
            run.planning.consult and run.planning.consult.request
        }
        open_ |= {
            c
            for c, sent_call in run.calls.in_flight.items()
            if not (sent_call.task.undoes or sent_call.call.settle)
        }
        for _, message in messages:
            request = getattr(message, "call", None) or getattr(message, "request", None)
            if request and request in open_:
                open_.remove(request)
                for unit in _UNITS:
                    self.timely[unit] += getattr(getattr(message, "cost", None), unit, 0)

    def after_turn(self, run, events):
        for event in events:
            self._count(run, event)
            if isinstance(event, e.RunStopping) and not run.submission.parent:
                self._check_stop(event.rule.removeprefix("limits."), event.error.message)
            elif isinstance(event, e.RunEnded) and event.error and event.error.code == "budget_exceeded":
                self._check_figure(run, event.error.message)
        for unit in _UNITS:
            calls = sum(not sent_call.call.child for sent_call in run.calls.in_flight.values()) * getattr(
                TOOL_COST, unit
            )
            asks = len(run.waits.of(Fill)) * getattr(FILL_COST, unit) + bool(run.planning.consult) * getattr(
                PLANNER_COST, unit
            )
            # A call that only waits for its facts has its budget already.
            reading = [read.task for read in run.waits.of(FactRead).values() if read.queue]
            ready = sum(
                getattr(FILL_COST if task.unfilled or task.kind == "prompt" else TOOL_COST, unit)
                for task in reading
            )
            self.most_open[unit] = max(self.most_open[unit], calls + asks + ready)
        if self.whole:
            self._check_limits()

    def _count(self, run, event):
        if isinstance(event, e.Dispatched) and not event.settle:
            # A revision may give a step's id to another step, and an item's attempts to another item.
            task = self.steps[event.call] = run.tasks[event.step]
            first = not self.attempts[run.id, task.seed]
            self.attempts[run.id, task.seed] += 1
            self.ever.update(calls=1, steps=first)
            if not task.undoes:
                self.counts.update(calls=1, steps=first)
        elif isinstance(event, e.Filling) and event.prompt:
            seed = run.fills[event.request].task.seed
            self.attempts[run.id, seed] += 1
            for counts in self.ever, self.counts:
                counts.update(calls=1, steps=self.attempts[run.id, seed] == 1)
        elif isinstance(event, e.Consulted | e.Filling):
            self.ever["calls"] += 1
            self.counts["calls"] += 1
        elif isinstance(event, e.Withdrawn):
            task = self.steps[event.call]
            self.attempts[run.id, task.seed] -= 1
            if not task.undoes:
                self.counts.subtract(calls=1, steps=not self.attempts[run.id, task.seed])
        elif isinstance(event, e.Spent) and event.request:
            self.ever.update(usd=event.cost.usd, tokens=event.cost.tokens)

    def _check_limits(self):
        for unit in ("steps", "calls"):
            assert self.counts[unit] <= getattr(self.limits, unit), f"the tree has passed limits.{unit}"
        for unit in _UNITS if self.fixed_prices else ():
            if (bound := getattr(self.limits, unit)) is not None:
                most = bound + self.most_open[unit] + 1e-6
                assert self.timely[unit] <= most, f"the tree has spent {self.timely[unit]} {unit} of {bound}"

    def _check_stop(self, unit, message):
        if unit in ("steps", "calls", *_UNITS) and not re.search("estimates|items", message):
            assert self.ever[unit] + 1e-6 >= getattr(self.limits, unit), f"stopped with {unit} to spare"

    def _check_figure(self, run, message):
        if found := re.match(r"The run .*? used (\S+) (usd|tokens)", message):
            assert float(found[1]) == getattr(run.usage.spent, found[2]), (
                "the error's figure is not the report's"
            )
