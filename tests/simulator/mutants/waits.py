"""The rules by which a wait misses no value of its key, and leaves no watch behind."""

from simulator.surgery import Mutant, before, instead

OUTBOX = "planbus.router.outbox"
WATCHES = "planbus_bus.stores.watches"
THEME = "runs wait for facts"
_TIMEOUT = 'Failure(Code.TIMEOUT, "too late", Layer.ROUTER), "wait.timeout"'
_KEYS_READ = "[key for key in run.fact_waits.by_key if self.run.fact_waits.since(key) is not None]"

MUTANTS = {
    "wait-reads-present": Mutant(
        "A read for a wait brings every version since the last read.",
        [instead("planbus.router.fact_reads", "run.fact_waits.since(key)", "None")],
        THEME,
        breaks=(2, "wait"),
    ),
    "no-read-at-deadline": Mutant(
        "A wait's key is read once more when its time is up.",
        [
            instead(
                "planbus.router.core.fact_waits",
                "turn.emit(e.WaitDue(step=wait.name))",
                f"step_outcomes.fall_back(turn, wait.task, {_TIMEOUT})",
            )
        ],
        THEME,
        breaks=("wait",),
    ),
    "one-watch-id": Mutant(
        "A new watch of a key has a new message id.",
        [instead(WATCHES, "{subject}.{watch.generation}", "{subject}")],
        THEME,
        breaks=(2,),
    ),
    "later-watch-removed": Mutant(
        "The removal of a watch spares one of a later generation.",
        [instead(WATCHES, ".generation < generation", ".generation < generation + 10**6")],
        THEME,
        breaks=(2,),
    ),
    "watch-outlives-wait": Mutant(
        "A watch is removed when its last wait ends.",
        [instead(OUTBOX, "command.keys or []", "[]")],
        THEME,
        breaks=("wait",),
    ),
    "wait-read-before-watch": Mutant(
        "A wait's key is watched before it is read.",
        [
            instead(OUTBOX, "self._store_watches(command.keys)", "self._store_watches(())"),
            before(OUTBOX, "for child in self._to_poll:", f"await self._store_watches({_KEYS_READ})"),
        ],
        THEME,
        breaks=(2,),
    ),
}
