"""How many partitions a namespace's inbox has. A run's partition only decides which router gets it."""

import os
import re
from typing import Any

from planbus_bus.subjects import PARTITIONS, Subjects
from planbus_bus.transport import consumer_api
from planbus_bus.transport.api import Refused
from planbus_bus.transport.jetstream import JetStream
from planbus_schemas.errors import BadInput, PlanbusError

MAX_UNACKED = 512
_MAX_PARTITIONS = 64


def transform(subjects: Subjects, count: int) -> dict[str, str]:
    """Senders publish to inbox.KIND.SENDER.RUN, and the server adds the run's partition."""
    tokens = "{{partition(%d,3)}}.{{wildcard(1)}}.{{wildcard(2)}}.{{wildcard(3)}}" % count  # noqa: UP031
    return {"src": f"{subjects.root}.inbox.*.*.*", "dest": f"{subjects.root}.part.{tokens}"}


def consumer_of(subjects: Subjects, index: int) -> dict[str, Any]:
    priority: dict[str, Any] = {"priority_groups": ["routers"], "priority_policy": "prioritized"}
    name, subject = f"part{index}", subjects.under(f"part.{index}")
    return consumer_api.consumer_config(name, subject, max_ack_pending=MAX_UNACKED, **priority)


def _chosen() -> int:
    text = os.environ.get("PLANBUS_PARTITIONS", "").strip() or str(PARTITIONS)
    if text not in map(str, range(PARTITIONS, _MAX_PARTITIONS + 1)):
        raise BadInput(
            f"PLANBUS_PARTITIONS is {text!r:.100}, and must be a number from {PARTITIONS} to "
            f"{_MAX_PARTITIONS}. Unset it to keep the partitions that the namespace has."
        )
    return int(text)


async def review_partitions(js: JetStream, subjects: Subjects) -> int:
    """Adds partitions up to PLANBUS_PARTITIONS, and returns how many must be pulled."""
    stream, chosen = subjects.stream("inbox"), _chosen()
    info = await js.api(f"STREAM.INFO.{stream}")
    found = re.search(r"partition\((\d+)", info["config"].get("subject_transform", {}).get("dest", ""))
    count = int(found[1]) if found else PARTITIONS
    if chosen > count:
        try:
            # The consumers first, so that no message goes where an account's limit allows none.
            for index in range(chosen):
                await consumer_api.ensure_consumer(js, stream, consumer_of(subjects, index))
            larger = {"subject_transform": transform(subjects, chosen)}
            await js.api(f"STREAM.UPDATE.{stream}", info["config"] | larger)
        except Refused as refusal:
            why = consumer_api.explain_refusal(refusal)
            raise PlanbusError(f"Cannot have the {chosen} partitions of PLANBUS_PARTITIONS: {why}") from None
        count = chosen
    if info["state"].get("consumer_count", 0) > count:
        # Of two routers that raise the count at once, the lower may win and leave messages beyond it.
        names = (await js.api(f"CONSUMER.NAMES.{stream}"))["consumers"] or ()
        count = max([count, *(index + 1 for index in range(_MAX_PARTITIONS) if f"part{index}" in names)])
    return count
