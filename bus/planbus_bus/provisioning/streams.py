"""The streams of a namespace. The first process to connect creates them."""

import asyncio
import itertools
import logging
import math
import os
from typing import Any

from planbus_bus.provisioning.limits import MIN_STREAM_BYTES, Limits, limits_of, tiers_of
from planbus_bus.provisioning.partitions import transform
from planbus_bus.provisioning.store_format import METADATA
from planbus_bus.subjects import MERGED_AREAS, PARTITIONS, Subjects
from planbus_bus.transport.api import NAME_IN_USE, Refused, RetryBudget
from planbus_bus.transport.jetstream import JetStream
from planbus_schemas.errors import BadInput, PlanbusError, Unreachable

log = logging.getLogger("planbus.bus")

_AWAITED_TRIES = 30
_NO_PEERS, _NO_CLUSTER = 10005, 10074
_NO_RESERVATION, _NO_MORE_STREAMS = 10047, 10027
_OVER_LIMIT_SECONDS = 2.0
_OVER_LIMIT_FIX = "Raise the account's limit, or delete streams that it no longer needs."
#: In a stream's metadata, the `max_bytes` that planbus gave it.
_SIZE_KEY = "planbus.max_bytes"
_QUEUE = {"retention": "workqueue"}
_LATEST = {"max_msgs_per_subject": 1}
_DAY = 86_400 * 10**9
# Not `max_bytes`, which the server would reserve for each namespace.
_AGENT_LIMITS = {"max_msgs": 100_000, "max_msg_size": 260 << 10}
#: These have a consumer for each pool, subscription or agent. By default the server allows only 1,000.
_MANY_CONSUMERS = ("call", "log", "topic", "request")
MAX_CONSUMERS = 50_000
DEAD_LETTER_DAYS = 7
_CLUSTER_REPLICAS, _MAX_REPLICAS = 3, 5


class AccountLimitReached(PlanbusError):
    """The account's limits do not allow the namespace's streams."""


def stream_settings(subjects: Subjects) -> dict[str, dict[str, Any]]:
    root = subjects.root
    return {
        "inbox": {
            **_QUEUE,
            "subjects": [f"{root}.inbox.*.*.*"],
            "subject_transform": transform(subjects, PARTITIONS),
        },
        "call": _QUEUE,
        # Observers get only what was committed: a stale router's append reaches log.RUN but not events.RUN.
        "log": {"republish": {"src": f"{root}.log.>", "dest": f"{root}.events.>"}},
        "timer": {**_QUEUE, "allow_msg_schedules": True},
        "world": {
            "allow_atomic": True,
            "republish": {"src": f"{root}.world.fact.>", "dest": f"{root}.changed.>", "headers_only": True},
        },
        "claim": _LATEST,
        # A stored chunk cannot be replaced.
        "blob": {**_LATEST, "discard": "new", "discard_new_per_subject": True},
        # With a little history, so that a malformed message does not wipe out an entry.
        "registry": {"max_msgs_per_subject": 4},
        "run": _LATEST,
        "question": _LATEST,
        "aside": {"max_msgs": 10_000, "max_age": DEAD_LETTER_DAYS * _DAY, "max_msg_size": 64 << 10},
        # A notice is kept only until each durable subscription to its topic has acknowledged it.
        "topic": {**_AGENT_LIMITS, "retention": "interest", "max_age": 7 * _DAY},
        "request": {**_AGENT_LIMITS, **_QUEUE, "max_age": _DAY, "allow_msg_ttl": True, "discard": "new"},
    }


def _config(subjects: Subjects, area: str, limits: Limits) -> dict[str, Any]:
    config = {
        "name": subjects.stream(area),
        "subjects": [subjects.under(area)],
        "allow_direct": True,
        "num_replicas": limits.replicas,
        "metadata": METADATA,
        **stream_settings(subjects)[area],
    }
    if area == "claim" and subjects.merged:
        # Dead letters then expire by a TTL header.
        config |= {"subjects": [*map(subjects.under, (area, *MERGED_AREAS))], "allow_msg_ttl": True}
    # An account's own limit replaces the server's default, and a stream may not ask for more.
    if area in _MANY_CONSUMERS and limits.consumers == math.inf:
        config["max_consumers"] = MAX_CONSUMERS
    if limits.max_bytes_required:
        config |= {"max_bytes": MIN_STREAM_BYTES, "metadata": METADATA | {_SIZE_KEY: str(MIN_STREAM_BYTES)}}
        # The server allows no `discard: new` beside schedules, so `Timers` keeps that stream from filling.
        if area not in ("timer", "aside"):
            config |= {"discard": "new", "max_msgs": -1}
    return config


