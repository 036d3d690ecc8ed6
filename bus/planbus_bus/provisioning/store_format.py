"""The format of a namespace's store as a whole, which its streams carry in their metadata."""

from typing import Any

from planbus_bus.subjects import Subjects
from planbus_bus.transport.jetstream import JetStream
from planbus_schemas.errors import PlanbusError

#: It goes up when an older planbus could do harm in the store. It covers subjects, and the chunks of blobs.
STORE_FORMAT = 2
METADATA = {"planbus.format": str(STORE_FORMAT)}
_RESTORING = "planbus.restoring"


async def _config(js: JetStream, subjects: Subjects) -> dict[str, Any]:
    # Every role may read the registry, so its stream's metadata stands for the whole store.
    config = (await js.api(f"STREAM.INFO.{subjects.stream('registry')}"))["config"]
    return {**config, "metadata": config.get("metadata") or {}}


async def check_store(js: JetStream, subjects: Subjects, *, restoring: bool = False) -> bool:
    """Raises unless this planbus may work in the store. True if a restore has begun and not finished."""
    metadata = (await _config(js, subjects))["metadata"]
    if (found := metadata.get("planbus.format", "1")) not in map(str, range(1, STORE_FORMAT + 1)):
        raise PlanbusError(
            f'The store of namespace "{subjects.namespace}" has format {found!r:.40}, and this planbus reads '
            f"up to {STORE_FORMAT}. Upgrade planbus."
        )
    if _RESTORING in metadata and not restoring:
        raise PlanbusError(
            f'A restore into namespace "{subjects.namespace}" is under way, or was interrupted. '
            "Wait for it, or run `planbus restore FILE` again."
        )
    return _RESTORING in metadata


async def has_older_format(js: JetStream, subjects: Subjects) -> bool:
    """Whether no router of this format has worked in the store yet."""
    return _is_older(await _config(js, subjects))


def _is_older(config: dict[str, Any]) -> bool:
    return int(config["metadata"].get("planbus.format", 1)) < STORE_FORMAT


async def upgrade_store(js: JetStream, subjects: Subjects) -> None:
    """The mark keeps earlier releases out. Of the data, only the index of runs is rewritten afterwards."""
    if _is_older(config := await _config(js, subjects)):
        config["metadata"] |= METADATA
        await js.api(f"STREAM.UPDATE.{config['name']}", config)


async def mark_restoring(js: JetStream, subjects: Subjects, *, under_way: bool) -> None:
    config = await _config(js, subjects)
    metadata = {key: text for key, text in config["metadata"].items() if key != _RESTORING}
    config["metadata"] = metadata | ({_RESTORING: "yes"} if under_way else {})
    await js.api(f"STREAM.UPDATE.{config['name']}", config)
