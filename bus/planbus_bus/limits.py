"""What a NATS account allows of JetStream, as the server reports it. Pure."""

import math
from typing import Any, NamedTuple


class Limits(NamedTuple):
    """For streams with one number of replicas. What has no limit is infinite."""

    consumers: float


def limits_of(account: dict[str, Any], replicas: int) -> Limits:
    """`account` is the answer to `$JS.API.INFO`."""
    limits = ((account.get("tiers") or {}).get(f"R{replicas}") or account)["limits"]
    return Limits(limits["max_consumers"] if limits.get("max_consumers", 0) > 0 else math.inf)
