"""Which server and namespace a command is for."""

import shlex
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from planbus.cli import options as o
from planbus.insight import display

if TYPE_CHECKING:
    from planbus_bus.bus import Bus

T = TypeVar("T")


@dataclass(frozen=True)
class ConnectionOptions:
    """The values of --nats and --namespace. Where one is None, the bus reads the environment."""

    nats: o.Nats = None
    namespace: o.Namespace = None

    @asynccontextmanager
    async def connect(self) -> "AsyncIterator[Bus]":
        """The secrets of every run whose log is read through this bus are masked in the output."""
        from planbus.client.client import open_client_bus
        from planbus.history.secrets import SecretAwareLog

        async with open_client_bus(self.nats, self.namespace) as bus:
            bus.log = SecretAwareLog(bus.log, bus.registry, display.process_mask())
            yield bus

    def execute(self, work: "Callable[[Bus], Awaitable[T]]") -> T:
        """Connect, and run `work` to its end on a new event loop."""
        from planbus.common.threads import run_loop

        async def main() -> T:
            async with self.connect() as bus:
                return await work(bus)

        return run_loop(main())

    def command(self, verb: str, *arguments: str, **flags: str | Sequence[str] | None) -> str:
        """A shell command for the same server and namespace. A URL with credentials is not repeated."""
        nats = "URL" if self.nats and "@" in self.nats else self.nats
        given = {**flags, "nats": nats, "namespace": self.namespace}
        options = [
            word
            for name, values in given.items()
            for value in ([values] if isinstance(values, str) else values or ())
            if value
            for word in (f"--{name.replace('_', '-')}", value)
        ]
        if any(argument.startswith("-") for argument in arguments):
            return shlex.join(["planbus", verb, *options, "--", *arguments])
        return shlex.join(["planbus", verb, *arguments, *options])
