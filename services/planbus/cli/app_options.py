"""The flags that define an app: a Python file, MCP servers and a model, in any combination."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from planbus.cli import options as o
from planbus.cli.groups import Without
from planbus_schemas.errors import BadInput

if TYPE_CHECKING:
    from planbus.app.definition import AppDefinition
    from planbus.hosting.app import App
    from planbus.models.chat import Chat
    from planbus.models.planner import ModelPlanner

EXAMPLE_MODEL = "openai:gpt-6.1-sol"
_FOR_MODEL = ("planning", "instructions")


@dataclass(frozen=True)
class AppOptions:
    app_file: o.AppFile = None
    mcp_files: o.McpFile = None
    #: The first is the planner's model, and the others are its fallbacks.
    models: o.Models = None
    fill_model: o.FillModel = None
    planning: o.Planning = None
    instructions: o.Instructions = None
    uses: o.Uses = None
    to: o.AppName = None

    @property
    def has_tools(self) -> bool:
        return self.app_file is not None or bool(self.mcp_files)

    @property
    def hosts(self) -> bool:
        return self.has_tools or bool(self.models or self.fill_model)

    @property
    def file(self) -> str:
        """Distinguishes this code from other code with the same app name: a full path, or a module name."""
        given = self.app_file or next(iter(self.mcp_files or ()), "")
        return str(path.resolve()) if given and (path := Path(given).expanduser()).exists() else given

    def lack_of_tools(self) -> str:
        if self.mcp_files:
            return f"No server of {', '.join(self.mcp_files)} gives a tool. Fix the file, or add a server."
        return f"{self.app_file} has no tools. Add a function under @app.tool, or add --mcp FILE."

    def flags(self) -> dict[str, Any]:
        """The flags that load the same app again, for `ConnectionOptions.command`."""
        return {
            "app": self.app_file,
            "mcp": self.mcp_files,
            "model": self.models,
            "fill_model": self.fill_model,
            "planning": self.planning,
            "instructions": self.instructions,
            "uses": self.uses,
        }

    def load(
        self, name: str | None = None, *, check_name: bool = False, default_model: "Chat | None" = None
    ) -> "App | None":
        """None if no flag defines an app. It starts no server and needs no API key.

        `check_name` refuses a --to that is not the app's name. `default_model` plans if no other model does.
        """
        from planbus.hosting.app import App, checked_uses, definition_of
        from planbus.hosting.loading import load_app
        from planbus.models.planner import engine_of

        name = name or self.to
        app = App("default" if name is None else name) if self.app_file is None else load_app(self.app_file)
        for file in dict.fromkeys(self.mcp_files or ()):
            app.mcp(file)
        definition = definition_of(app)
        if self.fill_model is not None:
            definition.fill_model = self.fill_model
        if self.models:
            definition.planner = self._planner(self.models[0], self.models[1:])
        elif default_model and not engine_of(definition.planner):
            definition.planner = self._planner(default_model, ())
        elif given := [key for key in _FOR_MODEL if getattr(self, key) is not None]:
            raise _needs_model(given[0])
        if self.uses and definition.planner is None:
            raise _needs_model("uses")
        definition.uses = [*definition.uses, *checked_uses(self.uses or ())]
        if check_name and self.to not in (None, app.name):
            raise BadInput(f'{self.app_file} names its app "{app.name}" itself. Leave out --to.')
        return app if self.hosts else None

    def definition(self, name: str | None = None, *, check_name: bool = False) -> "AppDefinition | None":
        from planbus.hosting.app import definition_of

        app = self.load(name, check_name=check_name)
        return definition_of(app) if app else None

    def _planner(self, model: "str | Chat", fallback: Sequence[str]) -> "ModelPlanner":
        from planbus.models.guidance import read_guidance
        from planbus.models.planner import ModelPlanner

        guidance = {} if self.instructions is None else read_guidance(self.instructions)
        guidance |= {} if self.planning is None else {"planning": self.planning}
        return ModelPlanner(model, fallback=fallback, **guidance)


ToolOptions = Annotated[AppOptions, Without(["models", "fill_model", *_FOR_MODEL, "uses"])]


def _needs_model(flag: str) -> BadInput:
    return BadInput(f"--{flag} goes with the model that plans. Add one, as in --model {EXAMPLE_MODEL}.")


def check_models(app: "AppDefinition | None") -> None:
    """Report a missing API key or package before a run exists that it would fail."""
    from planbus.planner.fills import filler_of

    if app and (engine := filler_of(app)):
        engine.check()
