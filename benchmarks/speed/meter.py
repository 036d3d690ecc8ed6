"""What a stretch of work costs each process and the store. These hold up on a busy machine, unlike times."""

import os
import sys
from collections import Counter
from pathlib import Path

from broker import Broker
from processes import cpu_seconds
from sampling import summarise

from common import Result


class Meter:
    def __init__(self, broker: Broker, roles: dict[str, int], stacks: Path | None = None) -> None:
        """`roles` has the pid of each service. `stacks` is the file that a sampled role writes to."""
        self._broker, self._stacks = broker, stacks
        self._pids = {
            "client": [os.getpid()],
            **{r: [pid] for r, pid in roles.items()},
            "nats-server": broker.pids,
        }

    def _cpu(self) -> Counter[str]:
        return Counter({role: sum(map(cpu_seconds, pids)) for role, pids in self._pids.items()})

    def _sequences(self) -> Counter[str]:
        streams = self._broker.streams().items()
        return Counter({name.rpartition("_")[2].lower(): state["last_seq"] for name, state in streams})

    def __enter__(self) -> None:
        self._messages, self._bytes = self._sequences(), self._broker.stored_bytes()
        self._received, self.cpu = self._broker.received(), self._cpu()
        self._skip = self._stacks.stat().st_size if self._stacks else 0

    def __exit__(self, *_: object) -> None:
        self.cpu = {role: seconds - self.cpu[role] for role, seconds in self._cpu().items()}
        if self._stacks:
            summarise(self._stacks.read_text()[self._skip :])
        self._received = self._broker.received() - self._received
        self._messages = self._sequences() - self._messages
        self._bytes = self._broker.stored_bytes() - self._bytes

    def per_step(self, steps: int) -> Result:
        return {
            "cpu_us": {role: round(seconds * 1e6 / steps) for role, seconds in self.cpu.items()},
            "stored_messages": round(self._messages.total() / steps, 2),
            "by_stream": {name: round(count / steps, 2) for name, count in self._messages.most_common()},
            "sent_messages": round(self._received / steps, 2),
            "kept_bytes": round(self._bytes / steps),
        }


def describe(result: Result) -> None:
    cost = result["per_step"]
    cpu = ", ".join(f"{role} {us}" for role, us in cost["cpu_us"].items())
    streams = ", ".join(f"{name} {count}" for name, count in cost["by_stream"].items())
    print(
        f"{result['value']} {result['unit']}, over {result['steps']} steps. For each step:\n"
        f"  CPU, µs          {sum(cost['cpu_us'].values())} ({cpu})\n"
        f"  stored messages  {cost['stored_messages']} ({streams})\n"
        f"  sent to server   {cost['sent_messages']} messages, with pulls and acks\n"
        f"  kept             {cost['kept_bytes']} bytes",
        file=sys.stderr,
    )
