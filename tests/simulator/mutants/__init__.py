"""Each rule that the invariants rest on, how to remove it, and the check that then fails.

Most are rules of order. The others show that the checks of the remaining invariants can fail.
"""

from simulator.mutants import bus, core, direct, executor, queues, router, threads, triggers, waits

MUTANTS = router.MUTANTS | core.MUTANTS | executor.MUTANTS | bus.MUTANTS | threads.MUTANTS
MUTANTS |= triggers.MUTANTS | waits.MUTANTS | queues.MUTANTS | direct.MUTANTS
