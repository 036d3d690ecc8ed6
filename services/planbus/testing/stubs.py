"""Stubs for tools, apps and fills. A stubbed tool's arguments and results are still validated."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from planbus.app.annotations import is_async
from planbus.app.context import CallScope, Context, SyncContext
from planbus.app.function import Function
from planbus.app.tool import Tool
from planbus.common.json_values import suggest
from planbus.common.jsonschema.validate import violations, with_defaults
from planbus.common.threads import with_awaited_result
from planbus.executor.invocation import Invocation, failed
from planbus.hosting.app import App
from planbus_schemas.codes import Code
from planbus_schemas.errors import BadInput
from planbus_schemas.messages import CallResult, Returned
from planbus_schemas.tools import name_in


@dataclass(frozen=True, kw_only=True)
class Fault:
    took_effect: bool = False


class TimedOut(Fault):
    """The tool's timeout passes. With `took_effect`, the real tool runs first and its result is dropped."""


class Lost(Fault):
    """The executor dies. With `took_effect`, the real tool runs first and its result is dropped."""


class Stubs:
    def __init__(self, app: App, stubs: Mapping[str, Any], others: Iterable[App] = ()) -> None:
        self._sequences: dict[str, list[Any]] = {}
        tools = {
            name_in(app.name, tool.spec.pool): tool
            for each in (app, *others)
            for tool in each._tools.values()
        }
        for name, stub in stubs.items():
            if name not in tools:
                hint = suggest(str(name), tools) or " Define it with @app.tool, for its schemas."
                raise BadInput(f'stubs: app "{app.name}" has no tool "{name}".{hint}')
            if isinstance(stub, tuple) and not stub:
                raise BadInput(f'stubs: the tuple for "{name}" is empty. To return an empty list, write [].')
            if isinstance(stub, list) and any(_is_behaviour(each) for each in stub):
                raise BadInput(
                    f'stubs: a list is one result of "{name}". For one stub per call, write a tuple.'
                )
            sequence = stub if isinstance(stub, tuple) else (stub,)
            self._sequences[tools[name].spec.pool] = [
                _prepare(tools[name], each) for each in reversed(sequence)
            ]

    def take(self, tool: Tool) -> Function | Fault:
        """The stub for the tool's next call. The last stub of a tuple repeats for all later calls."""
        if not (sequence := self._sequences.get(tool.spec.pool)):
            return tool.function
        stub: Function | Fault = sequence.pop() if len(sequence) > 1 else sequence[0]
        return stub


def validate_stub_result(invocation: Invocation, result: CallResult) -> CallResult:
    """An MCP tool has no Python type for its result, so nothing has checked what its stub gave."""
    tool = invocation.tool
    is_unchecked = _is_remote(tool) and invocation.function is not tool.function
    if (
        is_unchecked
        and isinstance(result, Returned)
        and (problems := violations(tool.spec.result, result.value))
    ):
        message = f"the stub's result does not fit the tool's outputSchema: {'; '.join(problems)}"
        return failed(invocation.call, Code.INVALID_RESULT, message, "yes")
    return result


def _is_remote(tool: Tool) -> bool:
    return tool.folder is not None


def _is_behaviour(stub: Any) -> bool:
    return callable(stub) or isinstance(stub, BaseException | Fault)


def _prepare(tool: Tool, stub: Any) -> Function | Fault:
    if isinstance(stub, type) and issubclass(stub, BaseException | Fault):
        stub = stub()
    if isinstance(stub, Fault):
        return stub
    if stub is tool.fn:
        return tool.function
    if callable(stub):
        return _StubFunction(tool, stub)

    def respond() -> Any:
        if isinstance(stub, BaseException):
            raise stub.with_traceback(None)
        return stub

    return _StubFunction(tool, respond)


class _StubFunction(Function):
    """`fn` gets those of the tool's arguments that it names, and a context if it asks for one."""

    def __init__(self, tool: Tool, fn: Callable[..., Any]) -> None:
        self.is_async, self._tool = is_async(fn), tool
        self.fn = fn if self.is_async else with_awaited_result(fn)
        parameters = inspect.signature(fn).parameters.values()
        self._takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)
        named = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
        self._named = {each.name for each in named}
        own = tool.function.arguments if _is_remote(tool) else inspect.signature(tool.fn).parameters
        available = list(dict.fromkeys([*own, "ctx"]))
        for each in named:
            if each.default is each.empty and each.name not in available:
                raise BadInput(
                    f'stubs: the function for "{tool.name}" takes "{each.name}", which the tool does not. '
                    f"It may take: {', '.join(available)}."
                )

    def bind(self, args: dict[str, Any], scope: CallScope) -> dict[str, Any]:
        own = Context(scope) if self.is_async else SyncContext(scope)
        tool, bound = self._tool, {}
        if _is_remote(tool):
            given = with_defaults(tool.spec.args, args)
        else:
            given = tool.function.with_defaults(tool.function.bind(args, scope))
        for name, value in {"ctx": own, **given}.items():
            is_context = isinstance(value, Context | SyncContext)
            if name in self._named or (self._takes_all and not is_context):
                bound[name] = own if is_context else value
        return bound
