"""The rules by which a thread's message reaches exactly one run."""

from simulator.surgery import Mutant, before, instead

THREADS = "planbus.router.threads"
OUTBOX = "planbus.router.outbox"
THEME = "users talk"

MUTANTS = {
    "end-starts-nothing": Mutant(
        "A router that ends a thread's run then looks for a waiting message.",
        [instead(OUTBOX, "self._advances_thread = True", "pass")],
        THEME,
        breaks=(2,),
    ),
    "message-acked-first": Mutant(
        "A thread's message is acknowledged once its run has been woken or submitted.",
        [before(THREADS, "await advance(bus, thread)", "await delivery.ack()")],
        THEME,
        breaks=(2,),
    ),
    "next-run-early": Mutant(
        "A thread's next run starts only after the last one's final entry.",
        [instead(THREADS, "last(thread)) and not last.final:", "last(thread)) and False:")],
        THEME,
        breaks=("thread",),
    ),
    "entry-before-withdrawal": Mutant(
        "A message's entry is written after the withdrawals that it causes.",
        [instead(OUTBOX, "self._syncs_thread = True", "await threads.sync(bus, run)")],
        THEME,
        breaks=("thread",),
    ),
}
