"""Each rule that the invariants rest on, how to remove it, and the check that then fails."""

from typing import NamedTuple

from simulator.surgery import before, instead

BUS, CLAIMS, FACTS, LOG = (f"planbus_bus.{name}" for name in ("bus", "claims", "factlog", "runlog"))
DESK, OUTBOX, LOOKOUT = (f"planbus.router.{name}" for name in ("desk", "outbox", "lookout"))
GATE, POOL, CALL = (f"planbus.executor.{name}" for name in ("gate", "pool", "invocation"))
CORE, QUARANTINE = "planbus.router.core", "planbus.router.quarantine"


class Mutant(NamedTuple):
    rule: str
    edits: list
    #: Any change of the product changes what each seed does, so this theme's seeds are tried in turn.
    theme: str
    #: The checks that are to catch it.
    breaks: tuple = ()
    #: Why the removal breaks nothing, where another rule covers this one.
    covered: str = ""


_SETTLE = "await self._settle(arrivals, min("
_APPEND = "await self._bus.log.append(record, history.seq, history.shared)"
_WINNER = 'winner and outline(winner.data).get("commit") == record.commit'
_CLAIMED = "if stored := await"
_STORE_WATCHES = "for watch in watches if len(watch.key) <= LONGEST_KEY"
_WATCH_NOW = (
    "await bus.js.store_all([bus.watches.message(Watching(1, key, run.id, run.trace_id, run.fact_scope))"
    " for key in {}])"
)