async def _missing(js: JetStream, subjects: Subjects) -> list[str]:
    """The areas whose streams do not exist yet. It also sets `subjects.merged`."""
    existing, claims = await js.streams_of(f"{subjects.root}.>"), subjects.stream("claim")
    separate = Subjects(subjects.namespace)
    if any(separate.stream(area) in existing for area in MERGED_AREAS):
        subjects.merged = False
    elif claims in existing:
        subjects.merged = claims in await js.streams_of(subjects.under(MERGED_AREAS[0]))
    return [area for area in subjects.areas() if subjects.stream(area) not in existing]


async def ensure_streams(js: JetStream, subjects: Subjects) -> None:
    """Create what is missing, or raise AccountLimitReached. A stream that exists keeps its settings."""
    wanted = _wanted_replicas(js)
    while await _missing(js, subjects):
        # In this order, a stream that another process creates meanwhile is not counted as used and needed.
        account = await js.api("INFO")
        if not (missing := await _missing(js, subjects)):
            return
        choices = [wanted] if _chosen_replicas() else tiers_of(account) or [wanted]
        if len(choices) > 1 and "claim" not in missing:
            choices = [(await js.api(f"STREAM.INFO.{subjects.stream('claim')}"))["config"]["num_replicas"]]
        choices.sort(key=lambda replicas: abs(replicas - wanted))
        limits, missing = _fit(subjects, missing, [limits_of(account, replicas) for replicas in choices])
        if "claim" in missing:
            # First and alone: if competing processes chose different layouts, this decides between them.
            await _create(js, _config(subjects, "claim", limits))
            continue
        await asyncio.gather(*(_create(js, _config(subjects, area, limits)) for area in missing))
        if limits.max_bytes_required:
            await grow_streams(js, subjects, limits.replicas)
        return


def _fit(subjects: Subjects, missing: list[str], choices: list[Limits]) -> tuple[Limits, list[str]]:
    """The first of the choices that the namespace fits, and the areas that need a stream under it."""
    is_new, shortfalls = len(missing) == len(subjects.areas()), []
    for limits in choices:
        if "claim" in missing and (subjects.merged or set(MERGED_AREAS) <= set(missing)):
            subjects.merged = limits.needs_merging
            missing = [area for area in subjects.areas() if area in missing or area in MERGED_AREAS]
        if not (shortfall := limits.shortfall(len(missing))):
            return limits, missing
        shortfalls.append(shortfall)
    what = f'Namespace "{subjects.namespace}"' + ("" if is_new else " lacks some of its streams, and")
    raise AccountLimitReached(f"{what} needs {'; or '.join(shortfalls)}. {_OVER_LIMIT_FIX}")


async def ensure_streams_or_wait(js: JetStream, subjects: Subjects) -> None:
    """For a service: report the account's limit as a problem, and wait for it to be raised."""
    while True:
        try:
            await ensure_streams(js, subjects)
            return js.connection.problems.clear(AccountLimitReached)
        except AccountLimitReached as error:
            js.connection.problems.report(AccountLimitReached, str(error))
        await asyncio.sleep(_OVER_LIMIT_SECONDS)


async def grow_streams(js: JetStream, subjects: Subjects, replicas: int) -> None:
    """Share out the account's storage as `max_bytes`. A size that an operator has set is left alone.

    The server would drop messages to meet a lower size, and an update cannot be made conditional. So no size
    is lowered, and sizes depend only on the account's limits, so that competing routers write the same ones.
    """
    while True:
        before = limits_of(await js.api("INFO"), replicas)
        infos = await asyncio.gather(*(js.api(f"STREAM.INFO.{subjects.stream(a)}") for a in subjects.areas()))
        if (limits := limits_of(await js.api("INFO"), replicas)).reserved == before.reserved:
            break
    configs = {
        area: config
        for area, config in zip(subjects.areas(), (info["config"] for info in infos), strict=True)
        if str(config["max_bytes"]) == config.get("metadata", {}).get(_SIZE_KEY)
    }
    budget = limits.budget(ours := sum(config["max_bytes"] for config in configs.values()))
    # With no limit on the account, the server's own may be lower than the budget.
    unlimited = limits.storage == math.inf
    while unlimited and budget > ours and not await could_reserve(js, subjects, budget - ours):
        budget //= 2
    for area, size in limits.sizes(configs, budget).items() if configs else ():
        if size > (config := configs[area])["max_bytes"]:
            larger = {"max_bytes": size, "metadata": config["metadata"] | {_SIZE_KEY: str(size)}}
            try:
                await js.api(f"STREAM.UPDATE.{config['name']}", config | larger)
            except Refused as refusal:
                log.warning("Cannot raise max_bytes of %s to %d: %s", config["name"], size, refusal)


