"""The rules of direct calls."""

from simulator.surgery import Mutant, before, instead

PROCESSOR = "planbus.router.processor"
FAST_PATH = "planbus.router.fast_path"
WITHDRAWALS = "planbus.router.withdrawals"
WATCHDOG = "planbus.router.core.watchdog"
CALLER = "planbus_bus.messaging.direct_calls"
RECEIVER = "planbus_bus.messaging.direct_receiver"
READS, WRITES, RACES = "reads are quick", "writes are quick", "quick writes are withdrawn"

MUTANTS = {
    "direct-call-resent": Mutant(
        "Only the router that appended a direct call's record sends it, and it is never queued.",
        [
            before(
                "planbus.router.outbox",
                "self.send_directly(command)",
                "if type(self) is Outbox: await self._add_request(c.Send(command.pool, command.call))",
            )
        ],
        WRITES,
        breaks=(3,),
    ),
    "silence-is-refusal": Mutant(
        "A direct call that is not answered may have started.",
        [before(CALLER, "self._close(batch, reply)  # It may have started.", "batch.unstarted.append(call)")],
        WRITES,
        breaks=(3,),
    ),
    "absence-is-refusal": Mutant(
        "A direct write whose executor is gone or silent is lost, and is not made again.",
        [instead(WITHDRAWALS, " and is_idempotent_read(call)", "")],
        WRITES,
        breaks=(3,),
    ),
    "slow-call-refused": Mutant(
        "An executor never refuses a direct call that it has started.",
        [instead(RECEIVER, "IN_PROGRESS if self.started else REFUSED", "REFUSED")],
        WRITES,
        breaks=(3,),
    ),
    "direct-withdrawn-by-claim": Mutant(
        "Only its executor can say that a direct call has not started.",
        [instead(WITHDRAWALS, " if not sent.call.executor]", "]")],
        RACES,
        breaks=(3, 7),
    ),
    "late-direct-call-starts": Mutant(
        "An executor starts no direct call that is stale, or that it has said is unstarted.",
        [
            instead(RECEIVER, 'self.set(call, state := "unstarted", sent_at)', 'state = "unstarted"'),
            instead("planbus.executor.admission", "is_late = not self.fresh(call) or", "is_late ="),
        ],
        RACES,
        breaks=(3, 7),
    ),
    "result-not-held": Mutant(
        "An executor stores a direct result that no router has confirmed.",
        [instead(RECEIVER, "self._storing.spawn(self._send_to_inbox(call, reply))", "pass")],
        WRITES,
        breaks=(2, 3),
    ),
    "confirm-before-append": Mutant(
        "A router confirms a direct result only once it is in the log.",
        [before(CALLER, "batch.results.append((call, result))", "self.confirm(call)")],
        WRITES,
        breaks=(2, 3),
    ),
    "never-probed": Mutant(
        "A direct call that is still in flight after its turn sets the run's timer for a probe.",
        [instead(WATCHDOG, "if call not in new:", "if False:")],
        WRITES,
        breaks=(2,),
    ),
    "no-turn-after-direct-calls": Mutant(
        "A record with direct calls is followed by a turn, even if they bring no result.",
        [instead(FAST_PATH, "return results or [", "return results or [] and [")],
        WRITES,
        breaks=(2,),
    ),
    "slot-awaited-for-ever": Mutant(
        "A turn that leaves a task for a slot, and that no turn follows, sets the run's timer to now.",
        [instead(WATCHDOG, "if turn.awaits_slots and not is_followed:", "if False:")],
        RACES,
        breaks=(2,),
    ),
    "ack-between-direct-calls": Mutant(
        "The router acknowledges only once it has no direct call open.",
        [before(PROCESSOR, "list(map(Arrival, results))", "await self._ack(messages)")],
        READS,
        breaks=(2,),
    ),
    "pause-read-first": Mutant(
        "A router sends no direct call between hearing of a pause and reading it.",
        [instead("planbus_bus.messaging.direct_routes", " or self.unread_changes or", " or")],
        RACES,
        breaks=(25,),
    ),
    "deferred-timer-dropped": Mutant(
        "A timer that a record with direct calls defers is stored before the acknowledgement.",
        [instead(FAST_PATH, "outbox.timer is not None, None", "False, None")],
        READS,
        breaks=(2,),
    ),
    "timer-not-owed": Mutant(
        "After a load, the router sends the timer that direct calls may have deferred.",
        [instead(PROCESSOR, "history.last.stored_at is None", "False")],
        READS,
        breaks=(2,),
    ),
}
