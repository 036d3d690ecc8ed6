"""The rules of the router's shell."""

from simulator.surgery import Mutant, before, instead

PROCESSOR = "planbus.router.processor"
ACCOUNTING = "planbus.router.accounting"
OUTBOX = "planbus.router.outbox"
FACT_WATCHER = "planbus.router.fact_watcher"
QUARANTINE = "planbus.router.quarantine"

_DECIDE = "await self._decide_and_commit(arrivals, stored_at"
_APPEND = "await self._bus.log.append(record, history.seq, history.shared)"
_STORE_WATCHES = "await self._store_watches(command.keys)"
_WATCH_ALL = "await self._store_watches(run.assumptions.watchers)"
_READS_PENDING = "any(type(wait).__name__ == 'FactRead' for wait in run.waits)"
_AFTER_THE_BATCH = "for child in self._to_poll:"

MUTANTS = {
    "ack-before-append": Mutant(
        "The router appends before it acknowledges.",
        [before(PROCESSOR, _DECIDE, "await self._ack(messages)")],
        "routers die",
        breaks=(2,),
    ),
    "ack-before-send": Mutant(
        "The router sends a record's commands before it acknowledges.",
        [
            before(PROCESSOR, _DECIDE, "self._messages = messages"),
            before(PROCESSOR, "history.appended(seq, record)", "await self._ack(self._messages)"),
        ],
        "routers die",
        breaks=(2,),
    ),
    "send-before-append": Mutant(
        "The router appends before it sends.",
        [
            before(
                PROCESSOR,
                _APPEND,
                "history.last = record",
                "await self._send(history, self._policy(history, []))",
            )
        ],
        "routers die",
        breaks=(1,),
    ),
    "no-confirmation": Mutant(
        "With nothing to append, the router confirms the log's last sequence before it acknowledges.",
        [instead(PROCESSOR, "(await self._bus.log.head(run.id))[0] == history.seq", "True")],
        "routers pause",
        breaks=(2,),
    ),
    "no-resend": Mutant(
        "After a load, the router sends the last record's commands again.",
        [instead(PROCESSOR, "if history.last:", "if False:")],
        "routers die",
        breaks=(2,),
    ),
    "append-before-reserving": Mutant(
        "The router stores a reservation before the record that starts its call.",
        [instead(PROCESSOR, "if reserves and not await", "if False and not await")],
        "runs share a budget",
        breaks=("budget",),
    ),
    "reservation-unchecked": Mutant(
        "Once a reservation is stored, the router reads the ledger to its end and checks that it still fits.",
        [instead(ACCOUNTING, "if still_fits(run, balances, latest):", "if True:")],
        "runs share a budget",
        breaks=("budget",),
    ),
    "one-death-convicts": Mutant(
        "A run is failed only once several routers have died on it, with no other run active.",
        [instead(QUARANTINE, "marker.deaths < MAX_DEATHS", "False")],
        "routers die",
        breaks=(2,),
    ),
    "one-timer-id": Mutant(
        "Each timer of the watchdog has a fresh message id.",
        [instead(OUTBOX, 'f"{self._commit}-timer"', 'f"{self.run.nonce}-timer"')],
        "deadlines are short",
        breaks=(2,),
    ),
    "overtaken-submission": Mutant(
        "A message for a run with no log waits if the run's submission is still in the inbox.",
        [instead(PROCESSOR, "if early:", "if False:")],
        "families",
        breaks=(2,),
    ),
    "read-before-watch": Mutant(
        "A run watches a key before it reads it.",
        [
            instead(OUTBOX, _STORE_WATCHES, "await self._store_watches(())"),
            before(OUTBOX, _AFTER_THE_BATCH, f"if not {_READS_PENDING}: {_WATCH_ALL}"),
        ],
        "facts change",
        breaks=("assumes",),
    ),
    "look-sent-before-watch": Mutant(
        "The watch is stored before the message that has the key read.",
        [
            instead(OUTBOX, _STORE_WATCHES, "await self._store_watches(())"),
            before(OUTBOX, _AFTER_THE_BATCH, _WATCH_ALL),
        ],
        "facts change",
        covered="No router reads the key until the last record's commands are all stored, the watch among "
        "them: its writer finishes sending first, and any other sends them again when it loads the run.",
    ),
    "change-acked-first": Mutant(
        "A change of the world is acknowledged once the runs that watch it have their message.",
        [before(FACT_WATCHER, "await self._notifications(writes)", "for write in writes: await write.ack()")],
        "facts change",
        breaks=("assumes",),
    ),
    "no-final-purge": Mutant(
        "Retention leaves nothing of a run in the end.",
        [instead("planbus.router.retention", "if purge.at > cutoff:", "if True:")],
        "runs are forgotten",
        breaks=(11,),
    ),
    "policy-forgotten": Mutant(
        "A router that starts without a policy leaves the stored one in force.",
        [
            before(
                "planbus.router.service",
                "bus, roster = self._bus, self._cluster.roster",
                "policy = policy or Policy()",
            )
        ],
        "a command runs beside the services",
        breaks=("policy",),
    ),
    "private-call-shared": Mutant(
        "The calls of a command's run go to its own queues.",
        [instead(OUTBOX, "queue = queue_of(run.submission.private, command.pool)", "queue = command.pool")],
        "a command runs beside the services",
        breaks=("private",),
    ),
}
