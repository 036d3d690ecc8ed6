"""Stubs for tools, apps and fills. A stubbed tool's arguments and results are still validated."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from planbus.app.annotations import is_async
from planbus.app.context import CallScope, Context, SyncContext
from planbus.app.definition import AppDefinition
from planbus.app.forwarding import ForwardingFunction
from planbus.app.function import Function
from planbus.app.tool import Tool
from planbus.common.jsonschema.validate import violations, with_defaults
from planbus.common.serialize.encoder import to_json
from planbus.common.text import suggest
from planbus.common.threads import with_awaited_result
from planbus.executor.invocation import Invocation, failed
from planbus.hosting.app import App, definition_of
from planbus.models.blanks import Blanks
from planbus.models.chat import ModelError
from planbus.models.prompt_steps import PromptCall
from planbus.runs.tasks import step_id_of
from planbus_schemas.codes import Code
from planbus_schemas.errors import BadInput
from planbus_schemas.intents import Answer, GiveUp, Intent, State
from planbus_schemas.messages import CallResult, Returned
from planbus_schemas.outcomes import Cost
from planbus_schemas.tools import name_in

Apps = Iterable[App] | Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class InjectedFault:
    took_effect: bool = False


class TimedOut(InjectedFault):
    """The tool's timeout passes. With `took_effect`, the real tool runs first and its result is dropped."""


class Lost(InjectedFault):
    """The executor dies. With `took_effect`, the real tool runs first and its result is dropped."""


class Stubs:
    def __init__(self, apps: Sequence[AppDefinition], stubs: Mapping[str, Any]) -> None:
        """Tools are named as in a plan of the first app."""
        self._sequences: dict[str, list[Function | InjectedFault]] = {}
        app = apps[0]
        tools = {name_in(app.name, tool.spec.pool): tool for each in apps for tool in each.tools.values()}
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
            tool, sequence = tools[name], stub if isinstance(stub, tuple) else (stub,)
            self._sequences[tool.spec.pool] = [_prepare(tool, each) for each in reversed(sequence)]

    def take(self, tool: Tool) -> Function | InjectedFault:
        """The stub for the tool's next call. The last stub of a tuple repeats for all later calls."""
        if not (sequence := self._sequences.get(tool.spec.pool)):
            return tool.function
        return sequence.pop() if len(sequence) > 1 else sequence[0]


def validate_stub_result(invocation: Invocation, result: CallResult) -> CallResult:
    """An MCP tool has no Python type for its result, so nothing has checked what its stub gave."""
    tool = invocation.tool
    if not _is_forwarded(tool) or invocation.function is tool.function or not isinstance(result, Returned):
        return result
    if problems := violations(tool.spec.result, result.value):
        message = f"the stub's result does not fit the tool's outputSchema: {'; '.join(problems)}"
        return failed(invocation.call, Code.INVALID_RESULT, message, "yes")
    return result


def _is_forwarded(tool: Tool) -> bool:
    """An MCP tool, an A2A agent and a framework's tool have a schema, and no Python signature."""
    return isinstance(tool.function, ForwardingFunction)


def _is_behaviour(stub: Any) -> bool:
    return callable(stub) or isinstance(stub, BaseException | InjectedFault)


def _prepare(tool: Tool, stub: Any) -> Function | InjectedFault:
    if isinstance(stub, type) and issubclass(stub, BaseException | InjectedFault):
        stub = stub()
    if isinstance(stub, InjectedFault):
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
        own = tool.function.arguments if _is_forwarded(tool) else inspect.signature(tool.fn).parameters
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
        if _is_forwarded(tool):
            given = with_defaults(tool.spec.args, args)
        else:
            given = tool.function.with_defaults(tool.function.bind(args, scope))
        for name, value in {"ctx": own, **given}.items():
            is_context = isinstance(value, Context | SyncContext)
            if name in self._named or (self._takes_all and not is_context):
                bound[name] = own if is_context else value
        return bound


def definitions_of(app: App, others: Apps | None) -> list[AppDefinition]:
    """The app under test, and then the others."""
    if isinstance(others, Mapping):
        others = [each if isinstance(each, App) else _stub_app(name, each) for name, each in others.items()]
    apps = {app.name: app}
    for other in [others] if isinstance(others, App) else others or ():
        if not isinstance(other, App):
            raise BadInput(f"`apps` is a list of apps, or a mapping of stubs by name, not {other!r}.")
        if apps.setdefault(other.name, other) is not other:
            raise BadInput(f'Two apps are named "{other.name}". Give each its own: App("name").')
    return [definition_of(each) for each in apps.values()]


def _stub_app(name: str, stub: Any) -> App:
    app = App(name)

    @app.planner
    def plan(state: State) -> Intent:
        reply = stub(state) if callable(stub) else stub
        if isinstance(reply, BaseException):
            return GiveUp(str(reply))
        return reply if isinstance(reply, Intent) else Answer(reply)

    return app


class FillStubs:
    """By step or by item: a fill's arguments or a prompt's reply, a function for it, or an exception."""

    def __init__(self, fills: Mapping[str, Any], prompts: Mapping[str, Any]) -> None:
        if not isinstance(fills, Mapping):
            raise BadInput('`fills` gives arguments by step, as in {"note": {"text": "Hello"}}.')
        if not isinstance(prompts, Mapping):
            raise BadInput('`prompts` gives replies by step, as in {"verdict": {"billing": True}}.')
        self._stubs = {"fills": fills, "prompts": prompts}

    async def fill(self, blanks: Blanks, model: str | None) -> tuple[dict[str, Any], Cost]:
        return self._take("fills", blanks.step, blanks), Cost()

    async def reply(self, call: PromptCall, model: str | None) -> tuple[Any, Cost]:
        return self._take("prompts", call.step, call.text), Cost()

    def _take(self, kind: str, step: str, given: object) -> Any:
        stubs = self._stubs[kind]
        if (name := step if step in stubs else step_id_of(step)) not in stubs:
            raise ModelError(f'`{kind}` has nothing for step "{step}"', final=True)
        if isinstance(stub := stubs[name], BaseException):
            raise ModelError(str(stub), final=True)
        return to_json(stub(given) if callable(stub) else stub)


def fill_stubs(fills: Mapping[str, Any] | None, prompts: Mapping[str, Any] | None) -> FillStubs | None:
    """With neither, the app's own model is asked."""
    return None if fills is None and prompts is None else FillStubs(fills or {}, prompts or {})
