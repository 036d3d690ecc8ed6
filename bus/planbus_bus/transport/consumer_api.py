"""Creates, inspects and limits the durable consumers of a stream."""

import re
from collections.abc import AsyncIterator
from typing import Any

from planbus_bus.transport.api import JetStreamApi, Refused
from planbus_schemas.errors import PlanbusError

#: A consumer's `ack_wait`: a message is delivered again unless its lease is renewed within this time.
LEASE_SECONDS = 3.0
NO_CONSUMER, TOO_MANY_CONSUMERS, _TOO_MANY_UNACKED = 10014, 10026, 10121


def consumer_config(name: str, subject: str, **more: Any) -> dict[str, Any]:
    return {
        "durable_name": name,
        "filter_subject": subject,
        "ack_policy": "explicit",
        "ack_wait": int(LEASE_SECONDS * 1e9),
        "max_ack_pending": -1,
        "max_waiting": 16_384,
        **more,
    }


async def ensure_consumer(js: JetStreamApi, stream: str, config: dict[str, Any]) -> dict[str, Any]:
    """Create the consumer unless it exists, and return the configuration that it really has."""
    # The server answers info requests only while it has no other API requests. Asking for info first
    # puts us in that queue, so that creating thousands of consumers does not starve the other clients in it.
    found = await consumer_info(js, stream, config["durable_name"])
    return dict(found["config"]) if found else await create(js, stream, config)


async def create(js: JetStreamApi, stream: str, config: dict[str, Any]) -> dict[str, Any]:
    try:
        return await _put(js, stream, config, "create")
    except Refused:
        # Another process may just have created it, with other settings.
        if found := await consumer_info(js, stream, config["durable_name"]):
            return dict(found["config"])
        raise


async def limit_consumer(js: JetStreamApi, stream: str, config: dict[str, Any]) -> None:
    """Give the consumer the `max_ack_pending` of `config`, and keep whatever else an operator has set."""
    real = await ensure_consumer(js, stream, config)
    if real.get("max_ack_pending") != config["max_ack_pending"]:
        await _put(js, stream, real | {"max_ack_pending": config["max_ack_pending"]}, "")


async def consumer_info(js: JetStreamApi, stream: str, name: str) -> dict[str, Any] | None:
    try:
        return await js.api(f"CONSUMER.INFO.{stream}.{name}")
    except Refused as refusal:
        if refusal.code != NO_CONSUMER:
            raise
        return None


async def list_consumers(js: JetStreamApi, stream: str) -> AsyncIterator[dict[str, Any]]:
    offset = 0
    while page := (await js.api(f"CONSUMER.LIST.{stream}", {"offset": offset})).get("consumers"):
        for info in page:
            yield info
        offset += len(page)


async def _put(js: JetStreamApi, stream: str, config: dict[str, Any], action: str) -> dict[str, Any]:
    body = {"stream_name": stream, "config": config, "action": action}
    try:
        return dict((await js.api(f"CONSUMER.CREATE.{stream}.{config['durable_name']}", body))["config"])
    except Refused as refusal:
        # A limit in the server's configuration can be learned only from this error.
        limit = refusal.code == _TOO_MANY_UNACKED and re.search(r"limit of (\d+)", str(refusal))
        if not limit or int(limit[1]) == config["max_ack_pending"]:
            raise
        return await _put(js, stream, config | {"max_ack_pending": int(limit[1])}, action)


def explain_refusal(error: PlanbusError) -> str:
    """The cause and the fix, without the consumer's name, so that equal causes are reported once."""
    if isinstance(error, Refused) and error.code == TOO_MANY_CONSUMERS:
        return (
            'JetStream says "maximum consumers limit reached". Each tool takes one. Raise max_consumers of '
            "the account or the stream, or drop unused tools with `planbus tools --forget`."
        )
    return re.sub(r"(?<=CONSUMER\.)(CREATE|INFO)\.([^.]+)\.[^:\s]+", r"\1.\2", str(error))
