"""Plays the bus, the executors and the planners for a run and its children, on a virtual clock."""

import heapq
import itertools
from collections.abc import Awaitable, Callable, Mapping
from contextlib import ExitStack
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from planbus.app.context import CallScope
from planbus.executor.invocation import Invocation, failed, refusal
from planbus.hosting.app import App
from planbus.models.blanks import Blanks
from planbus.planner.consultation import consult, planner_pool_specs
from planbus.planner.fills import Filler, blanks_of, fill, filler_of
from planbus.policy.grant import Grant
from planbus.policy.key_acl import KeyAcl, author_of
from planbus.policy.policy import Policy
from planbus.router.core.commands import Send, SendToRun, SetTimer, Watch, Withdraw
from planbus.runs.progress import Progress
from planbus.telemetry.logs import LogContext, call_log_context, log_context
from planbus.testing.contexts import MemoryHost
from planbus.testing.harness import CoreHarness, over_the_wire
from planbus.testing.runtime import AppRuntime, timed_out
from planbus.testing.stubs import Fault, Stubs, TimedOut, held_to_schema
from planbus.world.relay import run_blocking
from planbus_schemas import messages as m
from planbus_schemas.codes import Code, RunStatus
from planbus_schemas.tools import FILL, name_in

# At one instant, the router hears all that there is before the next call starts.
_MESSAGE, _WORK, _TIMER = range(3)


@dataclass(frozen=True)
class RecordedCall:
    """A call that reached its tool or its stub, `at` virtual seconds into the run."""

    step: str
    tool: str
    args: dict[str, Any]
    attempt: int
    idempotency_key: str
    at: float


def _with_own_tools(app: App) -> App:
    """Each simulation starts the app's MCP servers, and one that waits may be open beside the next."""
    if app._servers:
        app = copy(app)
        app._tools = dict(app._tools)
    return app


T = TypeVar("T")


async def _serving(request: LogContext, work: Awaitable[T]) -> T:
    """As a service does, so that errors, logs and prompts lack the same secrets."""
    with log_context(request):
        return await work


