"""The operator's settings for a server's tools: which are served, and how each is treated."""

from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from planbus.common.config import StrictModel
from planbus.common.jsonschema.validate import schema_error
from planbus.common.text import listing, preview, suggest
from planbus_schemas.codes import Effect
from planbus_schemas.errors import BadInput
from planbus_schemas.tools import LONGEST_TIMEOUT

_Seconds = Annotated[float, Field(gt=0, le=LONGEST_TIMEOUT)]


def _validate_schema(schema: dict[str, Any]) -> dict[str, Any]:
    if why := schema_error(schema):
        raise ValueError(why)
    return schema


class Override(StrictModel):
    effect: Effect | None = None
    idempotent: bool | None = None
    timeout: _Seconds | None = None
    #: An error that the tool reports means that the call had no effect.
    atomic: bool | None = None
    #: Text is never read as JSON.
    text: bool | None = None
    #: The result is the reply's content and its structured content, side by side.
    content: bool | None = None
    #: The arguments that are masked wherever they are displayed.
    secret: list[str] | None = None
    #: The result is a list, even of one item or of none.
    as_list: bool | None = Field(None, alias="list")
    #: Replaces the server's own schema.
    inputSchema: Annotated[dict[str, Any], AfterValidator(_validate_schema)] | None = None


class ToolSettings(StrictModel):
    """The keys are spelt as in the file. A pattern matches `tool` or `server.tool`.

    Where the server's name for a tool is not a valid tool name, `*tool` is both that and the served name.
    """

    includeTools: list[str] | None = None
    excludeTools: list[str] = Field(default_factory=list)
    overrides: dict[str, Override] = Field(default_factory=dict)
    startupTimeout: _Seconds = 30

    def serves(self, server: str, *tool: str) -> bool:
        if any(_matches(each, server, *tool) for each in self.excludeTools):
            return False
        return self.includeTools is None or any(_matches(each, server, *tool) for each in self.includeTools)

    def override(self, server: str, *tool: str) -> Override:
        """For each setting, the tool's own entry wins, and then the first pattern that has it."""
        matching = sorted((each for each in self.overrides if _matches(each, server, *tool)), key=_is_pattern)
        settings = (
            self.overrides[each].model_dump(exclude_unset=True, by_alias=True) for each in reversed(matching)
        )
        return Override(**{key: value for each in settings for key, value in each.items()})

    def inspect(self, server: str, tools: Collection[str], where: str) -> list[str]:
        """Raises if an override names no tool. Returns warnings about the other entries that match none."""
        warnings = []
        for key in ("overrides", "includeTools", "excludeTools"):
            for pattern in getattr(self, key) or ():
                if any(_matches(pattern, server, tool) for tool in tools):
                    continue
                hint = suggest(pattern, tools) or f" It has {listing(tools) or 'none'}."
                message = f"{where}.{key}: {preview(pattern)} matches no tool of this server.{hint}"
                if key == "overrides" and not _is_pattern(pattern):
                    raise BadInput(f"{message} For a tool that comes later, end its name with *.")
                warnings.append(message)
        return warnings


def _is_pattern(text: str) -> bool:
    return any(character in text for character in "*?[")


def _matches(pattern: str, server: str, *tool: str) -> bool:
    return any(
        fnmatchcase(name, each) for name in tool for each in (pattern, pattern.removeprefix(f"{server}."))
    )
