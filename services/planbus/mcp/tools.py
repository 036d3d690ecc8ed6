"""Adds the tools of an app's MCP servers to its toolbox, for as long as the servers run."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

from planbus.app.context import CallFailed, CallScope
from planbus.app.forwarding import ForwardingFunction, forwarding_tool
from planbus.app.tool import Tool, Toolbox
from planbus.common.jsonschema.aliases import without_zone_names
from planbus.common.text import preview
from planbus.mcp.call import ToolCall
from planbus.mcp.config import ServerConfig
from planbus.mcp.results import result_value
from planbus.mcp.server import Server
from planbus.mcp.tool_specs import McpTool, parse_tool, served_names, server_instructions
from planbus.plans.secrets import Mask
from planbus_schemas.codes import Code
from planbus_schemas.errors import BadInput

log = logging.getLogger("planbus.mcp")

_CONNECT_SECONDS = 10
_MAX_MESSAGE_LENGTH = 2_000


class _RemoteFunction(ForwardingFunction):
    """A tool function that passes its arguments on to the server."""

    def __init__(self, server: Server, tool: McpTool) -> None:
        super().__init__({"properties": {}} | tool.spec.args)
        self._server = server
        self._tool = tool

    def bind(self, args: dict[str, Any], scope: CallScope) -> dict[str, Any]:
        return super().bind(without_zone_names(self.schema, args), scope)

    async def forward(self, args: dict[str, Any], scope: CallScope) -> Any:
        server, tool = self._server, self._tool
        connection = await server.connection(min(_CONNECT_SECONDS, tool.spec.timeout / 2))
        reply: dict[str, Any] = {}
        try:
            reply = await ToolCall(connection, server.config, tool, args, scope).reply()
            return result_value(reply, tool)
        except asyncio.CancelledError:
            server.refresh()
            raise
        except CallFailed as failure:
            # With `atomic`, the operator declares that an error from this tool means no effect.
            no_effect = tool.override.atomic and failure.code is Code.TOOL_ERROR
            message = server.config.secrets.given.text(str(failure), _MAX_MESSAGE_LENGTH)
            # A rejected result is not stored, so its secrets can be masked only here.
            result = reply.get("structuredContent")
            result = result.get("result") if tool.wrapped and isinstance(result, dict) else result
            message = Mask.of(tool.spec.result, result).text(message)
            raise CallFailed(failure.code, message, "no" if no_effect else failure.took_effect) from None


def _tool(server: Server, entry: McpTool) -> Tool:
    return forwarding_tool(entry.spec, _RemoteFunction(server, entry), server.config.cwd or ".")


def _skipped(name: Any, config: ServerConfig, why: str) -> str:
    why = config.secrets.given.text(why).rstrip(".")
    return f'Skipped the tool {preview(name)} of MCP server "{config.name}": {why}.'


class _ToolSync:
    """Keeps one server's tools in the toolbox in step with the server's list."""

    def __init__(self, toolbox: Toolbox, app: str) -> None:
        self._toolbox = toolbox
        self._app = app
        self._last_listing: tuple[list[Any], str] | None = None
        self._entries: dict[str, McpTool] = {}
        self._warned: set[str] = set()

    async def update(self, server: Server, raw: list[Any], instructions: str) -> None:
        if (listing := (raw, instructions)) == self._last_listing:
            return
        config, found, entries = server.config, list[McpTool](), dict[str, McpTool]()
        names = [each.get("name") if isinstance(each, dict) else None for each in raw]
        served = served_names(config.name, [name for name in names if isinstance(name, str)])
        instructions = server_instructions(instructions, config)
        warnings = []
        if self._last_listing is None:
            known = list(dict.fromkeys([*served.values(), *served]))
            warnings = config.settings.inspect(config.name, known, config.where)
        for name, each in zip(names, raw, strict=True):
            alias = served[name] if isinstance(name, str) else ""
            if isinstance(name, str) and not config.settings.serves(config.name, name, alias):
                continue
            try:
                # Compiling one tool's schemas may take a second, and the app's other tools must go on.
                found.append(
                    await asyncio.to_thread(parse_tool, each, config, self._app, alias, instructions)
                )
            except BadInput as error:
                warnings.append(_skipped(name, config, str(error)))
        # Nothing is awaited from here on, or another server could take a name that was free.
        for entry in found:
            full = entry.spec.name
            if full in entries or (full in self._toolbox.tools and full not in self._entries):
                warnings.append(_skipped(entry.name, config, f'there is another tool named "{full}"'))
                continue
            entries[full] = entry
            if entry.dropped:
                warnings.append(
                    f'"{full}" is served without the parts of its schemas that cannot be checked: '
                    f"{'; '.join(entry.dropped)}. A rule or a grant that depends on one refuses the call."
                )
        if not raw:
            warnings.append(f'MCP server "{config.name}" has no tools.')
        for warning in warnings:
            if warning not in self._warned:
                log.warning("%s", warning)
        changed = [entry for name, entry in entries.items() if self._entries.get(name) != entry]
        gone = self._entries.keys() - entries.keys()
        self._last_listing, self._entries, self._warned = listing, entries, set(warnings)
        self._toolbox.change([_tool(server, entry) for entry in changed], gone)

    def clear(self) -> None:
        for name in self._entries:
            del self._toolbox.tools[name]


@asynccontextmanager
async def running_servers(toolbox: Toolbox, app: str, configs: Sequence[ServerConfig]) -> AsyncIterator[None]:
    """Starts the servers concurrently. Raises BadInput as soon as one of them fails to start."""
    for warning in (warning for config in configs for warning in config.warnings):
        log.warning("%s", warning)
    syncs = [_ToolSync(toolbox, app) for _ in configs]
    servers = [Server(config, sync.update) for config, sync in zip(configs, syncs, strict=True)]
    tasks = [asyncio.create_task(server.supervise(), name="planbus mcp") for server in servers]
    try:
        await asyncio.gather(*(server.started for server in servers))
        yield
    finally:
        for server, task in zip(servers, tasks, strict=True):
            server.stop()
            task.cancel()
        try:
            await asyncio.wait(tasks)
        finally:
            for sync in syncs:
                sync.clear()
