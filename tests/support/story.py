"""Drives the router's core by hand: chosen messages, in a chosen order, at chosen times."""

import dataclasses
from contextlib import contextmanager

import msgspec

from planbus.plans.parse import plan_data
from planbus.policy.policy import Policy
from planbus.router.core.commands import Send, Withdraw
from planbus.runs.apply import apply
from planbus.runs.state import Run
from planbus.runs.views import report_of, state_of
from planbus.testing.harness import CoreHarness, over_the_wire
from planbus_schemas import events as e
from planbus_schemas import messages as m
from planbus_schemas.codes import Code
from planbus_schemas.intents import Propose
from planbus_schemas.outcomes import Failure
from planbus_schemas.tools import CHECK, FILL, PLANNER, ToolSpec

_ANY = {"type": "object"}
TOOLS = [
    ToolSpec(name="read", args=_ANY, effect="read", idempotent=True),
    ToolSpec(name="cache", args=_ANY, effect="read", idempotent=True),
    ToolSpec(name="put", args=_ANY, effect="write", idempotent=True),
    ToolSpec(name="write", args=_ANY, effect="write"),
    ToolSpec(name="erase", args=_ANY, effect="write"),
    ToolSpec(name="charge", args=_ANY, effect="write", settles=True),
    ToolSpec(name="send", args=_ANY, effect="irreversible"),
    ToolSpec(name="commit", args=_ANY, effect="write", requires=["read"]),
]
_EVENTS = msgspec.json.Decoder(list[e.Event])


def step(id, tool="read", args=None, **fields):
    return {"id": id, "tool": tool, "args": args or {}, **fields}


def plan(*steps, answer=None):
    return {"steps": list(steps), "answer": answer}


def snapshot(run):
    """All of a run's state as plain data, with each dataclass numbered by where it is first met."""
    numbers, waiting = {}, []

    def plain(value):
        if dataclasses.is_dataclass(value):
            if id(value) not in numbers:
                numbers[id(value)] = len(numbers)
                waiting.append(value)
            return f"#{numbers[id(value)]}"
        if isinstance(value, dict):
            return [(plain(key), plain(part)) for key, part in value.items()]
        return [plain(part) for part in value] if isinstance(value, list | tuple) else value

    plain(run)
    return [
        {f.name: plain(getattr(each, f.name)) for f in dataclasses.fields(each)}
        | {"members": plain(dict(each) if isinstance(each, dict) else None)}
        for each in waiting
    ]


class Replayed(CoreHarness):
    """Beside the live run, keeps one that knows only the events, as the log would hand them back."""

    def __init__(self, policy=None, *, planner=False, checks=False, fills=False):
        roles = [ToolSpec(name=name) for name in [PLANNER] * planner + [CHECK] * checks + [FILL] * fills]
        super().__init__([*TOOLS, *roles], Policy.parse(policy or {}))

    def _begin(self, run_id, transcript):
        super()._begin(run_id, transcript)
        self.replayed = Run(run_id)

    def deliver(self, messages):
        decision, commands = super().deliver(messages)
        self.replay(decision)
        return decision, commands

    def replay(self, decision):
        self.replayed.trace_id = self.run.trace_id
        for event in _EVENTS.decode(msgspec.json.encode(decision.events)):
            apply(self.replayed, event, decision.at)

    def assert_replays(self):
        assert report_of(self.replayed) == report_of(self.run)
        assert snapshot(self.replayed) == snapshot(self.run)


