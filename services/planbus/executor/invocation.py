"""One call of one tool: arguments in, and a result, a failure or a question out. No I/O of its own."""

import asyncio
import inspect
import logging
import time
from typing import TYPE_CHECKING, Any, Literal

import msgspec
import pydantic

from planbus.app.context import Asking, CallFailed, CallScope, Retry, ToolError
from planbus.app.function import Function
from planbus.app.tool import Tool
from planbus.common.errors import clip, crash_text, error_text, leaf_errors
from planbus.common.jsonschema.tighten import restriction_matches
from planbus.common.jsonschema.validate import Undecidable, violations, with_defaults
from planbus.common.serialize.encoder import BadResult, describe_errors
from planbus.plans.secrets import Mask
from planbus.telemetry.logs import log_exception, redact_text
from planbus_schemas.codes import Code
from planbus_schemas.errors import NotGranted
from planbus_schemas.messages import Call, CallResult, Clarify, Failed, Returned
from planbus_schemas.outcomes import Cost, Failure
from planbus_schemas.tools import is_stricter

if TYPE_CHECKING:
    from planbus.policy.grant import Grant

log = logging.getLogger("planbus.executor")

TookEffect = Literal["no", "yes", "maybe", "running"]


def failed(
    call: Call, code: Code, message: str, took_effect: TookEffect, after: float | None = None
) -> Failed:
    failure = Failure(code, clip(redact_text(message)))
    return Failed(call=call.id, failure=failure, took_effect=took_effect, retry_after=after)


def refusal(tool: Tool, call: Call, grant: "Grant | None") -> Failed | None:
    """Why this executor will not start the call, whatever the plan and the router say.

    For an MCP tool, it also makes the paths in the call that the grant confines absolute.
    """
    spec = tool.spec
    if is_stricter(spec, call.effect, call.idempotent):
        message = (
            f"the call was reviewed as {call.effect}{', idempotent' if call.idempotent else ''}, and this "
            f"executor's tool is {spec.effect}{'' if spec.idempotent else ', not idempotent'}. Plan it again"
        )
        return failed(call, Code.TOOL_CHANGED, message, "no")
    if call.settle and not spec.settles:
        return failed(call, Code.TOOL_CHANGED, "this executor's tool has no `settle`", "no")
    if grant and tool.folder is not None:
        # A server may start a relative path from anywhere, so it is sent the very path that is checked.
        call.args = grant.anchored(spec, call.args, tool.folder)

    def refused(code: Code, why: str, args: dict[str, Any]) -> Failed:
        return failed(call, code, Mask.of(spec.args, args, call.secrets).message(why), "no")

    if broken := violations(spec.args, call.args):
        return refused(Code.INVALID_ARGUMENTS, "; ".join(broken), call.args)
    if grant and (why := grant.objection(spec, call.args)):
        return refused(Code.NOT_GRANTED, why, with_defaults(spec.args, call.args))
    if call.unmatched or (grant and grant.bounds(spec)):
        # Aliases, validators and nested defaults can change the arguments that were checked above.
        try:
            received = tool.function.validated_args(call.args)
        except BaseException as error:
            return _invalid_arguments(call, error)
        if grant and (why := grant.objection(spec, received)):
            return refused(Code.NOT_GRANTED, f"as the tool reads its arguments, {why}", received)
        if why := _stopping_rule(call, received):
            return refused(Code.DENIED, f"as the tool reads its arguments, {why}", received)
    return None


def _stopping_rule(call: Call, received: dict[str, Any]) -> str | None:
    for rule, schema in call.unmatched.items():
        try:
            if restriction_matches(schema, received):
                return f"{rule} of the policy matches. Give them in that form, to have them reviewed"
        except Undecidable as why:
            return f"{rule} of the policy cannot be evaluated: {why}"
    return None


def _invalid_arguments(call: Call, error: BaseException) -> Failed:
    why = describe_errors(error) if isinstance(error, pydantic.ValidationError) else crash_text(error)
    return failed(call, Code.INVALID_ARGUMENTS, why, "no")


