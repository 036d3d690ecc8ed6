"""Sends quick idempotent reads straight to an executor, so that only their results are stored.

No guarantee rests on a direct call. The inbox messages that led to it stay unacknowledged until its result is
in the log, or it is queued after all. If the router dies first, the next one queues the last record's calls.
"""

import time
from collections.abc import Iterable, Sized
from itertools import chain

from planbus.router.core.commands import Command
from planbus.router.outbox import Outbox, current_timer, execute_commands
from planbus.runs.state import Run
from planbus_bus.bus import Bus
from planbus_bus.encoding.sharing import SharedValues
from planbus_bus.messaging.direct_calls import DirectCall, DirectCaller
from planbus_bus.stores.placement import Request
from planbus_schemas.messages import Call, Envelope

# Direct results are stored nowhere else, so a single turn must check them all against their `expect`.
_MAX_CHECKED = 8


class FastPath:
    """The direct calls that follow from one batch of a run's inbox messages."""

    def __init__(self, caller: DirectCaller, pending: Sized, seconds: float) -> None:
        """After `seconds`, or once messages are `pending`, calls are queued so that the batch can end."""
        self._caller, self._pending = caller, pending
        self._deadline = time.monotonic() + seconds
        self._results: list[Envelope] = []
        self._timer_owed = False

    def take_results(self) -> list[Envelope]:
        """The results of the last record's direct calls. The caller must record them before it acks."""
        results, self._results = self._results, []
        return results

    async def execute_commands(
        self, bus: Bus, run: Run, commit: str, commands: Iterable[Command], shared: SharedValues
    ) -> None:
        if self._timer_owed:
            commands = chain(commands, current_timer(run))
        if self._pending or time.monotonic() > self._deadline:
            return await execute_commands(bus, run, commit, commands, shared)
        outbox = _DivertingOutbox(bus, run, commit, shared, self._caller)
        await outbox.collect(commands)
        if not outbox.diverted:
            return await outbox.flush()
        batch = await self._caller.send(outbox.diverted)
        # If results come, the timer is left to their record, since the run may end before it is needed.
        timer, outbox.timer = outbox.timer, None
        await outbox.flush()
        await batch.finished
        if timer and batch.results:
            self._timer_owed = True
        elif timer:
            batch.to_queue.append(await outbox.timer_message(timer))
        if batch.to_queue:
            # A refused call waits its turn. The copy of one that an executor may have goes straight in.
            refused = [outbox.requests[id(each)] for each in batch.to_queue if id(each) in outbox.requests]
            others = [each for each in batch.to_queue if id(each) not in outbox.requests]
            await bus.calls.placement.store(refused, others)
        self._results = batch.results


class _DivertingOutbox(Outbox):
    """Keeps the calls that can be sent directly out of their queues."""

    def __init__(self, bus: Bus, run: Run, commit: str, shared: SharedValues, caller: DirectCaller) -> None:
        super().__init__(bus, run, commit, shared)
        self._caller, self._checked = caller, 0
        self.diverted: list[DirectCall] = []
        #: The same calls, by the identity of their messages.
        self.requests: dict[int, Request] = {}

    def enqueue(self, envelope: Envelope, request: Request) -> None:
        call, message, queue = envelope.payload, request.message, request.queue
        eligible = isinstance(call, Call) and call.effect == "read" and call.idempotent
        if (
            eligible
            and self._caller.accepts(queue, message)
            and not self.bus.calls.placement.must_queue(request)
        ):
            self._checked += (
                has_expect := self.run.calls.in_flight[envelope.id].task.step.expect is not None
            )
            if not has_expect or self._checked <= _MAX_CHECKED:
                self.requests[id(message)] = request
                return self.diverted.append(DirectCall(envelope, message, queue))
        super().enqueue(envelope, request)