class Story:
    """Each method is one message, and returns the events that it led to. Replay is checked every turn."""

    def __init__(
        self,
        *steps,
        answer=None,
        planner=False,
        checks=False,
        fills=False,
        policy=None,
        begin=True,
        bench=None,
        **submission,
    ):
        self.bench = bench or Replayed(policy, planner=planner, checks=checks, fills=fills)
        self.run, self.environment = self.bench.run, self.bench.environment
        self.events, self.commands = [], []
        #: Every call that was sent, with its pool, oldest first.
        self.sent = []
        self.consult = None
        self._withdrawing = []
        self._batch = None
        given = {"plan": plan(*steps, answer=answer)} if steps else {"goal": "a goal"}
        self.submission = m.Submit(**given | submission)
        if begin:
            self.submit()

    def receive(self, sender, payload):
        if self._batch is not None:
            return self._batch.append((sender, payload))
        return self._turn([(sender, payload)])

    @contextmanager
    def at_once(self):
        """The router finds all these messages waiting, and reads them in one turn."""
        self._batch = batch = []
        yield
        self._batch = None
        self._turn(batch)

    def _turn(self, messages):
        decision, commands = self.bench.deliver(messages)
        self.bench.assert_replays()
        self.events += decision.events
        self.commands += commands
        for command in commands:
            if isinstance(command, Send) and isinstance(command.request, m.Call):
                self.sent.append((command.pool, over_the_wire(command.request)))
            elif isinstance(command, Send):
                self.consult = command
            elif isinstance(command, Withdraw):
                self._withdrawing += [sent.call.call for sent in command.calls]
        return decision.events

    def fork(self, *steps, answer=None, before=None, version=None, **submission):
        """The story of a fork of this run. With `steps`, its plan is edited."""
        given = {
            "goal": self.submission.goal,
            "input": self.submission.input,
            "plan": plan(*steps, answer=answer) if steps else None,
        }
        bench = self.bench.for_run(f"fork{len(self.bench.runs)}")
        return Story(bench=bench, fork=m.Fork(self.run.id, before, version), **given | submission)

    def redeploy(self, tool, **changes):
        pools, pool = self.environment.pools, f"default:{tool}"
        pools[pool] = msgspec.structs.replace(pools[pool], **changes)

    # What the run looks like.

    @property
    def report(self):
        return report_of(self.run)

    @property
    def state(self):
        return state_of(self.run, self.environment.pools)

    @property
    def transcript(self):
        return "\n".join(self.bench.transcript.lines)

    @property
    def statuses(self):
        return {key: each.status for key, each in self.report.steps.items()}

    @property
    def in_flight(self):
        """The steps whose calls are queued or running."""
        return [flight.task.key for flight in self.run.calls.in_flight.values()]

    @property
    def asking(self):
        return [(question.kind, question.step) for question in self.run.questions.values()]

    @property
    def consulting(self):
        """Why the planner is being consulted, if it is."""
        return self.state.reason if self.run.planning.consult and not self.run.planning.proposal else None

    @property
    def ending(self):
        """The status, with the answer or the error's code."""
        report = self.report
        return report.status, report.error.code if report.error else report.answer

    def calls(self, key):
        return [call for _, call in self.sent if call.step == key]

    def call(self, key):
        return self.calls(key)[-1]

    def question(self, key=None):
        return next(question for question in self.run.questions.values() if question.step == key)

    def all(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    def last(self, kind):
        return self.all(kind)[-1]

    # Executors. `call` is a step, for its latest call, or a call.

    def _report(self, call, kind, **fields):
        call = self.call(call) if isinstance(call, str) else call
        pool = next(pool for pool, each in self.sent if each is call)
        return self.receive(pool, kind(call=call.id, **fields))

    def returns(self, call, value=None, **fields):
        return self._report(call, m.Returned, value=value, **fields)

    def fails(self, call, code=Code.TOOL_ERROR, took_effect="no", **fields):
        return self._report(
            call, m.Failed, failure=Failure(code, "it broke"), took_effect=took_effect, **fields
        )

    def is_lost(self, call):
        return self.fails(call, Code.LOST, "maybe")

    def times_out(self, call, took_effect="maybe"):
        return self.fails(call, Code.TIMEOUT, took_effect)

    def asks(self, call, text="which?", schema=None):
        return self._report(call, m.Clarify, text=text, schema=schema)

    def withdrawals_finish(self, started=()):
        """The router wins the claim of each call that it is withdrawing, but for the `started` steps'."""
        lost = [self.call(key).id for key in started]
        won, self._withdrawing = [call for call in self._withdrawing if call not in lost], []
        assert won or lost, "nothing is being withdrawn"
        return self.receive("router", m.Withdrawal(withdrawn=won, started=lost))

    # The planner and the checks.

    def _planner_reply(self, kind, **fields):
        return self.receive(self.consult.pool, kind(request=self.consult.request.id, **fields))

    def decides(self, intent, **fields):
        return self._planner_reply(m.Decided, intent=intent, **fields)

    def plans(self, *steps, answer=None):
        return self.decides(Propose(plan_data(plan(*steps, answer=answer))))

    def checks(self, *objections):
        return self._planner_reply(m.Checked, objections=list(objections))

    def planner_raises(self):
        return self._planner_reply(m.Stumbled, message="it raised")

    # People. `question` is a step, None for the run's own, or a question.

    def _id(self, question):
        return (self.question(question) if isinstance(question, str | None) else question).id

    def submit(self):
        return self.receive("client", self.submission)

    def approve(self, question=None):
        return self.receive("client", m.Verdict(question=self._id(question), approved=True, by="ann"))

    def deny(self, question=None):
        return self.receive("client", m.Verdict(question=self._id(question), approved=False, by="ann"))

    def answer(self, question, value):
        return self.receive("client", m.Reply(question=self._id(question), value=value, by="ann"))

    def cancel(self):
        return self.receive("client", m.Cancel(by="ann"))

    def wait(self, seconds):
        """Only the run's own timer wakes the router."""
        until = self.bench.now + seconds
        while (at := self.run.timer_at) is not None and at <= until:
            self.bench.move_to(at)
            if not self.receive("router", m.Tick(at=at)):
                break
        self.bench.move_to(until)