MUTANTS = {
    "ack-before-append": Mutant(
        "The router appends before it acknowledges.",
        [before(DESK, _SETTLE, "await self._ack(letters)")],
        "routers die",
        breaks=(2,),
    ),
    "ack-before-send": Mutant(
        "The router sends a record's commands before it acknowledges.",
        [
            before(DESK, _SETTLE, "self._letters = letters"),
            before(DESK, "history.appended(seq, record)", "await self._ack(self._letters)"),
        ],
        "routers die",
        breaks=(2,),
    ),
    "send-before-append": Mutant(
        "The router appends before it sends.",
        [
            before(
                DESK,
                _APPEND,
                "history.last = record",
                "await self._send(history, self._policy(history, []), timer_owed=False)",
            )
        ],
        "routers die",
        breaks=(1,),
    ),
    "no-confirmation": Mutant(
        "With nothing to append, the router confirms the log's last sequence before it acknowledges.",
        [instead(DESK, "(await self._bus.log.head(run.id))[0] == history.seq", "True")],
        "routers pause",
        breaks=(2,),
    ),
    "no-resend": Mutant(
        "After a load, the router sends the last record's commands again.",
        [instead(DESK, "if history.last:", "if False:")],
        "routers die",
        breaks=(2,),
    ),
    "one-death-convicts": Mutant(
        "A run is failed only once several routers have died on it, with no other run at work.",
        [instead(QUARANTINE, "note.deaths < MOST_DEATHS", "False")],
        "routers die",
        breaks=(2,),
    ),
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
    "one-timer-id": Mutant(
        "Each timer of the watchdog has a fresh message id.",
        [instead(OUTBOX, 'f"{commit}-timer"', 'f"{run.nonce}-timer"')],
        "deadlines are short",
        breaks=(2,),
    ),
    "one-call-id": Mutant(
        "A call that is sent again as a new attempt has a fresh message id.",
        [
            instead(
                "planbus_bus.calls",
                '"Nats-Msg-Id": envelope.id',
                '"Nats-Msg-Id": getattr(envelope.payload, "idempotency_key", envelope.id)',
            )
        ],
        "executors die",
        breaks=(2,),
    ),
    "timer-replaced": Mutant(
        "Each timer has its own subject, so that a stale router's cannot replace a newer one.",
        [instead("planbus_bus.timers", '"timer.set", run_id, timer_id', '"timer.set", run_id, "next"')],
        "timers come late",
        breaks=(2,),
    ),
    "stale-timer-counts": Mutant(
        "The firing of a timer that is no longer the run's is ignored.",
        [instead(f"{CORE}.decide", " and tick.at == run.timer_at", "")],
        "timers come late",
        breaks=("clock",),
    ),
    "timer-acked-first": Mutant(
        "A timer that has fired is in the inbox before it is acknowledged.",
        [before(BUS, "await self.inbox.message(envelope,", "await delivery.ack()")],
        "deadlines are short",
        breaks=(2,),
    ),
    "overtaken-submission": Mutant(
        "A message for a run with no log waits if the run's submission is still in the inbox.",
        [instead(DESK, "if early:", "if False:")],
        "families",
        breaks=(2,),
    ),
    "no-tombstone": Mutant(
        "A deleted run leaves a tombstone.",
        [
            instead(
                "planbus_bus.erasure",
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
    "consult-while-withdrawing": Mutant(
        "The planner is consulted once the withdrawals have settled.",
        [instead(f"{CORE}.planning", "run.planner_question or run.withdrawing", "run.planner_question")],
        "plans change",
        breaks=(7,),
    ),
    "ack-before-result": Mutant(
        "The executor stores the result before it acknowledges the call.",
        [
            before(
                POOL, "if await _ends(job, timeout):", "if await _ends(job, timeout): await delivery.ack()"
            ),
        ],
        "executors die",
        breaks=(2,),
    ),
    "ack-before-intent": Mutant(
        "The planner stores its reply before it acknowledges the request.",
        [before("planbus.planner.service", 'request.reply(reply, "result")', "await delivery.ack()")],
        "executors die",
        breaks=(2,),
    ),
    "start-unclaimed": Mutant(
        "A call with a side effect starts only once its attempt is claimed.",
        [instead(GATE, "rival := await self.claim(delivery, pool, run_id, call)", "rival := None")],
        "executors die",
        breaks=(3,),
    ),
    "conflict-is-ours": Mutant(
        "A refused claim is read back, and not taken for our own.",
        [before(CLAIMS, _CLAIMED, "return mine")],
        "executors die",
        breaks=(3,),
    ),
    "conflict-is-a-rival": Mutant(
        "A refused claim is read back, and not taken for a rival's.",
        [before(CLAIMS, _CLAIMED, "return Claim(1)")],
        "plans change",
        breaks=("withdrawal",),
    ),
    "deadline-before-claim": Mutant(
        "The executor checks `not_after` after it has claimed.",
        [
            before(GATE, "unwanted = call.id in self._unwanted", "late = time.time() > call.not_after"),
            instead(GATE, "if time.time() > call.not_after:", "if late:"),
        ],
        "deadlines are short",
        breaks=(11,),
    ),
    "lost-shares-id": Mutant(
        "A lost attempt is reported under another message id than its true result.",
        [instead(POOL, "verdict, verdict.failure.code)", 'verdict, "result")')],
        "executors pause",
        breaks=(3,),
    ),
    "bystander-acks": Mutant(
        "An executor that finds the call alive in other hands does not acknowledge it.",
        [
            instead(POOL, "return await delivery.abandon()", "return await delivery.ack()"),
            instead(POOL, "(delivery.abandon() if", "(delivery.ack() if"),
        ],
        "leases lapse",
        breaks=(2,),
    ),
    "rival-ignored": Mutant(
        "Whoever finds the claim of a holder that is gone reports the attempt lost.",
        [before(GATE, 'if fate == "silent":', "return Verdict.DROP")],
        "executors die",
        breaks=(2,),
    ),
    "holder-not-asked": Mutant(
        "Whoever finds another's claim asks its holder first.",
        [before(GATE, 'if fate == "held":', 'fate = "gone"')],
        "leases lapse",
        breaks=("alarm",),
    ),
    "copy-raises-alarm": Mutant(
        "A claim names its message, so that a second copy of the call is dropped.",
        [instead(GATE, " or rival.seq != seq", "")],
        "routers die",
        covered="The copy still meets the claim and cannot start. At worst it raises a false alarm.",
    ),
    "reads-never-claim": Mutant(
        "A read that has queued looks for a withdrawal, and one that runs long claims after all.",
        [
            instead(GATE, "if not fresh and", "if False and"),
            instead(POOL, "if not claimed and", "if False and"),
        ],
        "plans change",
        covered="A read that runs after its withdrawal changes nothing, and its result is dropped. "
        "The rule saves work.",
    ),
    "offer-forgotten": Mutant(
        "An offer that brings no result is queued.",
        [instead(OUTBOX, "if round_.to_queue:", "if not round_.results:")],
        "reads are quick",
        breaks=(2,),
    ),
    "ack-between-offers": Mutant(
        "The router acknowledges only once it has no offer open.",
        [
            before(DESK, _SETTLE, "self._letters = letters"),
            before(DESK, "owed = owed or", "await self._ack(self._letters)"),
        ],
        "reads are quick",
        breaks=(2,),
    ),
    "slow-offer-dropped": Mutant(
        "The queued copy of a slow offer stays until its holder is done.",
        [before(GATE, "found.seq = found.seq or", "return Verdict.DROP")],
        "reads are quick",
        breaks=(2,),
    ),
    "timer-not-owed": Mutant(
        "After a load, the router sends the timer that offers may have put off.",
        [instead(DESK, "history.last.stored_at is None", "False")],
        "reads are quick",
        breaks=(2,),
    ),
    "unknown-falls-back": Mutant(
        "An unknown outcome blocks its step's fallbacks.",
        [instead(f"{CORE}.unknown", 'choice == "assume_failed"', "task.route < len(task.step.fallbacks)")],
        "tools fail",
        breaks=(3,),
    ),
    "doubt-blocks-nothing": Mutant(
        "An unknown outcome blocks new calls to its tool in that run.",
        [instead(f"{CORE}.dispatch", "in_doubt(turn.run, pool)", "False")],
        "tools fail",
        breaks=("doubt",),
    ),
    "approval-of-the-step": Mutant(
        "An approval is for exact arguments, and a fallback needs its own.",
        [instead(f"{CORE}.review", "[task.key, task.route, spec.pool, args]", "[task.key]")],
        "tools fail",
        breaks=(6,),
    ),
    "stricter-runs": Mutant(
        "An executor whose tool is stricter than the review refuses the call.",
        [instead(CALL, "is_stricter(spec, call.effect, call.idempotent)", "False")],
        "a deploy is rolling",
        breaks=(6,),
    ),
    "once-unmarked": Mutant(
        "A `once` is marked as begun before its effect.",
        [instead("planbus.executor.host", '{"begun": self._call.attempt}', "{}")],
        "executors die",
        breaks=(3,),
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
                "planbus_bus.jetstream",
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
        [instead(FACTS, "self._buried.get((subject, fact.revision), fact.revision)", '""')],
        "the world is busy",
        breaks=(10,),
    ),
    "read-before-watch": Mutant(
        "A run watches a key before it reads it.",
        [
            instead(OUTBOX, _STORE_WATCHES, "for watch in ()"),
            before(OUTBOX, "for child in sought:", _WATCH_NOW.format("run.watchers if not run.looking")),
        ],
        "facts change",
        breaks=("assumes",),
    ),
    "look-sent-before-watch": Mutant(
        "The watch is stored before the message that has the key read.",
        [
            instead(OUTBOX, _STORE_WATCHES, "for watch in ()"),
            before(OUTBOX, "for child in sought:", _WATCH_NOW.format("run.watchers")),
        ],
        "facts change",
        covered="No router reads the key until the last record's commands are all stored, the watch among "
        "them: its writer finishes sending first, and any other sends them again when it loads the run.",
    ),
    "change-acked-first": Mutant(
        "A change of the world is acknowledged once the runs that watch it have their message.",
        [before(LOOKOUT, "await self._nudges(writes)", "for write in writes: await write.ack()")],
        "facts change",
        breaks=("assumes",),
    ),
    # These are no matters of order. They show that the checks of the other invariants can fail.
    "objection-ignored": Mutant(
        "A plan that a check rejects is not accepted.",
        [instead(f"{CORE}.planning", "elif reply.objections:", "elif False:")],
        "families",
        breaks=(1,),
    ),
    "graves-stay": Mutant(
        "Retention leaves nothing of a run in the end.",
        [instead("planbus.router.retention", "if grave.at > cutoff:", "if True:")],
        "runs are forgotten",
        breaks=(11,),
    ),
    "grant-ignored": Mutant(
        "An executor enforces its own grant.",
        [before(CALL, "if is_stricter(", "grant = None")],
        "a deploy is rolling",
        breaks=(5,),
    ),
    "question-holds-worker": Mutant(
        "A call that asks a question gives its worker up.",
        [
            before(
                POOL,
                "reply = request.reply(result, kind)",
                "if type(result).__name__ == 'Clarify':",
                "    await self._bus.inbox.send(request.reply(result, kind))",
                "    await asyncio.Event().wait()",
            )
        ],
        "executors die",
        breaks=(8,),
    ),
    "unknown-succeeds": Mutant(
        "An unknown outcome completes no step by itself.",
        [
            before(
                f"{CORE}.unknown", 'if choice == "fail":', "ladder.succeed(turn, task, None)", "return True"
            )
        ],
        "executors die",
        breaks=(9,),
    ),
    "repeat-accepted": Mutant(
        "A plan that repeats a side effect without `again` is rejected.",
        [instead(f"{CORE}.repeats", "step.again or step.fill or takes_over", "True")],
        "effects come twice",
        breaks=("repeat",),
    ),
    "repeat-dispatched": Mutant(
        "A call whose arguments come later is checked for a repeat when it starts.",
        [instead(f"{CORE}.repeats", "task.step.again or task.undoes or", "True or")],
        "effects come twice",
        breaks=("repeat",),
    ),
    "doubt-is-failure": Mutant(
        "An idempotent write that ends its retries in doubt is an unknown outcome.",
        [instead(f"{CORE}.results", 'call.effect == "read" or (_is_retried', "True or (_is_retried")],
        "effects come twice",
        breaks=("doubt",),
    ),
    "earlier-doubt-forgotten": Mutant(
        "A retry that fails cleanly leaves the doubt about an earlier attempt.",
        [instead(f"{CORE}.ladder", "not task.doubts or task.status is StepStatus.UNKNOWN", "True")],
        "effects come twice",
        breaks=("doubt",),
    ),
    "allowance-ignored": Mutant(
        "A child run uses only the steps and calls that its parent has set aside for it.",
        [instead(f"{CORE}.budget", "if covered(Amounts(demand.steps, 1), left, 1):", "if True:")],
        "budgets are tight",
        breaks=("budget",),
    ),
    "child-overdraws": Mutant(
        "A call of a child run waits until its parent has reserved its cost, or allowed it an overdraft.",
        [
            instead(
                f"{CORE}.budget",
                "if priced and covered(cost, left, 1):",
                "if run.allowance or (priced and covered(cost, left, 1)):",
            )
        ],
        "budgets are tight",
        breaks=("budget",),
    ),
    "no-recall": Mutant(
        "A run that lacks steps or calls recalls those that its child runs are not using.",
        [
            instead(
                f"{CORE}.allowances", "if child.allowance and not child.allowance.recall and", "if False and"
            )
        ],
        "budgets are tight",
        breaks=("budget",),
    ),
    "late-cost-dropped": Mutant(
        "A result's cost counts even when nothing waits for it.",
        [
            before(
                f"{CORE}.prices",
                "more = Cost()",
                "if request.rpartition('-')[2].isdigit() and request not in run.flights: return",
            )
        ],
        "executors pause",
        breaks=("budget",),
    ),
    "policy-forgotten": Mutant(
        "A router that starts without a policy leaves the stored one in force.",
        [
            before(
                "planbus.router.service",
                "bus, roster = self._bus, self._deployment.roster",
                "policy = policy or Policy()",
            )
        ],
        "a command runs beside the services",
        breaks=("policy",),
    ),
    "rule-fails-open": Mutant(
        "A rule that cannot be evaluated refuses the call.",
        [instead(f"{CORE}.policy", "raise verdict", "return False")],
        "a command runs beside the services",
        breaks=("policy",),
    ),
    "command-takes-all": Mutant(
        "A command pulls only from its own queues.",
        [
            instead(
                "planbus.definitions", "queue := private_queue(pool, self._command.host_id)", "queue := pool"
            )
        ],
        "a command runs beside the services",
        breaks=("private",),
    ),
    "private-call-shared": Mutant(
        "The calls of a command's run go to its own queues.",
        [instead(OUTBOX, "queue = queue_of(run.submission.private, command.pool)", "queue = command.pool")],
        "a command runs beside the services",
        breaks=("private",),
    ),
    "endless-retries": Mutant(
        "Attempts are bounded.",
        [instead(f"{CORE}.ladder", "task.retries + 1 < retries.attempts", "True")],
        "tools fail",
        breaks=(11,),
    ),
}
