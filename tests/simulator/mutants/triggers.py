"""The rules by which one firing of a trigger is one run."""

from simulator.surgery import Mutant, before, instead

ROUTER = "planbus.router.triggers"
CONTROL = "planbus.triggers.control"
FIRINGS = "planbus.triggers.firings"
THEME = "triggers fire"
SUBMIT = "await bus.store_all([await bus.inbox.message(each) for each in envelopes])"

MUTANTS = {
    "position-before-submit": Mutant(
        "A trigger's position passes a fact or a message only once its run is in the inbox.",
        [
            before(
                ROUTER,
                SUBMIT,
                "await self._store(trigger, states.after_reading(state, batch.position, [], 0))",
            )
        ],
        THEME,
        breaks=(2,),
    ),
    "firing-id-not-derived": Mutant(
        "The id of a triggered run follows from what fired.",
        [instead(FIRINGS, "@r{fact.revision}", "@r{fact.revision}-{now}")],
        THEME,
        breaks=("trigger",),
    ),
    "time-submitted-undecided": Mutant(
        "The decision on a time is stored before its run is submitted.",
        [
            before(
                ROUTER,
                "await self._wait_for_storage([envelope_of(",
                "for each in after.pending:",
                "    await self._bus.inbox.send(envelope_of(trigger, after, each))",
            )
        ],
        THEME,
        breaks=("trigger",),
    ),
    "pending-cleared-first": Mutant(
        "A decided time stays in the trigger's state until its run is in the inbox.",
        [
            before(
                CONTROL, SUBMIT, "await bus.triggers.swap(trigger.key, replace(state, pending=[]), version)"
            )
        ],
        THEME,
        breaks=(2,),
    ),
    "unconditional-state": Mutant(
        "A write of a trigger's state names the version that its writer read.",
        [
            instead(
                ROUTER,
                "state, self._version))",
                "state, (await self._bus.triggers.get(trigger.key)).version))",
            )
        ],
        THEME,
        breaks=("trigger",),
    ),
}
