"""The streams of a namespace. Whoever connects first creates them."""

import asyncio
import itertools
import logging
import math
from typing import Any

from planbus_bus.formats import METADATA
from planbus_bus.jetstream import JetStream, Patience, Refused
from planbus_bus.limits import limits_of
from planbus_bus.replicas import chosen_replicas, wanted_replicas
from planbus_bus.subjects import PARTITIONS, Subjects
from planbus_schemas.errors import BadInput, Unreachable

log = logging.getLogger("planbus.bus")

_AWAITED_TRIES = 30
_NAME_IN_USE, _NO_PEERS, _NO_CLUSTER = 10058, 10005, 10074
_QUEUE = {"retention": "workqueue"}
_LATEST = {"max_msgs_per_subject": 1}
_DAY = 86_400 * 10**9
# Not `max_bytes`, which the server would reserve for each namespace.
_FREE = {"max_msgs": 100_000, "max_msg_size": 260 << 10}
#: These have a consumer for each pool, subscription or agent. Unless told a number, the server allows 1,000.
_CONSUMED = ("call", "log", "topic", "request")
MAX_CONSUMERS = 50_000


def _shapes(subjects: Subjects) -> dict[str, dict[str, Any]]:
    root = subjects.root
    partitioned = "{{partition(%d,3)}}.{{wildcard(1)}}.{{wildcard(2)}}.{{wildcard(3)}}" % PARTITIONS  # noqa: UP031
    return {
        # Senders publish to inbox.KIND.SENDER.RUN, and the server adds the run's partition.
        "inbox": {
            **_QUEUE,
            "subjects": [f"{root}.inbox.*.*.*"],
            "subject_transform": {
                "src": f"{root}.inbox.*.*.*",
                "dest": f"{root}.part.{partitioned}",
            },
        },
        "call": _QUEUE,
        # Observers hear only what was committed: a stale router's append reaches log.RUN but not events.RUN.
        "log": {"republish": {"src": f"{root}.log.>", "dest": f"{root}.events.>"}},
        "timer": {**_QUEUE, "allow_msg_schedules": True},
        "world": {
            "allow_atomic": True,
            "republish": {"src": f"{root}.world.fact.>", "dest": f"{root}.changed.>", "headers_only": True},
        },
        "claim": _LATEST,
        # Nobody can replace a chunk.
        "blob": {**_LATEST, "discard": "new", "discard_new_per_subject": True},
        # With a little history, so that junk does not wipe an entry out.
        "registry": {"max_msgs_per_subject": 4},
        "run": _LATEST,
        "question": _LATEST,
        "aside": {"max_msgs": 10_000, "max_age": 7 * _DAY, "max_msg_size": 64 << 10},
        # A notice is kept only until each durable subscription to its topic has had it.
        "topic": {**_FREE, "retention": "interest", "max_age": 7 * _DAY},
        "request": {**_FREE, **_QUEUE, "max_age": _DAY, "allow_msg_ttl": True, "discard": "new"},
    }


async def ensure_streams(js: JetStream, subjects: Subjects) -> None:
    """Create what is missing. A stream that exists is left as its operator has set it."""
    replicas = wanted_replicas(js.connection)
    names = await js.api("STREAM.NAMES", {"subject": f"{subjects.root}.>"})
    existing = set(names.get("streams") or ())
    missing = {a: shape for a, shape in _shapes(subjects).items() if subjects.stream(a) not in existing}
    if not missing:
        return
    limits = limits_of(await js.api("INFO"), replicas)

    async def create(area: str, shape: dict[str, Any]) -> None:
        name = subjects.stream(area)
        config = {"name": name, "subjects": [subjects.under(area)], "allow_direct": True, **shape}
        # An account's own limit replaces the server's default, and a stream may not ask for more.
        if area in _CONSUMED and limits.consumers == math.inf:
            config["max_consumers"] = MAX_CONSUMERS
        await _create(js, config | {"num_replicas": replicas, "metadata": METADATA})

    await asyncio.gather(*(create(area, shape) for area, shape in missing.items()))


async def raise_consumer_limits(js: JetStream, subjects: Subjects) -> None:
    """On the streams for which neither an operator nor the account has set one."""
    for name in map(subjects.stream, _CONSUMED):
        config = (await js.api(f"STREAM.INFO.{name}"))["config"]
        if config.get("max_consumers", 0) > 0:
            continue
        if limits_of(await js.api("INFO"), config["num_replicas"]).consumers < math.inf:
            return
        try:
            await js.api(f"STREAM.UPDATE.{name}", config | {"max_consumers": MAX_CONSUMERS})
        except Refused as refusal:
            log.warning("Cannot raise max_consumers of %s to %d: %s", name, MAX_CONSUMERS, refusal)


async def await_streams(js: JetStream, subjects: Subjects) -> None:
    """For a user that may not create them. A service waits for a router, and a command only briefly."""
    await js.connection.require(f"$JS.API.STREAM.INFO.{subjects.stream('registry')}")
    wanted = {subjects.stream(area) for area in _shapes(subjects)}
    lack = f'Namespace "{subjects.namespace}" has no streams yet, and this user may not create them.'
    for tries in itertools.count():
        names = await js.api("STREAM.NAMES", {"subject": f"{subjects.root}.>"})
        if wanted <= set(names.get("streams") or ()):
            return
        if tries == _AWAITED_TRIES:
            if js.patience is not None:
                raise Unreachable(f"{lack} Start a router first.")
            log.warning("%s Waiting for a router.", lack)
        await asyncio.sleep(0.1 if tries < _AWAITED_TRIES else 0.5)


async def _create(js: JetStream, config: dict[str, Any]) -> None:
    patience, address, replicas = Patience(js), js.connection.address, config["num_replicas"]
    while True:
        try:
            await js.api(f"STREAM.CREATE.{config['name']}", config)
            return
        except Refused as refusal:
            if refusal.code == _NAME_IN_USE:
                return
            if refusal.code == _NO_CLUSTER and chosen_replicas():
                raise BadInput(
                    f"PLANBUS_REPLICAS is {replicas}, and the nats-server at {address} is in no cluster. "
                    "Unset it, or name a cluster in NATS_URL."
                ) from None
            if refusal.code == _NO_CLUSTER and replicas > 1:
                # A lone server can have a cluster's name, as a leaf node does.
                return await _create(js, config | {"num_replicas": 1})
            if refusal.code != _NO_PEERS:
                raise
        try:
            # The cluster may still be forming.
            await patience.pause(config["name"])
        except Unreachable:
            raise Unreachable(
                f"The cluster at {address} has no {replicas} nodes that are up and have room for a stream. "
                "Start them all, or set PLANBUS_REPLICAS to the number of nodes that it has."
            ) from None
