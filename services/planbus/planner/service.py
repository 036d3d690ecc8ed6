"""A planner process. A request names a run, and the run's log gives the state."""

import asyncio
import logging
import secrets
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any

import msgspec

from planbus.adapters.planner import AgentPlanner
from planbus.app.annotations import is_async
from planbus.app.definition import AppDefinition
from planbus.app.registration import Registrar
from planbus.app.streaming import TextWriter
from planbus.app.tool import DEFAULT_TIMEOUT
from planbus.common.cost import ASKED_MODELS
from planbus.common.threads import Runner
from planbus.history.cache import RunCache
from planbus.history.reader import History
from planbus.history.secrets import SecretCollector
from planbus.history.threads import earlier_entries
from planbus.planner.consultation import call_here, consult, planner_pool_specs
from planbus.planner.fills import answer, filler_of, job_of
from planbus.plans.secrets import Mask
from planbus.policy.rates import wait_for_rate
from planbus.runs.private import visible_pools
from planbus.runs.progress import Progress
from planbus.runs.secrets import tools_for_masking
from planbus.runs.state import Run
from planbus.telemetry.logs import LOG_CONTEXT
from planbus.telemetry.spans import planner_span
from planbus_bus.bus import Bus
from planbus_bus.transport.consumer import Delivery, PullConsumer
from planbus_bus.transport.tasks import Tasks
from planbus_schemas.messages import Checked, Consult, ConsultResult, Envelope, Stumbled
from planbus_schemas.outcomes import Work
from planbus_schemas.stored import ThreadEntry
from planbus_schemas.tools import FILL, PLANNER, Presence

log = logging.getLogger("planbus.planner")

#: A model planner's default. Its requests wait for seconds, so a core serves far more than a tool's 32.
MODEL_CONCURRENCY = 256
_CACHED_RUNS = 2 * MODEL_CONCURRENCY
_CACHED_ENDED_RUNS = 4_096
_MAX_DELIVERIES = 5
_MAX_DECLINES = 20
_RECHECK_SECONDS = 5.0


