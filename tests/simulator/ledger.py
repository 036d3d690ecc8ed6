"""What truly happened, as the tools and the person wrote it down. No fault touches it."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any


@dataclass(eq=False)
class Start:
    """One entry into a tool's function, or into the function of its `once`."""

    process: Any
    tool: str
    args: dict
    effect: str
    idempotent: bool
    call: str
    receipt: str
    took_effect: bool = False
    #: "returned", "nothing happened" or "broke off".
    end: str | None = None

    @property
    def tag(self):
        return self.args["tag"]

    @property
    def work(self):
        """What the plan asked for, whichever tool and attempt does it."""
        return work_of(self.args)


def work_of(args):
    return f"{args['tag']}@{args['take']}"


@dataclass
class Ledger:
    note: Any
    watchers: list = field(default_factory=list)
    starts: list = field(default_factory=list)
    #: Each tool with the arguments that the person saw and approved.
    approvals: list = field(default_factory=list)
    #: By work, how often the person or the tool's `settle` said that it had not happened.
    releases: Counter = field(default_factory=Counter)
    #: The results that the person vouched for.
    vouched: set = field(default_factory=set)
    #: By the token that a write adds to the world, its author and its run.
    writes: dict = field(default_factory=dict)
    confirmed: set = field(default_factory=set)
    #: When each key that a step assumes was known to be closed.
    closed: dict = field(default_factory=dict)
    #: By run, the trace that its submitter was told of, and the outcome.
    accepted: dict = field(default_factory=dict)
    outcomes: dict = field(default_factory=dict)

    def begin(self, process, tool, args, effect, idempotent, call):
        receipt = f"receipt {len(self.starts)} of {args['tag']}"
        self.starts.append(start := Start(process, tool, args, effect, idempotent, call, receipt))
        self.note(process.name, f"begins {tool} for {start.work}, as call {call}")
        for watcher in self.watchers:
            watcher(start)
        return start

    def finish(self, start, end):
        start.end = end
        self.note(start.process.name, f"ends {start.tool} for {start.work}: {end}")

    def of(self, work, tool=None):
        return [each for each in self.starts if each.work == work and tool in (None, each.tool)]

    def at_work(self):
        return [each for each in self.starts if each.end is None and each.process.alive]