class Invocation:
    def __init__(self, tool: Tool, call: Call, scope: CallScope) -> None:
        self.tool = tool
        self.call = call
        self.scope = scope
        scope.cancelled |= call.cancel
        self.function: Function = tool.settle if call.settle and tool.settle else tool.function
        self._began: float | None = None
        self._ended: float | None = None

    @property
    def seconds(self) -> float:
        """The tool's own time so far, without the wait for a thread or for the event loop."""
        return 0.0 if self._began is None else (self._ended or time.monotonic()) - self._began

    def run(self) -> CallResult:
        self._began = time.monotonic()
        if isinstance(arguments := self._bind(), Failed):
            return arguments
        try:
            value = self.function.fn(**arguments)
        except BaseException as error:
            return self.with_cost(self._raised(error))
        return self.with_cost(self._returned(value))

    async def run_async(self) -> CallResult:
        self._began = time.monotonic()
        if isinstance(arguments := self._bind(), Failed):
            return arguments
        try:
            value = self.function.fn(**arguments)
            value = await value if inspect.isawaitable(value) else value
        except BaseException as error:
            return self.with_cost(self._raised(error))
        return self.with_cost(self._returned(value))

    def with_cost(self, result: CallResult) -> CallResult:
        """Adds what has been spent since the last report, so that nothing is counted twice."""
        self._ended = time.monotonic()
        usd, tokens = self.scope.take_spent()
        if usd or tokens:
            result.cost = Cost(usd, tokens)
        return result

    def _bind(self) -> dict[str, Any] | Failed:
        args = self.call.args
        if self.call.settle:
            args = {name: value for name, value in args.items() if name in self.function.arguments}
        try:
            return self.function.bind(args, self.scope)
        except BaseException as error:
            return _invalid_arguments(self.call, error)

    def _forced_result(self, *, question: bool = True) -> CallResult | None:
        """The result that an interrupted `once` or a question forces, even if the tool caught it."""
        if interrupted := self.scope.interrupted:
            return failed(self.call, Code.UNKNOWN_OUTCOME, str(interrupted), "maybe")
        if question and (asking := self.scope.question):
            text = clip(redact_text(asking.text, 20_000), 20_000)
            return Clarify(call=self.call.id, text=text, schema=asking.schema)
        return None

    def _raised(self, error: BaseException) -> CallResult:
        call, grouped = self.call, isinstance(error, BaseExceptionGroup)
        errors = [each for each in leaf_errors(error) if not isinstance(each, Asking)]
        # A question must not hide that another task of the same group failed.
        if forced := self._forced_result(question=not (grouped and errors)):
            return forced
        if isinstance(error, CallFailed):
            return failed(call, error.code, str(error), error.took_effect)
        crashes = [each for each in errors if not isinstance(each, ToolError | Retry)]
        error = (crashes or errors or [error])[0]
        # One task's report that nothing happened does not cover the others, which were cancelled.
        if not grouped or call.idempotent:
            if isinstance(error, ToolError):
                return failed(call, Code.TOOL_ERROR, error_text(error) or "the tool gave no reason", "no")
            if isinstance(error, Retry):
                return failed(call, Code.RETRY, error_text(error), "no", getattr(error, "after", None))
        if isinstance(error, asyncio.CancelledError) and self.scope.cancelled:
            return failed(call, Code.CANCELLED, "the call was interrupted", "maybe")
        if isinstance(error, NotGranted):
            # The write was refused, but the tool may have done something else before it.
            return failed(call, Code.NOT_GRANTED, str(error), "maybe")
        log_exception(log, error, "Tool %r raised in step %r.", call.tool, call.step)
        if call.idempotent and self.scope.unfinished:
            # The tool's idempotence depended on that `once`, so neither a retry nor a fallback is safe.
            message = f'once("{min(self.scope.unfinished)}") did not finish: {crash_text(error)}'
            return failed(call, Code.UNKNOWN_OUTCOME, message, "maybe")
        return failed(call, Code.CRASHED, crash_text(error), "maybe")

    def _returned(self, value: Any) -> CallResult:
        call = self.call
        if forced := self._forced_result():
            return forced
        try:
            data = self.tool.result.dump(value, call.nesting)
            encoded = msgspec.json.encode(data)
        except Exception as error:
            why = str(error) if isinstance(error, BadResult) else f"cannot be read: {crash_text(error)}"
            return failed(call, Code.INVALID_RESULT, f"the tool's result {why}", "yes")
        if len(encoded) > call.value_bytes:
            message = (
                f"the tool's result is {len(encoded)} bytes, and limits.value_bytes is {call.value_bytes}. "
                "Return less, such as the path of a file, or raise that limit in the policy"
            )
            return failed(call, Code.TOO_LARGE, message, "yes")
        replan = None if self.scope.replan is None else clip(redact_text(self.scope.replan))
        return Returned(call=call.id, value=data, replan=replan)
