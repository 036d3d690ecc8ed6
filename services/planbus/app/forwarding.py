"""A tool whose spec is given, and whose code is elsewhere: in an MCP server, an agent or a framework."""

from abc import ABC, abstractmethod
from functools import cache
from typing import Any

from planbus.app.context import CallScope
from planbus.app.function import Function
from planbus.app.tool import Tool
from planbus.common.serialize.encoder import ResultType
from planbus_schemas.tools import ToolSpec


class ForwardingFunction(Function, ABC):
    """It has no signature to bind arguments to, and passes them on as JSON."""

    def __init__(self, schema: dict[str, Any]) -> None:
        self.fn, self.is_async, self.context, self.schema = self.forward, True, None, schema

    @abstractmethod
    async def forward(self, args: dict[str, Any], scope: CallScope) -> Any: ...

    def bind(self, args: dict[str, Any], scope: CallScope) -> dict[str, Any]:
        return {"args": args, "scope": scope}

    def validated_args(self, args: dict[str, Any]) -> dict[str, Any]:
        return args


@cache
def _any_result() -> ResultType:
    return ResultType(Any)


def forwarding_tool(spec: ToolSpec, function: ForwardingFunction, folder: str | None = None) -> Tool:
    tool = Tool(function.fn, spec.app, spec.name, spec.effect, spec.idempotent, spec.timeout, folder=folder)
    tool.function, tool.result, tool.spec = function, _any_result(), spec
    return tool
