"""Opens the world that a command is for, and turns its errors into exit codes."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Concatenate, ParamSpec

from typer import Option

from planbus.cli import options as o
from planbus.cli import output
from planbus.cli.connection import ConnectionOptions
from planbus_schemas.errors import PlanbusError, StaleWrite

if TYPE_CHECKING:
    from planbus.world.reader import FactReader
    from planbus.world.world import World
    from planbus_bus.bus import Bus
    from planbus_bus.stores.runlog import RunLog

P = ParamSpec("P")
Run = Annotated[str | None, Option("--run", metavar="RUN", help="That run's own keys, not the shared ones.")]


class Absent(PlanbusError):
    """The command was valid, but what it named does not exist."""


@dataclass(frozen=True)
class Opened:
    world: "World"
    reader: "FactReader"
    log: "RunLog"
    json: bool

    def emit_result(self, data: Any, text: str) -> None:
        output.emit_result(data, text, json=self.json)


@dataclass(frozen=True, kw_only=True)
class Target:
    by: o.By = None
    run: Run = None
    json: o.Json = False
    server: ConnectionOptions

    def do(
        self, action: Callable[Concatenate[Opened, P], Awaitable[None]], /, *args: P.args, **kwargs: P.kwargs
    ) -> int:
        from planbus.cli.values import text_of
        from planbus.client.client import Client
        from planbus.client.run_client import RunClient
        from planbus.world.world import reader_of

        async def main(bus: "Bus") -> None:
            client = Client(bus, self.by and text_of(self.by))
            world = client.world
            if self.run is not None:
                await (run := RunClient(bus, text_of(self.run))).require()
                world = client.run(run.id).world
            await action(Opened(world, reader_of(world), bus.log, self.json), *args, **kwargs)

        try:
            self.server.execute(main)
        except (Absent, StaleWrite) as error:
            output.note(str(error))
            if self.json:
                code = "absent" if isinstance(error, Absent) else "stale_write"
                output.emit_json({"error": {"code": code, "message": str(error)}})
            return 1
        return 0
