"""Holds what the server stored, and what clients were told, to the ledger. Numbers name invariants."""

from itertools import pairwise

import msgspec

from planbus_schemas import events as e
from simulator.books import Book
from simulator.fleet import MAX_SKEW
from simulator.scripts import COPY, ECHO, MAX_ATTEMPTS, MAX_REPLANS, POISON
from simulator.spending import Spending
from simulator.tools import COMMAND, DENIED_USD, GRANTED_USD, PAIR, TALLIES

_BYTES_AN_EVENT = 1000
_DEFAULT_ARGS = {"seconds": 0, "flaw": "", "usd": 0}
_decode_record = msgspec.json.Decoder(e.Record).decode


def _tag(book, step):
    return f"{book.name}/{step.removesuffix(COPY)}"


class Referee:
    def __init__(self, kernel, ledger, fail):
        self.kernel, self.ledger, self.fail = kernel, ledger, fail
        self.books = {}
        self.on_look = lambda key: None
        self.troubled = lambda: True
        self.private_run = self.chats = self.triggers = self.wakeups = None
        self.moved_at = 0.0
        self._claimed_at = {}
        self._never_to_start = set()
        self._reported = []
        self.spending = Spending(self)

    def require(self, holds, invariant, text):
        if not holds:
            self.fail(invariant, text)

    def book(self, run_id):
        return self.books.get(run_id) or Book(run_id)

    def _book_of(self, start):
        return next((book for book in self.books.values() if start.call in book.calls), None)

    def on_stored(self, message):
        self.triggers.on_stored(message)
        self.wakeups.on_stored(message)
        words = message.subject.split(".")
        if words[2] == "log":
            self._on_record(_decode_record(message.data), message)
        elif words[2:4] == ["claim", "call"]:
            self._claimed_at.setdefault(words[-1], self.kernel.now)
            if msgspec.json.decode(message.data).get("state") == "withdrawn":
                self._never_to_start.add(words[-1])
        elif words[2:4] == ["claim", "usage"]:
            self.spending.on_entry(message)
        elif words[2] == "part" and words[4] == "result":
            self._reported.append(msgspec.json.decode(message.data)["payload"])
            self.spending.on_result(self._reported[-1])

    def on_finished(self, message):
        """An acknowledged message is gone for good."""
        words = message.subject.split(".")
        if words[2] == "part" and words[4] in ("submit", "cancel"):
            book = self.book(msgspec.json.decode(message.data)["run_id"])
            heard = book.name if words[4] == "submit" else book.stop or book.end
            self.require(heard, 2, f"a {words[4]} of {book.run_id} was acknowledged, and is not in its log")

    def _on_record(self, record, message):
        book = self.books.setdefault(record.run_id, Book(record.run_id))
        self.ledger.note("log", (message.seq, record))
        book.trace_id, book.bytes = record.trace_id, book.bytes + len(message.data)
        ahead = record.at - self.kernel.wall_clock()
        self.require(ahead <= MAX_SKEW + 1e-3, "clock", f"{book.run_id} is {ahead:.1f} s ahead of time")
        for event in record.events:
            self._on_event(book, event)
            self.chats.on_event(book, event)
            self.triggers.on_event(book, event)
            self.wakeups.on_event(book, event)
            self.spending.on_event(book, event)
            book.add(event, self.kernel.now)
            if not isinstance(event, e.TimerSet | e.ChildrenSought):
                self.moved_at = self.kernel.now
        self.require(book.bytes <= book.events * _BYTES_AN_EVENT + 4000, 11, "the log outgrows its events")

    def _on_event(self, book, event):
        require, run = self.require, book.run_id
        require(isinstance(event, e.RunStarted) != bool(book.name), 4, f"{run} has no single start")
        require(not book.deleted, 4, f"{run} goes on after its deletion")
        match event:
            case e.PlanAccepted():
                require(event.version == book.version + 1, 4, f"{run} has version {event.version} twice")
                require(POISON not in [step.id for step in event.steps], 1, f"{run} took a bad plan")
                require(
                    event.version <= MAX_REPLANS + 1 + book.messages, 11, f"{run} replans beyond its limit"
                )
                for step in event.steps:
                    known = step.id.endswith(COPY) and "${" not in step.args["tag"]
                    repeats = (
                        known and step.args["take"] == book.steps[step.id.removesuffix(COPY)].args["take"]
                    )
                    require(step.again or not repeats, "repeat", f"{run} accepts {step.id} without `again`")
            case e.FellBack() | e.StepFailed() | e.StepCancelled():
                self._check_doubt(book, event.step)
            case e.Dispatched():
                self._on_dispatch(book, event)
            case e.Withdrawn():
                began = [s for s in self.ledger.starts if s.call == event.call and s.effect != "read"]
                require(not began, 3, f"the log says that {event.call} never started, and it did")
            case e.FoundStarted():
                require(
                    event.call not in self._never_to_start, "withdrawal", f"{run} awaits a withdrawn call"
                )
            case e.OutcomeUnknown() if event.failure.code == "lost":
                require(self.troubled(), "alarm", f"{event.step} of {run} is lost, and only a lease lapsed")
            case e.Retrying() if "the word of" not in event.rule:
                require(book.retries[event.step] + 1 < MAX_ATTEMPTS, 11, f"{event.step} is tried too often")
            case e.StepSucceeded():
                require(event.step not in book.succeeded, 4, f"{event.step} of {run} succeeds twice")
                require(self._earned(book, event), 9, f"nobody gave {event.step} of {run} its result")
            case e.QuestionClosed():
                require(event.question in book.questions, 4, f"{run} closes a question that is not open")
            case e.Looking():
                for key in event.keys:
                    self.on_look(key)
            case e.RunEnded():
                require(not book.end, 4, f"{run} ends twice")
                self._on_end(book, event)

    def _on_dispatch(self, book, call):
        require, what = self.require, f"{call.step} of {book.run_id}"
        require(call.call not in book.calls, 4, f"the call {call.call} is in the log twice")
        require(call.step not in book.succeeded, 7, f"{what} had succeeded, and is dispatched again")
        if call.executor:
            self._claimed_at[call.call] = self.kernel.now
        if call.settle:
            return
        require(call.effect == "read" or not book.reconsidering, 7, f"{what} is dispatched during planning")
        denied = call.pool.endswith(":pay") and book.steps[call.step].args["usd"] >= DENIED_USD
        require(not denied, "policy", f"{what} is dispatched, and the policy denies it")
        doubtful = call.pool.endswith(":pay") and "team" in book.principal
        require(not doubtful, "policy", f"{what} is dispatched, and a rule about it cannot be evaluated")
        blocked = call.pool in book.unsettled.values() and not book.stop
        require(not blocked, "doubt", f"{what} is dispatched while an outcome of its tool is unknown")
        for key in book.steps[call.step].assumes if call.step in book.steps else ():
            closed_at = self.ledger.closed.get(key, self.kernel.now)
            require(closed_at >= book.looked_at.get(call.step, self.kernel.now), "assumes", f"{what} goes on")

    def _check_doubt(self, book, step):
        for start in self.ledger.starts:
            if book.unaccounted.get(start.call) == step and start.tool != "once":
                acts = start.took_effect or start in self.ledger.at_work()
                self.require(
                    not acts, "doubt", f"{step} of {book.run_id} is passed over, and {start.call} acts"
                )

    def _earned(self, book, event):
        if self.wakeups.is_open(book.run_id, event.step):
            # Its value is held to the world's history there.
            return True
        if event.step == ECHO:
            return event.value == book.steps[ECHO].args["text"]
        if children := [call.child for call in book.calls.values() if call.step == event.step and call.child]:
            end = self.book(children[-1]).end
            return end and end.status == "succeeded" and end.answer == event.value
        own = [s for s in self.ledger.starts if s.tag == _tag(book, event.step) and s.took_effect]
        return own and (event.value in self.ledger.vouched or event.value in [s.receipt for s in own])

    def _on_end(self, book, end):
        self.require(not (end.error and end.error.code == "internal"), 2, f"the core crashed: {end.error}")
        for step in book.steps.values():
            keys = [f"{step.id}[{item}]" for item in step.for_each] if step.for_each else [step.id]
            done, what = all(key in book.succeeded for key in keys), f"{step.id} of {book.run_id}"
            if end.status == "succeeded":
                self.require(done or step.optional, 9, f"the run succeeds without {what}")
            elif done and step.undo and "undo" not in end.error.message.lower():
                self.require(f"undo:{step.id}" in book.succeeded, "undo", f"{what} was not undone")

    def on_start(self, start):
        require, ledger, book = self.require, self.ledger, self._book_of(start)
        what = f"{start.tool} began for {start.work}"
        if book is None:
            return self.fail(1, f"{what}, and no stored record dispatches its call")
        call = book.calls[start.call]
        require(start.tag == _tag(book, call.step), 1, f"{what}, and the log has its call as {call.step}")
        if not start.idempotent:
            # A fallback does the same work again, with whichever tool.
            earlier = [each for each in ledger.of(start.work)[:-1] if not each.idempotent]
            in_doubt = sum(each.end != "nothing happened" for each in earlier)
            if call.step.endswith(COPY) and any(book.calls[s.call].step != call.step for s in earlier):
                require(book.steps[call.step].again, "repeat", f"{what}, which an earlier version had done")
                in_doubt -= 1
            require(in_doubt <= ledger.releases[start.work], 3, f"{what} again, with nobody's word for it")
        if start.tool == "once":
            return
        self.spending.on_start(book)
        usd = start.args["usd"]
        require(usd <= GRANTED_USD[start.process.name], 5, f"{what} with {usd} usd, beyond its grant")
        is_private = book.name.split("-")[:2] == (self.private_run or "").split("-")
        require(is_private == (start.process.name == COMMAND), "private", f"{what} in {start.process.name}")
        if start.effect == "irreversible":
            approved = [(tool, _DEFAULT_ARGS | args) for tool, args in ledger.approvals]
            require((start.tool, start.args) in approved, 6, f"{what}, which nobody approved")
        require(self.kernel.wall_clock() <= call.not_after + 1e-3, 11, f"{what} after its call's not_after")
        if start.effect != "read":
            require(start.call not in book.withdrawn, 7, f"{what}, though its call was withdrawn")
            claimed_at = self._claimed_at.get(start.call, self.kernel.now)
            self.chats.on_claimed_start(book, call.step, claimed_at)
            in_time = book.consulted_at is None or claimed_at < book.consulted_at
            require(in_time, 7, f"{what} while the planner was reconsidering")

    def at_rest(self):
        """Nothing is on its way: whatever is missing now will never come."""
        self.wakeups.at_rest()
        for start in self.ledger.starts:
            book = self._book_of(start)
            if start.idempotent or start.tool == "once" or not start.took_effect or book.deleted:
                continue
            what = f"{start.tool} for {start.work}"
            reporting = {each["call"] for each in self._reported if each.get("value") == start.receipt}
            if reporting - book.given_up or (start.end == "returned" and start.process.alive):
                self.require(start.receipt in book.recorded, 3, f"the result of {what} was never recorded")
            known = start.receipt in book.recorded or book.calls[start.call].step in book.doubted
            self.require(known, 3, f"{what} took effect, and the log does not even say that it may have")
        self.spending.all_at_rest()
        for book in self.books.values():
            self.spending.at_rest(book)
            for step in set(book.unaccounted.values()) if book.end and not book.deleted else ():
                self._check_doubt(book, step)
            for question in book.questions.values():
                step = question.kind == "approval" and not question.child and book.steps.get(question.step)
                broken = step and self.ledger.closed.keys() & step.assumes.keys()
                self.require(
                    not broken, "assumes", f"{question.step} of {book.run_id} never heard of {broken}"
                )

    def at_the_end(self, reports, versions):
        """`reports` and `versions` are what a client reads of each run and each key."""
        for name, outcome in self.ledger.outcomes.items():
            end = self.book(name).end
            for told in filter(None, (outcome, reports.get(name))):
                same = end and (told.status, told.answer, told.error) == (end.status, end.answer, end.error)
                self.require(same, 4, f"a client was told that {name} {told.status}, unlike its log")
        tallied = [token for key in TALLIES for fact in versions[key][-1:] for token in fact.value]
        self.require(len(set(tallied)) == len(tallied), 10, f"a write was applied twice: {tallied}")
        self.require(self.ledger.confirmed <= set(tallied), 10, f"a write was lost: {tallied}")
        for key in TALLIES:
            for before, fact in pairwise(versions[key]):
                self.require(fact.value[:-1] == before.value, 10, f"version {fact.version} of {key} lost one")
            for fact in versions[key]:
                self._check_author(fact, fact.value[-1])
        left, right = ([fact.value for fact in versions[key]] for key in PAIR)
        self.require(left == right and len(set(left)) == len(left), 10, f"a batch is torn or doubled: {left}")

    def _check_author(self, fact, token):
        author, name = self.ledger.writes[token]
        book = self.book(fact.run_id)
        trace_id = self.ledger.accepted["-".join(name.split("-")[:2])] if name else fact.trace_id
        signed = (fact.author, book.name, fact.trace_id) == (author, name, trace_id) and trace_id
        self.require(signed, 10, f"the write of {token} is signed {fact.author}, in trace {fact.trace_id}")
