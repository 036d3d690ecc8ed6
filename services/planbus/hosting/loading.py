"""Finds the App in a user's file."""

from pathlib import Path

from planbus.app.definition import AppDefinition
from planbus.app.importing import load_module
from planbus.app.tool import Toolbox
from planbus.hosting.app import App, definition_of
from planbus.hosting.lifespan import mcp_context
from planbus_schemas.errors import BadInput
from planbus_schemas.tools import ToolSpec


def load_app(target: str) -> App:
    """`target` is a Python file or an importable module, followed by `:name` if it holds several apps."""
    place, _, name = target.rpartition(":")
    if not place or not name.isidentifier() or Path(target).exists():
        place, name = target, ""
    module = load_module(place)
    apps = {key: value for key, value in vars(module).items() if isinstance(value, App)}
    if name and name not in apps:
        raise BadInput(f'{place} has no App called "{name}". It has: {", ".join(apps) or "none"}.')
    if not apps:
        raise BadInput(f"{place} defines no App. Add `app = planbus.App()` and register tools on it.")
    if not name and "app" not in apps and len(set(map(id, apps.values()))) > 1:
        raise BadInput(f"{place} has several apps ({', '.join(apps)}). Pick one: {place}:{min(apps)}")
    app = apps[name] if name else apps.get("app") or next(iter(apps.values()))
    for tool in definition_of(app).tools.values():
        _ = tool.spec
    return app


async def specs_of(app: AppDefinition) -> list[ToolSpec]:
    """Every tool of the app, sorted by name. Its MCP servers run just long enough to list their tools."""
    async with mcp_context(app, toolbox := Toolbox(dict(app.tools))):
        return [tool.spec for _, tool in sorted(toolbox.tools.items())]