class Planner:
    """Serves an app's checks and rules and, with `plans`, its planner, fills and prompts."""

    def __init__(
        self, bus: Bus, app: AppDefinition, runner: Runner, registrar: Registrar, plans: bool, slots: int
    ) -> None:
        self._bus = bus
        self._app = app
        self._runner = runner
        self._registrar = registrar
        self._slots = slots
        self._name = f"planner-{secrets.token_hex(4)}"
        self._tasks = Tasks()
        self._histories: OrderedDict[tuple[str, str], tuple[History, Progress, asyncio.Lock]] = OrderedDict()
        self._collectors: OrderedDict[str, SecretCollector] = OrderedDict()
        self._ended = RunCache[History](_CACHED_ENDED_RUNS)
        self._plans = plans
        self._filler = filler_of(app)
        self._queues: dict[str, PullConsumer] = {}
        self._presence = Presence(id=self._name, role="planner", slots=slots)

    def _pool_names(self) -> list[str]:
        return [name for name in self._app.planner_pools() if self._plans or name != PLANNER]

    def _pools(self) -> list[str]:
        return [f"{self._app.name}:{name}" for name in [*self._pool_names(), *[FILL] * self._plans]]

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        if not self._pools():
            yield
            return
        self._presence.serves = [*map(self._registrar.queue, self._pools())]
        heartbeat = self._bus.heartbeat(self._presence)
        async with AsyncExitStack() as stack:
            stack.push_async_callback(heartbeat.stop)
            await heartbeat.start()
            stack.push_async_callback(self._close)
            await self.update()
            yield
            await asyncio.gather(*(queue.pause() for queue in self._queues.values()))
            # A planner has no side effects, so a slow one is simply called again elsewhere.
            await self._tasks.wait(2)

    async def update(self) -> None:
        """Serves and registers the pools that the app has code for now. Each request looks its code up."""
        if not self._presence.serves:
            return
        self._filler = filler_of(self._app)
        for pool in [pool for pool in self._pools() if pool not in self._queues]:
            name = self._registrar.queue(pool)
            self._queues[pool] = self._bus.calls.queue(name, self._slots, partial(self._deliver, pool))
            await self._queues[pool].start()
        self._presence.serves = [*map(self._registrar.queue, self._queues)]
        # Any planner process can fill with the policy's model, but only one with its own model registers.
        names = [*[FILL] * bool(self._plans and self._filler), *self._pool_names()]
        await self._registrar.publish(self._presence, planner_pool_specs(self._app, names))

    async def _close(self) -> None:
        await self._tasks.cancel()
        await asyncio.gather(*(queue.close() for queue in self._queues.values()))

    def _deliver(self, pool: str, delivery: Delivery) -> None:
        self._tasks.spawn(delivery.nak_on_error(self._serve(pool, delivery)))

    async def _serve(self, pool: str, delivery: Delivery) -> None:
        request = await self._bus.receive(delivery, self._bus.calls.open(delivery, pool, Consult))
        if request is None:
            return
        assert isinstance(request.payload, Consult)
        filling = pool.endswith(FILL)
        if filling and await self._declines_fill(pool, delivery):
            return
        reply: ConsultResult | None
        if delivery.num_delivered > _MAX_DELIVERIES + filling * _MAX_DECLINES:
            message = "each process that took the request died or failed on it"
            reply = Stumbled(request=request.id, message=message)
        else:
            if request.payload.rate:
                await self._wait_for_rate(pool, request, request.payload.rate)
            began = time.time()
            # No reset is needed, since this task serves one request.
            ASKED_MODELS.set(models := list[str]())
            with planner_span(request, delivery.headers) as span:
                if reply := await self._reply(pool, request):
                    seconds = time.time() - began
                    if models and not isinstance(reply, Checked):
                        reply.model = models[-1]
                    reply.work = Work(self._name, round(began, 6), round(seconds, 6), span.recorded)
                    log.info("Replied for %s in %.3f s: %s.", pool, seconds, span.record_outcome(reply))
        if reply:
            await self._bus.inbox.send(request.reply(reply, "result"))
        await delivery.ack()

    async def _declines_fill(self, pool: str, delivery: Delivery) -> bool:
        """A process with no model declines a fill for a while, so that one with a model can take it."""
        if self._filler or self._registrar.private or delivery.num_delivered > _MAX_DECLINES:
            return False
        await self._bus.registry.refresh()
        if declines := pool in self._bus.registry.pools:
            await delivery.nak(0.05)
        return declines

    async def _wait_for_rate(self, pool: str, request: Envelope, rate: float) -> None:
        """A prompt that is no longer wanted must not use up a start."""
        while True:
            fill = (await self._read_log(pool, request))[0].fills.get(request.id)
            if (
                not (fill and fill.active)
                or (later := await wait_for_rate(self._bus.claims, pool, rate)) is None
            ):
                return
            await asyncio.sleep(min(later, _RECHECK_SECONDS))

    async def _read_log(self, pool: str, request: Envelope) -> tuple[Run, Progress]:
        key = pool, request.run_id or ""
        fresh = History(self._bus.log, key[1]), Progress(), asyncio.Lock()
        history, progress, lock = self._histories.setdefault(key, fresh)
        self._histories.move_to_end(key)
        if len(self._histories) > _CACHED_RUNS:
            self._histories.popitem(last=False)
        # The items of one step ask to be filled all at once, and share one reading of the log.
        async with lock:
            try:
                await asyncio.gather(history.catch_up(), self._bus.registry.refresh())
            except BaseException:
                self._histories.pop(key, fresh)
                raise
        return history.run, progress

    async def _reply(self, pool: str, request: Envelope) -> ConsultResult | None:
        run, progress = await self._read_log(pool, request)
        try:
            async with asyncio.timeout(DEFAULT_TIMEOUT):
                await self._learn_secrets(run)
                return await self._consult(run, progress, request)
        except TimeoutError:
            return Stumbled(request=request.id, message=f"it gave no reply in {DEFAULT_TIMEOUT:g} s")

    async def _learn_secrets(self, run: Run) -> None:
        """A secret may come from a parent or a child. Siblings share one reading of their parent's log."""
        pools = visible_pools(run.submission.private, self._bus.registry.pools)
        if (work := LOG_CONTEXT.get()) and (
            tools_for_masking(pools) or run.submission.fork or run.submission.caused_by
        ):
            key = run.submission.parent.run_id if run.submission.parent else run.id
            bus = self._bus
            collector = self._collectors.pop(key, None) or SecretCollector(bus.log, bus.registry, Mask())
            self._collectors[key] = collector
            if len(self._collectors) > _CACHED_RUNS:
                self._collectors.popitem(last=False)
            await collector.collect(run.id)
            work.secrets = lambda: collector.mask

    async def _consult(self, run: Run, progress: Progress, envelope: Envelope) -> ConsultResult | None:
        request, earlier = envelope.id, await earlier_entries(self._bus, run.submission.thread)
        is_agent = isinstance(self._app.planner, AgentPlanner) and envelope.to.endswith(PLANNER)
        runs = await self._earlier_runs(earlier) if is_agent else []
        pools = visible_pools(run.submission.private, self._bus.registry.pools)
        if run.planning.consult and run.planning.consult.request == request:
            writer = TextWriter(self._bus, asyncio.get_running_loop(), envelope, LOG_CONTEXT.get())
            try:
                return await consult(
                    self._app, run, pools, self._bus.facts, self._call, progress, earlier, writer, runs
                )
            finally:
                # Readers get the rest from the log.
                writer.discard()
        job = job_of(run, request, pools, progress, earlier)
        if job is None or isinstance(job, Stumbled):
            return job
        return await answer(self._filler, request, job, run.fills[request].event.model, self._call)

    async def _earlier_runs(self, entries: Sequence[ThreadEntry]) -> list[Run]:
        """Each is read up to its end, even if cached, as it may have been deleted."""

        async def read(run_id: str) -> Run:
            history = self._ended.pop(run_id) or History(self._bus.log, run_id)
            await history.catch_up()
            # Most of such a run is its checkpoints, and the results that they repeat.
            size = 2 * len(msgspec.json.encode(history.run.planning.checkpoints))
            self._ended.put(run_id, history, history.run, size)
            return history.run

        return await asyncio.gather(*map(read, dict.fromkeys(entry.run_id for entry in entries)))

    async def _call(self, fn: Callable[..., Any], *args: Any) -> Any:
        if is_async(fn):
            return await self._runner.on_loop(lambda: call_here(fn, *args), "planbus planner")
        return await self._runner.in_thread(lambda: fn(*args))
