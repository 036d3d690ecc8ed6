"""The rules of the executor and the planner."""

from simulator.surgery import Mutant, before, instead

ADMISSION = "planbus.executor.admission"
POOL = "planbus.executor.pool"
INVOCATION = "planbus.executor.invocation"


MUTANTS = {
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
        [instead(ADMISSION, "other := await self.claim(delivery, pool, run_id, call)", "other := None")],
        "executors die",
        breaks=(3,),
    ),
    "deadline-before-claim": Mutant(
        "The executor checks `not_after` after it has claimed.",
        [
            before(
                ADMISSION, "withdrawn = call.id in self._withdrawn", "late = time.time() > call.not_after"
            ),
            instead(ADMISSION, "if time.time() > call.not_after:", "if late:"),
        ],
        "deadlines are short",
        breaks=(11,),
    ),
    "lost-shares-id": Mutant(
        "A lost attempt is reported under another message id than its true result.",
        [instead(POOL, "decision, decision.failure.code)", 'decision, "result")')],
        "executors pause",
        breaks=(3,),
    ),
    "bystander-acks": Mutant(
        "An executor that finds the call running elsewhere does not acknowledge it.",
        [
            instead(POOL, "return await delivery.release()", "return await delivery.ack()"),
            instead(POOL, "(delivery.release() if", "(delivery.ack() if"),
        ],
        "leases lapse",
        breaks=(2,),
    ),
    "dead-holder-ignored": Mutant(
        "An executor that finds a claim whose holder is gone reports the attempt lost.",
        [before(ADMISSION, "return lost(call.id", "return ClaimResult.DROP")],
        "executors die",
        breaks=(2,),
    ),
    "holder-not-asked": Mutant(
        "An executor that finds another's claim asks its holder first.",
        [before(ADMISSION, 'if status == "held":', 'status = "gone"')],
        "leases lapse",
        breaks=("alarm",),
    ),
    "copy-raises-alarm": Mutant(
        "A claim names its message, so that a second copy of the call is dropped.",
        [instead(ADMISSION, " or other.seq != seq", "")],
        "routers die",
        covered="The copy still meets the claim and cannot start. At worst it raises a false alarm.",
    ),
    "reads-never-claim": Mutant(
        "A read that has queued checks for a withdrawal, and one that runs long claims late.",
        [
            instead(ADMISSION, "if not self.fresh(call) and", "if False and"),
            instead(POOL, "if not claimed and", "if False and"),
        ],
        "plans change",
        covered="A read that runs after its withdrawal changes nothing, and its result is dropped. "
        "The rule saves work.",
    ),
    "stricter-runs": Mutant(
        "An executor whose tool is stricter than the review refuses the call.",
        [instead(INVOCATION, "is_stricter(spec, call.effect, call.idempotent)", "False")],
        "a deploy is rolling",
        breaks=(6,),
    ),
    "once-unmarked": Mutant(
        "A `once` is marked as begun before its effect.",
        [instead("planbus.executor.backend", '{"begun": self._call.attempt}', "{}")],
        "executors die",
        breaks=(3,),
    ),
    "grant-ignored": Mutant(
        "An executor enforces its own grant.",
        [before(INVOCATION, "if is_stricter(", "grant = None")],
        "a deploy is rolling",
        breaks=(5,),
    ),
    "question-holds-worker": Mutant(
        "A call that asks a question frees its worker.",
        [
            before(
                POOL,
                "reply, headers = request.reply(result, kind)",
                "if type(result).__name__ == 'Clarify':",
                "    await self._bus.inbox.send(request.reply(result, kind))",
                "    await asyncio.Event().wait()",
            )
        ],
        "executors die",
        breaks=(8,),
    ),
}
