"""The rules of the bus and the world."""

from simulator.surgery import Mutant, before, instead

CLAIMS = "planbus_bus.stores.claims"
FACTS = "planbus_bus.stores.facts"
LOG = "planbus_bus.stores.runlog"
TIMERS = "planbus_bus.stores.timers"

_WINNER = 'winner and peek_fields(winner.data).get("commit") == record.commit'
_CLAIMED = "if stored := await"

MUTANTS = {
    "unconditional-append": Mutant(
        "An append names the last sequence that its writer saw.",
        [
            instead(
                LOG,
                "await self._js.swap(subject, data, after)",
                "await self._js.store(subject, data)",
            )
        ],
        "routers pause",
        breaks=(4,),
    ),
    "any-commit-is-ours": Mutant(
        "After a refused append, only the commit id says that the record there is our own.",
        [instead(LOG, _WINNER, "winner")],
        "routers pause",
        breaks=(4, 9),
    ),
    "no-commit-is-ours": Mutant(
        "After a refused append, the router reads back to find its own commit id.",
        [instead(LOG, _WINNER, "False")],
        "words go missing",
        covered="The router loads the run, sends the last record's commands, and decides on the same "
        "messages again, which are now duplicates. Reading back only saves that load.",
    ),
    "one-call-id": Mutant(
        "A call that is sent again as a new attempt has a fresh message id.",
        [
            instead(
                "planbus_bus.stores.calls",
                '"Nats-Msg-Id": envelope.id',
                '"Nats-Msg-Id": getattr(envelope.payload, "idempotency_key", envelope.id)',
            )
        ],
        "executors die",
        breaks=(2,),
    ),
    "timer-replaced": Mutant(
        "Each timer has its own subject, so that a stale router's cannot replace a newer one.",
        [instead(TIMERS, '"timer.set", run_id, timer_id', '"timer.set", run_id, "next"')],
        "timers come late",
        breaks=(2,),
    ),
    "timer-acked-first": Mutant(
        "A timer that has fired is in the inbox before it is acknowledged.",
        [before(TIMERS, "await self._inbox.message(envelope,", "await delivery.ack()")],
        "deadlines are short",
        breaks=(2,),
    ),
    "no-tombstone": Mutant(
        "A deleted run leaves a tombstone.",
        [
            instead(
                "planbus_bus.stores.purge",
                '[*bulk, ("log", last.subject, last.seq - 1)]',
                '[*bulk, ("log", last.subject, last.seq)]',
            )
        ],
        "runs are forgotten",
        breaks=(4,),
    ),
    "withdraw-unclaimed": Mutant(
        "The router withdraws a queued call by claiming it first.",
        [
            instead(
                CLAIMS,
                '(await self._claim(self._attempt(pool, run_id, call), mine)).state == "withdrawn"',
                "not await self.find(pool, run_id, call)",
            )
        ],
        "plans change",
        breaks=(7,),
    ),
    "conflict-is-ours": Mutant(
        "A refused claim is read back, and not taken for our own.",
        [before(CLAIMS, _CLAIMED, "return mine")],
        "executors die",
        breaks=(3,),
    ),
    "conflict-is-a-competitor": Mutant(
        "A refused claim is read back, and not taken for a competitor's.",
        [before(CLAIMS, _CLAIMED, "return Claim(1)")],
        "plans change",
        breaks=("withdrawal",),
    ),
    "no-write-mark": Mutant(
        "A step's write to the world commits with a mark for its id.",
        [instead("planbus.world.writer", "None if author.seed is None else author.run_id", "None")],
        "the world is busy",
        breaks=(10,),
    ),
    "torn-batch": Mutant(
        "The mark and the keys of a write commit in one atomic batch.",
        [
            before(
                "planbus_bus.transport.jetstream",
                "if len(writes) == 1:",
                "while len(writes) > 1:",
                "    if not await self.swap(*writes[0]): return None",
                "    writes = writes[1:]",
            )
        ],
        "the world is busy",
        breaks=(10,),
    ),
    "write-not-read-back": Mutant(
        "After a refused write, a client reads back to find its own.",
        [instead(FACTS, "opened.entry.write == write", "False")],
        "the world is busy",
        breaks=(10,),
    ),
    "unconditional-write": Mutant(
        "A write to the world names the key's last sequence.",
        [instead(FACTS, "self._overwritten.get((subject, fact.revision), fact.revision)", '""')],
        "the world is busy",
        breaks=(10,),
    ),
    "command-takes-all": Mutant(
        "A command pulls only from its own queues.",
        [
            instead(
                "planbus.app.registration",
                "queue := private_queue(pool, self._command.host_id)",
                "queue := pool",
            )
        ],
        "a command runs beside the services",
        breaks=("private",),
    ),
}
