"""Sends quick calls straight to an executor, so that a step stores only its record.

The inbox messages that led to direct calls stay unacknowledged until a further record has their outcomes. If
the router dies first, the next one loads the run, and its watchdog asks the executors.
"""

import time
from collections import Counter
from collections.abc import Iterable, Sized
from itertools import chain

from planbus.router.core import commands as c
from planbus.router.outbox import Outbox, execute_commands, from_router
from planbus.router.withdrawals import unstarted
from planbus.runs.private import queue_of
from planbus.runs.state import Run
from planbus.telemetry.spans import traceparent_of
from planbus_bus.bus import Bus
from planbus_bus.encoding.codec import encode_inline
from planbus_bus.encoding.sharing import SharedValues
from planbus_bus.messaging.direct_calls import DirectBatch, DirectCall
from planbus_schemas import messages as m

# How long one batch of messages may lead to direct calls. They use their partition's slots meanwhile.
_BATCH_SECONDS = 0.5
# A run that has spent more of that time on its executors needs more of them. Autoscalers see only the queue.
_BACKLOG_SHARE = 0.75


class FastPath:
    """The direct calls that follow from one batch of a run's inbox messages. It is the core's `Slots`."""

    def __init__(self, bus: Bus, pending: Sized) -> None:
        """Once messages are `pending`, the batch ends so that the next can begin."""
        self._bus, self._routes, self._pending = bus, bus.direct.routes, pending
        self._began, self._waited = time.monotonic(), 0.0
        self._ending = self._backlogged = self._timer_owed = False
        # By queue, the calls that the current turn has assigned.
        self._assigned: Counter[str] = Counter()
        self._batch: DirectBatch | None = None
        self._answered: list[DirectCall] = []

    def _width(self, queue: str) -> int:
        # A direct call must not pass the calls whose turn comes first.
        is_queued = self._backlogged or self._bus.calls.placement.contended(queue)
        return 0 if is_queued else self._routes.width(queue)

    def must_wait(self, queue: str) -> bool:
        if not (self._ending or self._assigned[queue]) or not (width := self._width(queue)):
            return False
        return self._ending or self._assigned[queue] >= width or not self._routes.has_room(queue)

    def assign(self, queue: str) -> str | None:
        if self._ending or self._assigned[queue] >= self._width(queue):
            return None
        if executor := self._routes.assign(queue):
            self._assigned[queue] += 1
        return executor

    def release(self) -> None:
        """For when the turn's calls are answered, or its record is not going to be stored."""
        while self._assigned:
            self._routes.release(*self._assigned.popitem())

    async def execute_commands(
        self, bus: Bus, run: Run, commit: str, commands: Iterable[c.Command], shared: SharedValues
    ) -> None:
        """Only for the record that this router has just appended."""
        outbox = _DirectOutbox(bus, run, commit, shared)
        await outbox.collect(chain(commands, c.current_timer(run)) if self._timer_owed else commands)
        self._timer_owed = False
        if outbox.direct:
            self._batch = await bus.direct.send(outbox.direct)
            # The timer is left to the next record, since the run may end before it is needed.
            self._timer_owed, outbox.timer = outbox.timer is not None, None
        await outbox.flush()

    async def outcomes(self, run: Run) -> list[m.Envelope]:
        """The messages for the turn that must follow a record with direct calls. Empty after any other."""
        for call in self._answered:
            if call.request.id not in run.calls.in_flight:
                self._bus.direct.confirm(call)
        batch, self._batch, self._answered = self._batch, None, []
        if batch is None:
            return []
        began = time.monotonic()
        await batch.finished
        self.release()
        now = time.monotonic()
        self._waited += now - began
        is_over = now > self._began + _BATCH_SECONDS
        self._ending = is_over or bool(self._pending)
        self._backlogged = is_over and self._waited > (now - self._began) * _BACKLOG_SHARE
        self._answered = [call for call, _ in batch.results]
        results = [result for _, result in batch.results]
        results += (unstarted(run, call.request.to, call.request.id) for call in batch.unstarted)
        # With no result there is still a turn, which starts what waited for a slot and sets the timer.
        return results or [from_router(m.Withdrawal(), "", run.trace_id, run.id)]

    async def finish(self, run: Run, commit: str) -> None:
        if self._timer_owed:
            await execute_commands(self._bus, run, commit, c.current_timer(run))


class _DirectOutbox(Outbox):
    def __init__(self, bus: Bus, run: Run, commit: str, shared: SharedValues) -> None:
        super().__init__(bus, run, commit, shared)
        self.direct: list[DirectCall] = []

    def send_directly(self, command: c.SendDirectly) -> None:
        run, call, pool = self.run, command.call, command.pool
        request = self.wrap(call, call.id, pool, self.bus.inbox.subject("result", pool, run.id))
        queue, trace = queue_of(run.submission.private, pool), traceparent_of(run, call.id)
        self.direct.append(DirectCall(request, encode_inline(request), trace, queue, command.executor))
