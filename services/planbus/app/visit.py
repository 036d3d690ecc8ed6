"""Which runs a passing command serves."""

import secrets
from dataclasses import dataclass, field

from planbus_bus.queues import Delivery
from planbus_schemas.names import family


@dataclass(frozen=True)
class Visit:
    """`run --app` or `wait --app`. It leaves other commands' runs to their own code and folders."""

    run_id: str | None
    command: str = field(default_factory=lambda: secrets.token_hex(8))

    async def declines(self, delivery: Delivery, run_id: str | None, origin: str | None) -> bool:
        if origin in (None, self.command) or (
            run_id and self.run_id and family(run_id) == family(self.run_id)
        ):
            return False
        # At once at first, as that run's own command is likely to be pulling from the same queue.
        deliveries = delivery.counts()[0]
        await delivery.nak(0 if deliveries < 30 else 0.05 if deliveries < 70 else 1)
        return True
