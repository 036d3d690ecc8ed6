"""A pool's backlog: the triggers that KEDA is given, and the same reading for local processes."""

import json
import math
import urllib.parse
import urllib.request
from typing import Any

from deployer.topology import SUBJECTS, Service
from planbus_bus.access.accounts import hub_account
from planbus_bus.stores.held_calls import held_consumer

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def triggers(service: Service) -> list[dict[str, str]]:
    """The metadata of each `nats-jetstream` trigger, but for the server's address."""
    return [trigger for pool in service.pools for trigger in _triggers_of(service, pool)]


def _triggers_of(service: Service, pool: str) -> list[dict[str, str]]:
    """One for the pool's live queue, and one for the calls that are held for their turn."""
    return [
        {
            "account": hub_account(SUBJECTS),
            "stream": SUBJECTS.stream("call"),
            "consumer": consumer,
            "lagThreshold": str(service.settings.concurrency),
            "activationLagThreshold": "0",
        }
        for consumer in (SUBJECTS.consumer(pool), held_consumer(SUBJECTS, pool))
    ]


def page(port: int, path: str) -> bytes | None:
    """None unless that port of the loopback answers with success."""
    try:
        with _DIRECT.open(f"http://127.0.0.1:{port}/{path}", timeout=2) as reply:
            return bytes(reply.read())
    except OSError:
        return None


def lag(trigger: dict[str, str], monitors: dict[str, int]) -> int | None:
    """Calls that wait or run, by the consumer's leader, as KEDA counts them. None if no leader answers."""
    query = urllib.parse.urlencode({"acc": trigger["account"], "consumers": "true", "config": "true"})
    for node, port in monitors.items():
        report = json.loads(page(port, f"jsz?{query}") or "{}")
        for account in _named(report, "account_details", trigger["account"]):
            for stream in _named(account, "stream_detail", trigger["stream"]):
                for consumer in _named(stream, "consumer_detail", trigger["consumer"]):
                    if consumer.get("cluster", {}).get("leader") == node:
                        return int(consumer["num_pending"] + consumer["num_ack_pending"])
    return None


def _named(report: Any, key: str, name: str) -> list[Any]:
    return [each for each in report.get(key) or () if each["name"] == name]


def backlog(service: Service, pool: str, monitors: dict[str, int]) -> int | None:
    lags = [lag(trigger, monitors) for trigger in _triggers_of(service, pool)]
    return None if None in lags else sum(filter(None, lags))


def needed(service: Service, monitors: dict[str, int]) -> int | None:
    """How many processes its backlog calls for, or None while that cannot be read."""
    wanted = service.replicas
    for pool in service.pools:
        if (calls := backlog(service, pool, monitors)) is None:
            return None
        wanted = max(wanted, math.ceil(calls / service.settings.concurrency))
    return min(wanted, service.settings.max_replicas)
