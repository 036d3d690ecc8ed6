"""A tool: a function, with the schemas that its annotations give."""

import inspect
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import pydantic

from planbus.app.function import Function
from planbus.common.serialize.encoder import ResultType
from planbus_schemas.codes import Effect
from planbus_schemas.errors import BadInput
from planbus_schemas.tools import ToolSpec

DEFAULT_TIMEOUT = 300.0


class BadTool(BadInput):
    """An error in a tool's definition. The message starts with its file and line."""


class Unresolved(BadTool):
    """An annotation names something that is not defined, or not yet."""


def unwrap_partial(fn: Any) -> Any:
    """The object that has the name and the docstring: for a partial, the function that it wraps."""
    while isinstance(fn, partial) and not hasattr(fn, "__name__"):
        fn = fn.func
    return fn


@dataclass
class Tool:
    fn: Callable[..., Any]
    app: str
    name: str
    effect: Effect = "irreversible"
    idempotent: bool = False
    timeout: float = DEFAULT_TIMEOUT
    requires: list[str] = field(default_factory=list)
    settle_fn: Callable[..., Any] | None = None
    isolated: bool = False
    # The names visible where the tool was defined, for annotations that are strings.
    local_names: dict[str, Any] = field(default_factory=dict)
    # The file and line of its registration.
    location: str = ""
    # The module whose import registers it, if there is one.
    module: str | None = None
    # For a tool of an MCP server, the folder that its relative paths start from.
    folder: str | None = None

    def fault(self, message: str, kind: type[BadTool] = BadTool) -> BadTool:
        return kind(f'{self.location}: tool "{self.name}" {message}'.removeprefix(": "))

    @contextmanager
    def _explain_errors(self, part: str = "") -> Iterator[None]:
        try:
            yield
        except BadInput as error:
            raise self.fault(f"{part}{error}") from None
        except Exception as error:
            cause = str(error).split("\n")[0].split(". Set `arbitrary")[0].rstrip(".")
            incomplete = isinstance(error, pydantic.PydanticUserError) and "not-fully" in (error.code or "")
            if isinstance(error, NameError) or incomplete:
                message = (
                    f"{part}has an annotation that cannot be resolved: {cause}. "
                    "Define or import that name at run time, not only under TYPE_CHECKING."
                )
                raise self.fault(message, Unresolved) from None
            raise self.fault(
                f"{part}has an annotation that gives no JSON Schema: {cause}. "
                "Use JSON types, dataclasses or pydantic models."
            ) from None

    @cached_property
    def function(self) -> Function:
        with self._explain_errors():
            return Function(self.fn, self.name, self.local_names)

    @cached_property
    def settle(self) -> Function | None:
        with self._explain_errors("has a `settle` that "):
            return None if self.settle_fn is None else Function(self.settle_fn, self.name, self.local_names)

    @cached_property
    def result(self) -> ResultType:
        returns = self.function.returns
        with self._explain_errors():
            return ResultType(returns, self.local_names)

    @cached_property
    def spec(self) -> ToolSpec:
        if self.settle and (extra := {*self.settle.arguments} - {*self.function.arguments}):
            raise self.fault(
                f'has a `settle` that takes "{min(extra)}", which the tool does not. '
                "Give it some or all of the tool's parameters."
            )
        return ToolSpec(
            name=self.name,
            app=self.app,
            description=inspect.getdoc(unwrap_partial(self.fn)) or "",
            args=self.function.schema,
            result=self.result.schema,
            effect=self.effect,
            idempotent=self.idempotent,
            timeout=self.timeout,
            requires=self.requires,
            settles=self.settle_fn is not None,
        )


@dataclass
class Toolbox:
    """The tools that an app has while it is served. Those of MCP servers may change meanwhile."""

    tools: dict[str, Tool]
    #: Called on the application's loop.
    on_change: Callable[[], None] = field(default=lambda: None)

    def change(self, put: Collection[Tool], gone: Collection[str]) -> None:
        self.tools.update({tool.name: tool for tool in put})
        for name in gone:
            del self.tools[name]
        if put or gone:
            self.on_change()
