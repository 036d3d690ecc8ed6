"""`planbus mcp`: an app as an MCP server on stdin and stdout."""

import asyncio
import os
import signal

from planbus.cli.connection import ConnectionOptions
from planbus.cli.values import principal_of
from planbus.common.text import listing, suggest
from planbus.gateways.common import view_of
from planbus_bus.bus import Bus
from planbus_schemas.errors import BadInput
from planbus_schemas.names import checked


def serve(server: ConnectionOptions, app: str, principal: list[str]) -> None:
    who = principal_of(principal)
    checked("app name", app)
    try:
        from mcp.server.stdio import stdio_server

        from planbus.gateways.mcp import McpGateway
    except ImportError:
        raise BadInput('This command needs an extra. Run: pip install "planbus[mcp]"') from None

    async def main(bus: Bus) -> None:
        if not (await view_of(bus, app)).exists:
            known = sorted({spec.app for spec in bus.registry.pools.values()})
            fix = suggest(app, known) or (f" There are {listing(known)}." if known else "")
            where = " Each folder has its own embedded server, unless PLANBUS_HOME names one." * bus.embedded
            raise BadInput(
                f'No app "{app}" is registered.{fix} Serve it with `planbus up --app FILE`.{where}'
            )
        mcp = McpGateway(bus, app, who, asyncio.Event()).server
        async with stdio_server() as (reader, writer):
            await mcp.run(reader, writer, mcp.create_initialization_options())

    # Nothing is kept here, so a signal ends the process at once and leaves its runs as they are.
    signal.signal(signal.SIGINT, lambda number, _: os._exit(128 + number))
    server.execute(main)
