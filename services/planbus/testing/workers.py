"""Simulates the bus, the executors and the planners for a run and its children, on a virtual clock."""

import heapq
import itertools
import weakref
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from planbus.app.context import CallScope
from planbus.app.definition import AppDefinition
from planbus.executor.invocation import Invocation, failed, refusal
from planbus.models.blanks import Blanks
from planbus.models.prompt_steps import PromptCall
from planbus.planner.consultation import consult, planner_pool_specs
from planbus.planner.fills import Filler, answer, filler_of, job_of
from planbus.policy.grant import Grant
from planbus.policy.key_acl import KeyAcl, author_of
from planbus.policy.policy import Policy
from planbus.router.core.commands import Send, SendToRun, SetTimer, Watch, Withdraw
from planbus.runs.progress import Progress
from planbus.telemetry.logs import LogContext, call_log_context, log_context
from planbus.testing.contexts import MemoryBackend
from planbus.testing.harness import CoreHarness, over_the_wire
from planbus.testing.runtime import AppRuntime, timed_out
from planbus.testing.stubs import InjectedFault, Stubs, TimedOut, validate_stub_result
from planbus.world.relay import run_blocking
from planbus_schemas import messages as m
from planbus_schemas.codes import Code, RunStatus
from planbus_schemas.errors import BadInput
from planbus_schemas.tools import FILL, name_in

# The order of actions at one instant: the router receives every message before the next call starts.
_MESSAGE, _WORK, TIMER = range(3)

T = TypeVar("T")


@dataclass(frozen=True)
class RecordedCall:
    """A call that reached its tool or its stub, `at` virtual seconds into the run."""

    step: str
    tool: str
    args: dict[str, Any]
    attempt: int
    idempotency_key: str
    at: float


async def _with_log_context(context: LogContext, work: Awaitable[T]) -> T:
    """Sets the log context as a service does, so that errors, logs and prompts mask the same secrets."""
    with log_context(context):
        return await work


def _for_all(action: Callable[[AppRuntime], None], runtimes: Iterable[AppRuntime]) -> None:
    """Applies the action to every runtime, even if one app's lifespan raises."""
    with ExitStack() as stack:
        for runtime in runtimes:
            stack.callback(action, runtime)