class SimulatedWorkers:
    """The first of `apps` is the run's own, which `grant` binds."""

    def __init__(
        self,
        apps: Mapping[str, App],
        policy: Policy,
        grant: Grant | None,
        stubs: Stubs | Mapping[str, Any],
        fills: Filler | None,
    ) -> None:
        apps = {name: _with_own_tools(app) for name, app in apps.items()}
        self._home, self._apps, self._grant = next(iter(apps)), apps, grant
        self._fillers = {name: fills or filler_of(app) for name, app in apps.items()}
        self.stages: dict[str, AppRuntime] = {}
        with ExitStack() as unless_ready:
            # First, since the tools of MCP servers are known only once those have started.
            for name, app in apps.items():
                self.stages[name] = AppRuntime(app)
                unless_ready.callback(self.stages[name].close)
            self._stubs = stubs if isinstance(stubs, Stubs) else Stubs(apps[self._home], stubs, apps.values())
            self.bench = self._bench(policy)
            unless_ready.pop_all()
        self.calls: list[RecordedCall] = []
        self._agenda: list[tuple[float, int, int, CoreHarness, Callable[[], None]]] = []
        self._order = itertools.count()
        self._queued: set[str] = set()
        self._next_turn: dict[str, float] = {}
        self._hosts: dict[str, MemoryHost] = {}
        self._progress: dict[str, Progress] = {}
        # How much of the world's log the router has been told of.
        self._fed = 0

    def _bench(self, policy: Policy) -> CoreHarness:
        specs = [tool.spec for app in self._apps.values() for tool in app._tools.values()]
        own, grant = [spec for spec in specs if spec.app == self._home], self._grant
        #: What a router or an executor would log of the policy and the grant.
        self.warnings = policy.inspect(specs)
        if grant:
            self.warnings += grant.inspect(own)
        for name, app in self._apps.items():
            specs += planner_pool_specs(app, [*app._consultants(), *[FILL] * bool(self._fillers[name])])
        bench = CoreHarness(specs, policy)
        bench.environment.refused = {spec.pool for spec in own if grant and not grant.covers(spec)}
        for app in self._apps.values():
            for declaration in app._declarations.values():
                run_blocking(bench.fact_store.declare(declaration))
        return bench

    def tell(self, bench: CoreHarness, sender: str, payload: m.Inbound, after: float = 0.0) -> None:
        self._plan(bench, bench.now + after, _MESSAGE, partial(self._deliver, bench, sender, payload))

    def play(self, until: float) -> None:
        """Go on to that time, and from there until the run ends or only a person can move it."""
        run = self.bench.run
        while self._feed() or self._agenda:
            at, rank, _, bench, act = self._agenda[0]
            if at > bench.now and (run.end or (run.status is RunStatus.WAITING and at > until)):
                break
            heapq.heappop(self._agenda)
            if rank != _TIMER or at == bench.run.timer_at:
                bench.move_to(at)
                act()
        if not run.end:
            self.bench.move_to(until)

    def _feed(self) -> bool:
        """Tell each run of the writes to keys that it watches. True if there were any."""
        log, told = self.bench.fact_store.log, False
        written, self._fed = [fact.key for fact in log[self._fed :]], len(log)
        for bench in self.bench.runs.values() if written else ():
            if keys := [key for key in written if key in bench.run.watchers]:
                self.tell(bench, "router", m.Look(keys=keys))
                told = True
        return told

    def _plan(self, bench: CoreHarness, at: float, rank: int, act: Callable[[], None]) -> None:
        heapq.heappush(self._agenda, (at, rank, next(self._order), bench, act))

    def _deliver(self, bench: CoreHarness, sender: str, payload: m.Inbound) -> None:
        for command in bench.deliver([(sender, payload)])[1]:
            if isinstance(command, Send):
                self._enqueue(bench, command.pool, over_the_wire(command.request))
            elif isinstance(command, SendToRun):
                self.tell(bench.for_run(command.run_id), "router", command.payload)
            elif isinstance(command, SetTimer):
                tick = partial(self._deliver, bench, "router", m.Tick(at=command.at))
                self._plan(bench, command.at, _TIMER, tick)
            elif isinstance(command, Watch):
                self.tell(bench, "router", m.Look(keys=command.keys))
            elif isinstance(command, Withdraw):
                report = m.Withdrawal()
                for _, call in command.calls:
                    (report.withdrawn if call in self._queued else report.started).append(call)
                    self._queued.discard(call)
                self.tell(bench, "router", report)

    def _enqueue(self, bench: CoreHarness, pool: str, request: m.Call | m.Consult) -> None:
        at = bench.now
        if isinstance(request, m.Consult):
            self._plan(bench, at, _WORK, partial(self._consult, bench, pool, request.id))
            return
        if request.rate is not None:
            at = max(at, self._next_turn.get(pool, at))
            self._next_turn[pool] = at + 1 / request.rate
        self._queued.add(request.id)
        self._plan(bench, at, _WORK, partial(self._execute, bench, pool, request))

    def _consult(self, bench: CoreHarness, pool: str, request: str) -> None:
        run, pools, stage = bench.run, bench.environment.pools, self.stages[bench.run.app]
        progress = self._progress.setdefault(run.id, Progress())
        at = LogContext("planner", run.id, run.trace_id, None, bench.mask)
        if run.consult and run.consult.request == request:
            work = consult(self._apps[run.app], run, pools, bench.fact_store, stage.call, progress)
            self.tell(bench, pool, stage.wait_for(_serving(at, work)))
        elif isinstance(blanks := blanks_of(run, request, pools, progress), Blanks):
            filling = fill(
                self._fillers[run.app], request, blanks, run.fills[request].event.model, stage.call
            )
            self.tell(bench, pool, stage.wait_for(_serving(at, filling)))

    def _execute(self, bench: CoreHarness, pool: str, call: m.Call) -> None:
        if call.id not in self._queued:
            return
        self._queued.remove(call.id)
        name = pool.partition(":")[0]
        app, stage, grant = self._apps[name], self.stages[name], self._grant if name == self._home else None
        tool, run = app._tools[call.tool], bench.run
        author = author_of(pool, run.id, run.trace_id, call, app._settlers)
        keys = grant.keys if grant else KeyAcl()
        host = self._hosts.setdefault(call.idempotency_key, MemoryHost(bench.fact_store, keys, author))
        if refused := refusal(tool, call, grant):
            self.tell(bench, pool, refused)
            return
        host.attempt, host.cleared, host.author = call.attempt, call.cleared, author
        scope = CallScope(host, call.idempotency_key, call.principal, stage.deps, call.answers)
        scope.work = call_log_context(run.id, run.trace_id, call, tool.spec.args)
        invocation = Invocation(tool, call, scope)
        if not call.settle:
            known_as = name_in(self._home, pool)
            made = RecordedCall(call.step, known_as, call.args, call.attempt, call.idempotency_key, bench.now)
            self.calls.append(made)
            if isinstance(stub := self._stubs.take(tool), Fault):
                self._suffer(bench, stage, invocation, stub)
                return
            invocation.function = stub
        result = stage.wait_for(_serving(scope.work, stage.invoke(invocation)))
        self.tell(bench, pool, held_to_schema(invocation, result))

    def _suffer(self, bench: CoreHarness, stage: AppRuntime, invocation: Invocation, fault: Fault) -> None:
        pool = invocation.tool.spec.pool
        if fault.took_effect:
            stage.wait_for(stage.invoke(invocation))
        if isinstance(fault, TimedOut):
            self.tell(bench, pool, timed_out(invocation), after=invocation.tool.timeout)
        else:
            message = "the executor that had the call died or lost its connection"
            self.tell(bench, pool, failed(invocation.call, Code.LOST, message, "maybe"))
