"""What an app consists of, as plain data. `planbus.App` fills it in, and the roles read it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from planbus.app.origin import Origin, current_origin, supersedes
from planbus.app.tool import Tool
from planbus.world.keys import DisputeRule
from planbus_schemas.facts import Declaration
from planbus_schemas.tools import CHECK, PLANNER, RULE
from planbus_schemas.triggers import RunTrigger


@dataclass(eq=False)
class AppDefinition:
    name: str
    #: A context manager, or a function that gives the value of `ctx.deps`.
    lifespan: Any = None
    uses: list[str] = field(default_factory=list)
    #: Set if the lifespan takes the app. It gives an `App` that registers into this definition or a copy.
    app_for: Callable[["AppDefinition"], Any] | None = None
    #: The JSON Schema of the input that goes with a goal.
    input: dict[str, Any] = field(default_factory=dict)
    tools: dict[str, Tool] = field(default_factory=dict)
    #: The configs of MCP servers. Each has a `name`, and only `planbus.mcp` knows the rest.
    servers: list[Any] = field(default_factory=list)
    planner: Callable[..., Any] | None = None
    #: The name of the model for prompts and fills, or a stand-in for one.
    fill_model: Any = None
    #: The keys or patterns that the planner gets in `state.facts`.
    facts: list[str] = field(default_factory=list)
    checks: list[Callable[..., Any]] = field(default_factory=list)
    declarations: dict[str, Declaration] = field(default_factory=dict)
    #: The functions that resolve disputes, by the pattern of their declaration.
    rules: dict[str, DisputeRule] = field(default_factory=dict)
    triggers: dict[str, RunTrigger] = field(default_factory=dict)
    #: The `owner` for each file of triggers that was added, even an empty one.
    trigger_files: list[str] = field(default_factory=list)

    #: Where each definition was made, by its kind and its name. A check's name is the `id` of its function.
    origins: dict[tuple[str, object], Origin | None] = field(default_factory=dict)
    #: Whatever serves the app now. Each is called after a change, and returns once that is served.
    listeners: list[Callable[[], None]] = field(default_factory=list)

    def may_replace(self, kind: str, name: object = "") -> bool:
        """Whether the code that runs now is a later version of that which made the definition."""
        return supersedes(current_origin(), self.origins.get((kind, name)))

    def note_defined(self, kind: str, name: object = "") -> None:
        self.origins[kind, name] = current_origin()
        for listener in list(self.listeners):
            listener()

    def planner_pools(self) -> list[str]:
        """The names of the pools, other than its tools', that the app has code for."""
        # Checks come first, so that no plan can be made before they are registered.
        has = {CHECK: self.checks, RULE: self.rules, PLANNER: self.planner}
        return [name for name, code in has.items() if code]
