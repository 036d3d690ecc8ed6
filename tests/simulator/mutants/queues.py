"""The rules by which a held call is released once, and within its tenant's limit."""

from simulator.surgery import Mutant, before, instead

HELD = "planbus_bus.stores.held_calls"
RELEASER = "planbus.router.releaser"
THEME = "tenants queue"

MUTANTS = {
    "held-deleted-first": Mutant(
        "A held call is deleted only once it is in the live queue.",
        [
            before(
                HELD,
                "await self._js.store_all(messages)",
                "await asyncio.gather(*(self._js.delete(self._stream, each.seq) for each in requests))",
            )
        ],
        THEME,
        breaks=(2,),
    ),
    "release-unfenced": Mutant(
        "A router releases a call that has a limit only if no other has done so since it counted.",
        [instead(RELEASER, "return self._waiting.put_back(taken)", "pass")],
        THEME,
        breaks=("quota",),
    ),
}
