"""Creates, inspects and limits the durable consumers of a stream."""

import re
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
    """Gives its real configuration. One that exists is left as it is."""
    # The server answers requests for info only while it has no others. Asking first puts us in that line,
    # so that making thousands of consumers does not keep everybody else in it waiting.
    found = await consumer_info(js, stream, config["durable_name"])
    return dict(found["config"]) if found else await create_consumer(js, stream, config)


async def create_consumer(js: JetStreamApi, stream: str, config: dict[str, Any]) -> dict[str, Any]:
    try:
        return await _store_consumer(js, stream, config, "create")
    except Refused:
        # Another process may just have made it, with other settings.
        if found := await consumer_info(js, stream, config["durable_name"]):
            return dict(found["config"])
        raise


async def limit_consumer(js: JetStreamApi, stream: str, config: dict[str, Any]) -> None:
    """Give it the `max_ack_pending` of `config`, and keep whatever else an operator has set."""
    real = await ensure_consumer(js, stream, config)
    if real.get("max_ack_pending") != config["max_ack_pending"]:
        await _store_consumer(js, stream, real | {"max_ack_pending": config["max_ack_pending"]}, "")


async def consumer_info(js: JetStreamApi, stream: str, name: str) -> dict[str, Any] | None:
    try:
        return await js.api(f"CONSUMER.INFO.{stream}.{name}")
    except Refused as refusal:
        if refusal.code != NO_CONSUMER:
            raise
        return None


async def _store_consumer(
    js: JetStreamApi, stream: str, config: dict[str, Any], action: str
) -> dict[str, Any]:
    body = {"stream_name": stream, "config": config, "action": action}
    try:
        return dict((await js.api(f"CONSUMER.CREATE.{stream}.{config['durable_name']}", body))["config"])
    except Refused as refusal:
        # Only the refusal tells of a limit that is the server's own.
        most = refusal.code == _TOO_MANY_UNACKED and re.search(r"limit of (\d+)", str(refusal))
        if not most or int(most[1]) == config["max_ack_pending"]:
            raise
        return await _store_consumer(js, stream, config | {"max_ack_pending": int(most[1])}, action)


def explain_refusal(error: PlanbusError) -> str:
    """Why a consumer cannot be made, and the fix, in words that are the same for every consumer."""
    if isinstance(error, Refused) and error.code == TOO_MANY_CONSUMERS:
        return (
            'JetStream says "maximum consumers limit reached". Each tool takes one. Raise max_consumers of '
            "the account or the stream, or drop unused tools with `planbus tools --forget`."
        )
    return re.sub(r"(?<=CONSUMER\.)(CREATE|INFO)\.([^.]+)\.[^:\s]+", r"\1.\2", str(error))
