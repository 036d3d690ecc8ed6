"""What runs for as long as an app's tools are served: its lifespan and its MCP servers."""

import inspect
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from typing import Any

from planbus.app.definition import AppDefinition
from planbus.app.tool import Toolbox
from planbus.common.errors import crash_text
from planbus_schemas.errors import BadInput


@asynccontextmanager
async def lifespan_context(app: AppDefinition, toolbox: Toolbox | None = None) -> AsyncIterator[Any]:
    """Gives the value of `ctx.deps`. With no toolbox, the MCP tools are in `app.tools` meanwhile."""
    async with AsyncExitStack() as stack:
        try:
            deps = await _enter(stack, app)
        except Exception as error:
            raise BadInput(f'The lifespan of app "{app.name}" failed: {crash_text(error)}') from error
        await stack.enter_async_context(mcp_context(app, toolbox or Toolbox(app.tools)))
        yield deps


@asynccontextmanager
async def mcp_context(app: AppDefinition, toolbox: Toolbox) -> AsyncIterator[None]:
    """Runs the app's MCP servers, and keeps their tools in the toolbox."""
    async with AsyncExitStack() as stack:
        if app.servers:
            from planbus.mcp.tools import running_servers

            await stack.enter_async_context(running_servers(toolbox, app.name, app.servers))
        yield


def is_context_manager(value: Any) -> bool:
    return hasattr(type(value), "__aenter__") or hasattr(type(value), "__enter__")


async def _enter(stack: AsyncExitStack, app: AppDefinition) -> Any:
    made = app.lifespan
    if made is not None and not is_context_manager(made):
        made = made(app.app_for(app)) if app.app_for else made()
    if inspect.isasyncgen(made):
        return await stack.enter_async_context(asynccontextmanager(lambda: made)())
    if inspect.isgenerator(made):
        return stack.enter_context(contextmanager(lambda: made)())
    if inspect.iscoroutine(made):
        return await made
    if hasattr(made, "__aenter__"):
        return await stack.enter_async_context(made)
    return stack.enter_context(made) if is_context_manager(made) else made
