"""Holds runs to their budgets, by the ledger, their logs and the results in the inbox."""

import re
from collections import Counter, defaultdict

import msgspec

from planbus_schemas import events as e
from simulator.tools import PRICE

_SLACK = 1e-6


class Spending:
    def __init__(self, referee):
        self.referee = referee
        #: The policy's budget for all runs together, and the last entry that each has stored for it.
        self.shared, self._entries = None, {}
        #: By trace: the steps and calls in all its logs, and the limits of its first run.
        self.counts, self.limits = defaultdict(Counter), {}
        #: By call, the highest cost in any of its results.
        self.reported = Counter()
        self.direct = set()
        self._attempts = Counter()

    def require(self, holds, text):
        self.referee.require(holds, "budget", text)

    def _family(self, book):
        return [each for each in self.referee.books.values() if each.trace_id == book.trace_id]

    def on_result(self, result):
        usd = result.get("cost", {}).get("usd", 0)
        self.reported[result["call"]] = max(self.reported[result["call"]], usd)

    def on_entry(self, message):
        self._entries[message.subject] = msgspec.json.decode(message.data)["value"]

    def _check_shared(self):
        """Every call costs the same, so no estimate is wrong. One whose cost is lost counts as free."""
        calls = {
            name
            for book in self.referee.books.values()
            for name, call in book.calls.items()
            if call.effect != "read" and not call.step.startswith("undo:")
            if self.reported[name] or (name in book.open.values())
        }
        self.require(PRICE * len(calls) <= self.shared + _SLACK, f"{len(calls)} calls pass the shared budget")

    def all_at_rest(self):
        for start in self.referee.ledger.starts:
            # A direct result is not seen in the inbox, and its cost is lost only with its executor.
            if start.end and start.process.alive and start.effect != "read" and start.call in self.direct:
                self.reported[start.call] = PRICE
        if self.shared:
            entries, books = self._entries.values(), self.referee.books.values()
            stored = sum(
                each["used"].get("usd", 0) for entry in entries for each in entry.get("spending", ())
            )
            true = sum(book.usd for book in books)
            self.require(abs(stored - true) < _SLACK, f"the entries count {stored:g} of {true:g} usd")

    def on_event(self, book, event):
        counts = self.counts[book.trace_id]
        match event:
            case e.RunStarted() if not event.submission.parent:
                self.limits[book.trace_id] = event.submission.limits
            case e.Consulted():
                counts["calls"] += 1
            case e.Dispatched(settle=False):
                self._count(book, event.step, 1)
                self.direct.update([event.call] if event.executor else ())
            case e.Spent() if event.request in book.calls and book.calls[event.request].executor:
                self.reported[event.request] = PRICE
            case e.Withdrawn():
                self._count(book, book.calls[event.call].step, -1)
            case e.RunEnded() if event.error and event.error.code == "budget_exceeded":
                said = re.match(r"The run .*? used (\S+) usd", event.error.message)
                self.require(not said or abs(float(said[1]) - book.usd) < _SLACK, f"{event.error} is wrong")
        for unit, most in self.limits.get(book.trace_id, {}).items():
            self.require(counts[unit] <= most, f"the family of {book.run_id} has passed its {most} {unit}")

    def _count(self, book, step, sign):
        """A step that a revision redefines counts once here, and again for the product."""
        if not step.startswith("undo:"):
            before = self._attempts[book.run_id, step]
            self._attempts[book.run_id, step] += sign
            self.counts[book.trace_id].update(calls=sign, steps=bool(before + sign) - bool(before))

    def on_start(self, book):
        if self.shared:
            self._check_shared()
        if (most := self.limits.get(book.trace_id, {}).get("usd")) is None:
            return
        family = self._family(book)
        # Nothing is reserved for an undo, nor for a call that its run has stopped waiting for.
        calls = {
            name
            for each in family
            for name, call in each.calls.items()
            if call.effect != "read" and not call.step.startswith("undo:") and name not in each.abandoned
        }
        spent = PRICE * len(calls & {start.call for start in self.referee.ledger.starts})
        under_way = PRICE * max(each.most_open for each in family)
        self.require(
            spent <= most + under_way + _SLACK, f"{book.name}'s family spends {spent:g} of {most} usd"
        )

    def at_rest(self, book):
        self.require(not book.demands, f"{book.run_id} waits for budget that nobody is using")
        family = self._family(book)
        if book.trace_id in self.limits and book.name == book.run_id and not any(b.deleted for b in family):
            true = sum(self.reported[call] for each in family for call in each.calls)
            self.require(abs(true - book.usd) < _SLACK, f"{book.name} counts {book.usd:g} of {true:g} usd")
