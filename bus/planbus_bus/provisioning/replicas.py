"""How many copies the streams have."""

import logging
import os

from planbus_bus.provisioning.limits import limits_of
from planbus_bus.subjects import Subjects
from planbus_bus.transport.api import Refused
from planbus_bus.transport.connection import Connection
from planbus_bus.transport.jetstream import JetStream
from planbus_schemas.errors import BadInput

log = logging.getLogger("planbus.bus")

_ON_A_CLUSTER = 3
_MAX_REPLICAS = 5


def chosen_replicas() -> int | None:
    if not (text := os.environ.get("PLANBUS_REPLICAS", "").strip()):
        return None
    if text not in [str(number) for number in range(1, _MAX_REPLICAS + 1)]:
        raise BadInput(
            f"PLANBUS_REPLICAS is {text!r:.100}, and must be a number from 1 to {_MAX_REPLICAS}. "
            f"Unset it to have {_ON_A_CLUSTER} on a cluster, and 1 on a single server."
        )
    return int(text)


def wanted_replicas(connection: Connection) -> int:
    return chosen_replicas() or (_ON_A_CLUSTER if connection.clustered else 1)


async def review_replicas(js: JetStream, subjects: Subjects) -> None:
    """Streams with too few replicas get more only if PLANBUS_REPLICAS is set. None ever gets fewer."""
    if not js.connection.clustered:
        return
    wanted, short = wanted_replicas(js.connection), []
    for name in (await js.api("STREAM.NAMES", {"subject": f"{subjects.root}.>"})).get("streams") or ():
        config = (await js.api(f"STREAM.INFO.{name}"))["config"]
        if name.startswith(subjects.stream("")) and config["num_replicas"] < wanted:
            short.append(config)
    if short and not chosen_replicas():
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
