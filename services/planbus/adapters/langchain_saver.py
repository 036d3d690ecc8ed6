"""A LangGraph checkpointer that holds only the latest checkpoints, and gives them as JSON."""

import base64
from collections.abc import Sequence
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    copy_checkpoint,
)
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

_SERDE = JsonPlusSerializer()


def dump(value: Any) -> Any:
    """A list is kept item by item, so that one that grows is not stored again."""
    if type(value) is list:
        return [dump(each) for each in value]
    kind, data = _SERDE.dumps_typed(value)
    return f"{kind}:{base64.b64encode(data).decode()}"


def load(data: Any) -> Any:
    if isinstance(data, list):
        return [load(each) for each in data]
    kind, _, text = data.partition(":")
    return _SERDE.loads_typed((kind, base64.b64decode(text)))


class Saver(BaseCheckpointSaver[int]):
    """`state` is by namespace: the agent's is "", and each sub-agent's run has another."""

    def __init__(self, state: dict[str, Any] | None = None, messages: Sequence[Any] = ()) -> None:
        super().__init__()
        self._state = dict(state or {})
        if root := self._state.get(""):
            self._state[""] = root | {"values": root["values"] | {"messages": list(messages)}}
        # By namespace and checkpoint, as a write may come before its checkpoint does.
        self._writes = {
            (name, each["checkpoint"]["id"]): each["writes"] for name, each in self._state.items()
        }

    def saved(self) -> tuple[dict[str, Any], list[Any]]:
        """The state, and apart from it the agent's messages."""
        state = {
            name: each | {"writes": self._writes.get((name, each["checkpoint"]["id"]), {})}
            for name, each in self._state.items()
        }
        # A sub-agent's namespace starts with the task that runs it.
        tasks = {task for task, _, _ in state[""]["writes"].values()}
        state = {name: each for name, each in state.items() if not name or any(it in name for it in tasks)}
        values = state[""]["values"] = dict(state[""]["values"])
        return state, values.pop("messages", [])

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        if (saved := self._state.get(name := config["configurable"].get("checkpoint_ns", ""))) is None:
            return None
        values = {channel: load(value) for channel, value in saved["values"].items()}
        checkpoint = copy_checkpoint(saved["checkpoint"] | {"channel_values": values})
        writes = self._writes.get((name, checkpoint["id"]), {}).values()
        pending = [(task, channel, load(value)) for task, channel, value in writes]
        return CheckpointTuple(_at(config, checkpoint), checkpoint, load(saved["metadata"]), None, pending)

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        rest: dict[str, Any] = dict(copy_checkpoint(checkpoint))
        name = config["configurable"].get("checkpoint_ns", "")
        old = self._state.get(name, {}).get("values", {})
        values = {
            channel: old[channel] if channel in old and channel not in new_versions else dump(value)
            for channel, value in rest.pop("channel_values").items()
        }
        self._state[name] = {"checkpoint": rest, "values": values, "metadata": dump(metadata)}
        return _at(config, checkpoint)

    def put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        where = config["configurable"]
        stored = self._writes.setdefault((where.get("checkpoint_ns", ""), where["checkpoint_id"]), {})
        for index, (channel, value) in enumerate(writes):
            stored[f"{task_id}/{WRITES_IDX_MAP.get(channel, index)}"] = [task_id, channel, dump(value)]

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return self.get_tuple(config)

    async def aput(self, *args: Any, **options: Any) -> RunnableConfig:
        return self.put(*args, **options)

    async def aput_writes(self, *args: Any, **options: Any) -> None:
        self.put_writes(*args, **options)


def _at(config: RunnableConfig, checkpoint: Checkpoint) -> RunnableConfig:
    where = config["configurable"]
    ids = {"thread_id": where["thread_id"], "checkpoint_ns": where.get("checkpoint_ns", "")}
    return {"configurable": ids | {"checkpoint_id": checkpoint["id"]}}
