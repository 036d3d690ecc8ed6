"""An agent's tool as a tool of the app, and its result as a step's."""

from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from planbus.adapters.base import AgentTool, CallOutcome, Execution
from planbus.adapters.deps import Deps
from planbus.adapters.usage import Meter, Price
from planbus.app.context import CallFailed, CallScope, ToolError
from planbus.app.forwarding import ForwardingFunction, forwarding_tool
from planbus.app.tool import DEFAULT_TIMEOUT, Tool
from planbus.common.json_values import json_copy
from planbus.common.jsonschema.validate import schema_error
from planbus_schemas.codes import Code, Effect
from planbus_schemas.errors import BadInput
from planbus_schemas.names import checked
from planbus_schemas.tools import ToolSpec

#: A result with more to it than a value is an object with this key.
_MORE = "planbus.more"


def unpack(result: Any) -> tuple[CallOutcome, list[Any]]:
    """A step's result as the agent's outcome, and the changes that the tool made to its deps."""
    if not (isinstance(result, dict) and _MORE in result):
        return CallOutcome("result", result), []
    return CallOutcome("result", result["value"], result[_MORE]["extra"]), result[_MORE]["deps"]


def _pack(outcome: CallOutcome, changes: list[Any]) -> Any:
    is_lookalike = isinstance(outcome.value, dict) and _MORE in outcome.value
    if outcome.extra is None and not changes and not is_lookalike:
        return outcome.value
    return {"value": outcome.value, _MORE: {"extra": outcome.extra, "deps": changes}}


class NoMessages(Sequence[Any]):
    """Stands for the conversation in a tool's context. An empty list would pass for the truth."""

    def _refuse(self, *_: object) -> NoReturn:
        raise RuntimeError("a tool runs apart from its agent, and cannot read the messages. Use an argument")

    def __len__(self) -> int:
        self._refuse()

    def __getitem__(self, index: Any) -> Any:
        self._refuse()

    def __str__(self) -> str:
        self._refuse()

    def __iter__(self) -> Iterator[Any]:
        self._refuse()


class _AgentFunction(ForwardingFunction):
    def __init__(self, tool: AgentTool, effect: Effect, deps: Any, price: Price | None) -> None:
        super().__init__({"type": "object", "properties": {}} | json_copy(tool.schema))
        self._tool, self._effect, self._deps, self._price = tool, effect, deps, price

    def validated_args(self, args: dict[str, Any]) -> dict[str, Any]:
        return self._tool.validated(args)

    async def forward(self, args: dict[str, Any], scope: CallScope) -> Any:
        # A plan that the agent did not make brings no context.
        context, meter = scope.context or {}, Meter(self._price)
        deps = await Deps.make(self._deps, scope.principal, context.get("deps", {}))
        before, reviewed = deps.data(), self._effect == "irreversible"
        call_id, thread = (context.get(name, scope.idempotency_key) for name in ("id", "thread"))
        try:
            outcome = await self._tool.run(
                Execution(call_id, args, deps.value, context.get("state"), reviewed, meter, scope, thread)
            )
        finally:
            meter.close()
            scope.spend(meter.cost.usd, meter.cost.tokens)
        if outcome.kind == "invalid":
            raise CallFailed(Code.INVALID_ARGUMENTS, outcome.value, "no")
        if outcome.kind != "result":
            raise ToolError(outcome.value)
        # Only the agent can unpack a result. Any other caller would be shown the deps' data.
        return _pack(outcome, deps.edits(before)) if context else outcome.value


def app_tool(app: str, tool: AgentTool, effect: Effect, deps: Any, price: Price | None) -> Tool:
    function = _AgentFunction(tool, effect, deps, price)
    if why := schema_error(function.schema):
        raise BadInput(f'The schema of the agent\'s tool "{tool.name}" cannot be used: {why}')
    spec = ToolSpec(
        name=checked("tool name", tool.name),
        app=app,
        description=tool.description,
        args=function.schema,
        effect=effect,
        idempotent=effect == "read",
        timeout=float(tool.timeout or DEFAULT_TIMEOUT),
    )
    return forwarding_tool(spec, function)
