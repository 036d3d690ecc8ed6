"""What a NATS account allows of JetStream, and how a namespace fits into that. Pure."""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

from planbus_bus.subjects import AREAS, MERGED_AREAS, PARTITIONS

#: The `max_bytes` of a new stream, where the account requires one. It holds a few of the largest messages.
MIN_STREAM_BYTES = 1 << 20
_WEIGHTS = {"log": 30, "blob": 30, "world": 10, "inbox": 8, "call": 8, "claim": 6, "timer": 3, "registry": 2}
# What a namespace reserves of an account that requires `max_bytes` and does not limit their sum.
_UNLIMITED_BYTES = 10 << 30
_MIN_STREAMS = len(AREAS) - len(MERGED_AREAS)


class Limits(NamedTuple):
    """For streams with one number of replicas. Bytes are those of one replica. Unlimited is `inf`."""

    replicas: int
    #: Whether the account has separate limits for each number of replicas.
    tiered: bool
    consumers: float
    streams: float
    streams_used: int
    storage: float
    stored: int
    reserved: int
    stream_bytes: float
    max_bytes_required: bool

    @property
    def needs_merging(self) -> bool:
        """Whether a stream for each area would not fit, or would shut a second namespace out."""
        return self.streams < 2 * len(AREAS) or self.streams - self.streams_used < len(AREAS)

    def shortfall(self, streams: int) -> str | None:
        """What the account lacks for that many more streams. None if they fit."""
        kind = f" with {self.replicas} replica{'s' * (self.replicas > 1)}" * self.tiered
        if not self.storage:
            return f"file storage for streams{kind}, and the account allows none"
        if streams > self.streams - self.streams_used:
            used = f", of which {self.streams_used} are in use" * bool(self.streams_used)
            return f"{streams} streams{kind}, and the account allows {self.streams}{used} (max_streams)"
        if self.consumers < PARTITIONS:
            return (
                f"{PARTITIONS} consumers on a stream{kind}, "
                f"and the account allows {self.consumers} (max_consumers)"
            )
        if self.max_bytes_required and self.stream_bytes < MIN_STREAM_BYTES:
            return (
                f"streams{kind} of {format_bytes(MIN_STREAM_BYTES)}, "
                f"and the account allows {format_bytes(self.stream_bytes)} (storage_max_stream_bytes)"
            )
        if self.max_bytes_required and streams * MIN_STREAM_BYTES > self.storage - self.reserved:
            return (
                f"{format_bytes(streams * MIN_STREAM_BYTES)} for its streams{kind}, and the account allows "
                f"{format_bytes(self.storage)}, of which {format_bytes(self.reserved)} are reserved "
                "(max_storage)"
            )
        return None

    def budget(self, ours: int) -> int:
        """The bytes to reserve, of which `ours` already are. Half the account, if two namespaces fit."""
        if self.storage == math.inf:
            return _UNLIMITED_BYTES
        share = self.storage / (2 if self.streams >= 2 * _MIN_STREAMS else 1)
        return int(min(share, self.storage - self.reserved + ours))

    def sizes(self, areas: Collection[str], budget: int) -> dict[str, int]:
        """The `max_bytes` of each area's stream."""
        weights = {area: _WEIGHTS.get(area, 1) for area in areas}
        unit = max(budget - MIN_STREAM_BYTES * len(areas), 0) // sum(weights.values())
        return {area: int(min(MIN_STREAM_BYTES + unit * n, self.stream_bytes)) for area, n in weights.items()}


def limits_of(account: dict[str, Any], replicas: int) -> Limits:
    """`account` is the reply to `$JS.API.INFO`."""
    tiers = account.get("tiers")
    usage = tiers.get(f"R{replicas}", {"limits": {"max_storage": 0}}) if tiers else account
    limits = usage["limits"]

    def limit(key: str) -> float:
        return limits[key] if limits.get(key, 0) > 0 else math.inf

    # An account's limit counts every replica, unless it is a tier's.
    storage = limits["max_storage"] // (1 if tiers else replicas)
    return Limits(
        replicas=replicas,
        tiered=bool(tiers),
        consumers=limit("max_consumers"),
        streams=limit("max_streams"),
        streams_used=usage.get("streams", 0),
        storage=storage if storage >= 0 else math.inf,
        stored=usage.get("storage", 0) // replicas,
        reserved=usage.get("reserved_storage", 0),
        stream_bytes=limit("storage_max_stream_bytes"),
        max_bytes_required=limits.get("max_bytes_required", False),
    )


def tiers_of(account: dict[str, Any]) -> list[int]:
    """The numbers of replicas that the account has limits for, highest first."""
    return sorted((int(name[1:]) for name in account.get("tiers") or ()), reverse=True)


def format_bytes(count: float) -> str:
    return f"{count / 2**20:,.1f} MiB" if count >= 2**20 else f"{count / 2**10:.0f} KiB"