class SimulatedWorkers:
    """The first of `apps` is the run's own, and `grant` applies only to that one."""

    def __init__(
        self,
        apps: Sequence[AppDefinition],
        policy: Policy,
        grant: Grant | None,
        stubs: Stubs | Mapping[str, Any],
        fills: Filler | None,
    ) -> None:
        # MCP servers add their tools to a copy of the app, since other simulations of it may be open.
        copies = [replace(app, tools=dict(app.tools)) if app.servers else app for app in apps]
        self._main_app, self._apps, self._grant = apps[0].name, {app.name: app for app in copies}, grant
        self._fillers = {app.name: fills or filler_of(app) for app in apps}
        self._runtimes: dict[str, AppRuntime] = {}
        with ExitStack() as cleanup:
            # First, since the tools of MCP servers are known only once those have started.
            for name, app in self._apps.items():
                self._runtimes[name] = AppRuntime(app)
                cleanup.callback(self._runtimes[name].close)
            self._stubs = stubs if isinstance(stubs, Stubs) else Stubs(copies, stubs)
            self.harness = self._make_harness(policy)
            cleanup.pop_all()
        self.calls: list[RecordedCall] = []
        self._schedule: list[tuple[float, int, int, CoreHarness, Callable[[], None]]] = []
        self._order = itertools.count()
        self._queued: set[str] = set()
        self._next_start: dict[str, float] = {}
        #: By idempotency key, so that `once` values outlast attempts.
        self._backends_by_key: dict[str, MemoryBackend] = {}
        #: By run and step.
        self.backends: dict[tuple[str, str], MemoryBackend] = {}
        self._progress: dict[str, Progress] = {}
        # The last revision of the world that the runs have been notified of.
        self._notified_revision = 0

    def _make_harness(self, policy: Policy) -> CoreHarness:
        specs = [tool.spec for app in self._apps.values() for tool in app.tools.values()]
        own, grant = [spec for spec in specs if spec.app == self._main_app], self._grant
        #: The warnings that a router or an executor would log about the policy and the grant.
        self.warnings = policy.inspect(specs)
        if grant:
            self.warnings += grant.inspect(own)
        for name, app in self._apps.items():
            specs += planner_pool_specs(app, [*app.planner_pools(), *[FILL] * bool(self._fillers[name])])
        harness = CoreHarness(specs, policy)
        harness.environment.refused = {spec.pool for spec in own if grant and not grant.covers(spec)}
        for app in self._apps.values():
            for declaration in app.declarations.values():
                run_blocking(harness.fact_store.declare(declaration))
        return harness

    def close_with(self, owner: object) -> None:
        """Exits the lifespans when `owner` is collected, unless `close` comes first."""
        self._finalizer = weakref.finalize(
            owner, _for_all, AppRuntime.close_nowait, [*self._runtimes.values()]
        )

    def close(self) -> None:
        self._finalizer.detach()
        _for_all(AppRuntime.close, self._runtimes.values())

    def require_open(self) -> None:
        if not self._finalizer.alive:
            raise BadInput("This simulation is closed. Go on with it inside its `with` block.")

    def send(self, harness: CoreHarness, sender: str, payload: m.Inbound, after: float = 0.0) -> None:
        deliver = partial(self._deliver, harness, sender, payload)
        self._schedule_at(harness, harness.now + after, _MESSAGE, deliver)

    def run_until(self, until: float) -> None:
        """Advances to that time, and then until the run ends, or waits for a person or a fact."""
        run = self.harness.run
        while self._notify_watchers() or self._schedule:
            at, rank, _, harness, action = self._schedule[0]
            if at > harness.now and (run.end or (run.status is RunStatus.WAITING and at > until)):
                break
            heapq.heappop(self._schedule)
            if rank != TIMER or at == harness.run.timer_at:
                harness.move_to(at)
                action()
        if not run.end:
            self.harness.move_to(until)

    def _notify_watchers(self) -> bool:
        """Notifies each run of writes to the keys that it watches. True if there were any."""
        log, notified = self.harness.fact_store.log, False
        written, self._notified_revision = [fact.key for fact in log[self._notified_revision :]], len(log)
        for harness in self.harness.runs.values() if written else ():
            if keys := [key for key in written if harness.run.cares_about(key)]:
                self.send(harness, "router", m.Look(keys=keys))
                notified = True
        return notified

    def _schedule_at(self, harness: CoreHarness, at: float, rank: int, action: Callable[[], None]) -> None:
        heapq.heappush(self._schedule, (at, rank, next(self._order), harness, action))

    def _deliver(self, harness: CoreHarness, sender: str, payload: m.Inbound) -> None:
        # Only these commands affect the course of a simulated run.
        for command in harness.deliver([(sender, payload)])[1]:
            if isinstance(command, Send):
                self._enqueue(harness, command.pool, over_the_wire(command.request))
            elif isinstance(command, SendToRun):
                self.send(harness.for_run(command.run_id), "router", command.payload)
            elif isinstance(command, SetTimer):
                tick = partial(self._deliver, harness, "router", m.Tick(at=command.at))
                self._schedule_at(harness, command.at, TIMER, tick)
            elif isinstance(command, Watch):
                self.send(harness, "router", m.Look(keys=command.keys))
            elif isinstance(command, Withdraw):
                report = m.Withdrawal()
                for call in (sent.call.call for sent in command.calls):
                    (report.withdrawn if call in self._queued else report.started).append(call)
                    self._queued.discard(call)
                self.send(harness, "router", report)

    def _enqueue(self, harness: CoreHarness, pool: str, request: m.Call | m.Consult) -> None:
        at = harness.now
        if isinstance(request, m.Consult):
            work = partial(self._consult, harness, pool, request.id)
        else:
            self._queued.add(request.id)
            work = partial(self._execute, harness, pool, request)
        if request.rate is not None:
            at = max(at, self._next_start.get(pool, at))
            self._next_start[pool] = at + 1 / request.rate
        self._schedule_at(harness, at, _WORK, work)

    def _consult(self, harness: CoreHarness, pool: str, request: str) -> None:
        run, pools, runtime = harness.run, harness.environment.pools, self._runtimes[harness.run.app]
        progress = self._progress.setdefault(run.id, Progress())
        context = LogContext("planner", run.id, run.trace_id, None, harness.mask)
        if run.planning.consult and run.planning.consult.request == request:
            work = consult(
                self._apps[run.app],
                run,
                pools,
                harness.fact_store,
                runtime.call,
                progress,
                harness.earlier,
                earlier_runs=harness.earlier_runs,
            )
            self.send(harness, pool, runtime.wait_for(_with_log_context(context, work)))
        elif isinstance(job := job_of(run, request, pools, progress, harness.earlier), Blanks | PromptCall):
            model = run.fills[request].event.model
            filling = answer(self._fillers[run.app], request, job, model, runtime.call)
            self.send(harness, pool, runtime.wait_for(_with_log_context(context, filling)))

    def _execute(self, harness: CoreHarness, pool: str, call: m.Call) -> None:
        if call.id not in self._queued:
            return
        self._queued.remove(call.id)
        name = pool.partition(":")[0]
        app, runtime = self._apps[name], self._runtimes[name]
        grant = self._grant if name == self._main_app else None
        tool, run = app.tools[call.tool], harness.run
        author = author_of(pool, run.id, run.trace_id, call, app.rules)
        keys = grant.keys if grant else KeyAcl()
        fresh = MemoryBackend(harness.fact_store, keys, author, call.world)
        backend = self._backends_by_key.setdefault(call.idempotency_key, fresh)
        if refused := refusal(tool, call, grant):
            self.send(harness, pool, refused)
            return
        backend.attempt, backend.cleared, backend.author = call.attempt, call.cleared, author
        backend.streamed, self.backends[run.id, call.step] = "", backend
        scope = CallScope(
            backend, call.idempotency_key, call.principal, runtime.deps, call.answers, call.context
        )
        scope.attempt, scope.cleared = call.attempt, call.cleared
        scope.work = call_log_context(run.id, run.trace_id, call, tool.spec.args)
        invocation = Invocation(tool, call, scope)
        if not (call.settle or call.cancel):
            shown_as, key = name_in(self._main_app, pool), call.idempotency_key
            self.calls.append(RecordedCall(call.step, shown_as, call.args, call.attempt, key, harness.now))
            if isinstance(stub := self._stubs.take(tool), InjectedFault):
                self._inject_fault(harness, invocation, stub)
                return
            invocation.function = stub
        result = runtime.wait_for(_with_log_context(scope.work, runtime.invoke(invocation)))
        self.send(harness, pool, validate_stub_result(invocation, result))

    def _inject_fault(self, harness: CoreHarness, invocation: Invocation, fault: InjectedFault) -> None:
        pool, runtime = invocation.tool.spec.pool, self._runtimes[invocation.tool.spec.app]
        if fault.took_effect:
            runtime.wait_for(runtime.invoke(invocation))
        if isinstance(fault, TimedOut):
            self.send(harness, pool, timed_out(invocation), after=invocation.tool.timeout)
        else:
            message = "the executor that had the call died or lost its connection"
            self.send(harness, pool, failed(invocation.call, Code.LOST, message, "maybe"))