async def could_reserve(js: JetStream, subjects: Subjects, size: int) -> bool:
    """Only a server outside a cluster ever gives False. The namespace's streams must exist."""
    # Another stream has its subject, so this one is never created. The refusal's code is the answer.
    name = subjects.stream("room")
    config = {"name": name, "subjects": [subjects.under("aside")], "max_bytes": size}
    try:
        await js.api(f"STREAM.CREATE.{name}", config)
    except Refused as refusal:
        return refusal.code != _NO_RESERVATION
    await js.api(f"STREAM.DELETE.{name}")
    return True


async def raise_consumer_limits(js: JetStream, subjects: Subjects) -> None:
    """Raise `max_consumers` on the streams for which neither an operator nor the account has set it."""
    for name in map(subjects.stream, _MANY_CONSUMERS):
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
    """For a user that may not create streams. A service waits for a router, and a command only briefly."""
    await js.connection.require(f"$JS.API.STREAM.INFO.{subjects.stream('registry')}")
    problem = f'Namespace "{subjects.namespace}" has no streams yet, and this user may not create them.'
    for tries in itertools.count():
        if not await _missing(js, subjects):
            return js.connection.problems.clear(await_streams)
        if tries >= _AWAITED_TRIES:
            if js.retry_timeout is not None:
                raise Unreachable(f"{problem} Start a router first.")
            js.connection.problems.report(await_streams, f"{problem} Waiting for a router.")
        await asyncio.sleep(0.1 if tries < _AWAITED_TRIES else 0.5)


async def _create(js: JetStream, config: dict[str, Any]) -> None:
    retries, address, replicas = RetryBudget(js), js.connection.address, config["num_replicas"]
    while True:
        try:
            await js.api(f"STREAM.CREATE.{config['name']}", config)
            return
        except Refused as refusal:
            if refusal.code == NAME_IN_USE:
                return
            if refusal.code == _NO_CLUSTER and _chosen_replicas():
                raise BadInput(
                    f"PLANBUS_REPLICAS is {replicas}, and the nats-server at {address} is in no cluster. "
                    "Unset it, or name a cluster in NATS_URL."
                ) from None
            if refusal.code == _NO_CLUSTER and replicas > 1:
                # A lone server can have a cluster's name, as a leaf node does.
                return await _create(js, config | {"num_replicas": 1})
            if refusal.code in (_NO_RESERVATION, _NO_MORE_STREAMS):
                raise AccountLimitReached(f"Cannot create {config['name']}. {refusal}") from None
            if refusal.code != _NO_PEERS:
                raise
        try:
            # The cluster may still be forming.
            await retries.pause(config["name"])
        except Unreachable:
            raise Unreachable(
                f"The cluster at {address} has no {replicas} nodes that are up and can store a stream. "
                "Start them all, or set PLANBUS_REPLICAS to the number of nodes that it has."
            ) from None


def _chosen_replicas() -> int | None:
    if not (text := os.environ.get("PLANBUS_REPLICAS", "").strip()):
        return None
    if text not in [str(number) for number in range(1, _MAX_REPLICAS + 1)]:
        raise BadInput(
            f"PLANBUS_REPLICAS is {text!r:.100}, and must be a number from 1 to {_MAX_REPLICAS}. "
            f"Unset it to have {_CLUSTER_REPLICAS} on a cluster, and 1 on a single server."
        )
    return int(text)


def _wanted_replicas(js: JetStream) -> int:
    return _chosen_replicas() or (_CLUSTER_REPLICAS if js.connection.clustered else 1)


async def review_replicas(js: JetStream, subjects: Subjects) -> None:
    """Streams with too few replicas get more only if PLANBUS_REPLICAS is set. None ever gets fewer."""
    if not js.connection.clustered:
        return
    wanted, short = _wanted_replicas(js), []
    for name in await js.streams_of(f"{subjects.root}.>"):
        config = (await js.api(f"STREAM.INFO.{name}"))["config"]
        if name.startswith(subjects.stream("")) and config["num_replicas"] < wanted:
            short.append(config)
    if short and not _chosen_replicas():
        limits = limits_of(await js.api("INFO"), wanted)
        needs = limits.tiered and limits.shortfall(len(short))
        log.warning(
            'Namespace "%s" has %d streams with fewer than %d replicas, so the loss of one node can stop it. '
            "%sStart a router with PLANBUS_REPLICAS=%d to add them, or set it to %d to keep them so.",
            *(subjects.namespace, len(short), wanted, f"It first needs {needs}. " if needs else "", wanted),
            min(each["num_replicas"] for each in short),
        )
        return
    for config in short:
        try:
            await js.api(f"STREAM.UPDATE.{config['name']}", config | {"num_replicas": wanted})
            log.info("Raised %s to %d replicas.", config["name"], wanted)
        except Refused as refusal:
            log.warning("Cannot raise %s to %d replicas: %s", config["name"], wanted, refusal)
