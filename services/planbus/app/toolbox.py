"""The tools that an app has while it is served. Those of MCP servers come and go."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from planbus.app.tool import Tool


@dataclass
class Toolbox:
    tools: dict[str, Tool]
    #: Called on the application's loop.
    on_change: Callable[[], None] = field(default=lambda: None)

    def change(self, put: Collection[Tool], gone: Collection[str]) -> None:
        self.tools.update({tool.name: tool for tool in put})
        for name in gone:
            del self.tools[name]
        if put or gone:
            self.on_change()
