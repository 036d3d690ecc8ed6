"""A remote A2A agent as a tool. Each message is sent within a `once`, so any executor can resume the call."""

import asyncio
import math
import time
from collections.abc import Mapping
from typing import Any

import httpx
from a2a import types as a2a
from a2a.client import A2ACardResolver, A2AClientError, Client, ClientCallContext, ClientConfig, ClientFactory
from a2a.types import TaskState
from a2a.utils import errors

from planbus.a2a.parts import SCHEMA, as_json, part_of, text_of, value_of
from planbus.app.context import CallFailed, CallScope, Context, Retry, ToolError
from planbus.app.forwarding import ForwardingFunction, forwarding_tool
from planbus.app.tool import Tool
from planbus.common.json_values import digest
from planbus.common.jsonschema.validate import schema_error
from planbus.common.text import preview
from planbus_bus.trace import new_trace
from planbus_schemas.codes import Code, Effect
from planbus_schemas.errors import BadInput
from planbus_schemas.tools import ToolSpec

_REQUEST_SECONDS, _STALE_SECONDS, _CANCEL_SECONDS = 60.0, 30.0, 10.0
_FIRST_PAUSE, _LAST_PAUSE = 0.05, 2.0
_ARGS = {
    "type": "object",
    "properties": {
        "goal": {"type": "string", "minLength": 1, "description": "What the agent is to do, in words."},
        "input": {"type": "object", "description": "Data that goes with it."},
    },
    "required": ["goal"],
    "additionalProperties": False,
}
_FAILED = (TaskState.TASK_STATE_FAILED, TaskState.TASK_STATE_CANCELED, TaskState.TASK_STATE_REJECTED)
_ENDED = (TaskState.TASK_STATE_COMPLETED, *_FAILED)
#: A message that gets one of these has started nothing.
_REFUSALS = (
    ToolError,
    errors.InvalidParamsError,
    errors.InvalidRequestError,
    errors.ContentTypeNotSupportedError,
    errors.MethodNotFoundError,
    errors.UnsupportedOperationError,
    errors.VersionNotSupportedError,
    errors.ExtensionSupportRequiredError,
)


class _RemoteCall:
    def __init__(
        self, url: httpx.URL, http: httpx.AsyncClient, scope: CallScope, *, has_headers: bool
    ) -> None:
        self._url, self._http, self._scope, self._has_headers = url, http, scope, has_headers
        self._ctx = Context(scope)
        self._client: Client | None = None
        self._tasks_before = 0

    async def run(self, args: dict[str, Any]) -> Any:
        """A cancelled call has a few seconds to stop the remote task, whatever it is waiting for."""

        async def limit(deadline: asyncio.Timeout) -> None:
            while not self._scope.cancelled:
                await asyncio.sleep(_LAST_PAUSE)
            deadline.reschedule(asyncio.get_running_loop().time() + _CANCEL_SECONDS)

        try:
            async with asyncio.timeout(None) as deadline:
                limiting = asyncio.create_task(limit(deadline))
                try:
                    if "result" in (first := await self._begin(args)):
                        return first["result"]
                    has_answers = len(self._scope.answers) > first["answers"]
                    answered = await self._answer(first["task"]) if has_answers else None
                    return await self._outcome(await self._follow(first["task"], answered))
                finally:
                    limiting.cancel()
        except TimeoutError:
            if not deadline.expired():
                raise
            raise CallFailed(Code.CANCELLED, "the agent has not stopped its task", "maybe") from None

    async def _begin(self, args: dict[str, Any]) -> Any:
        """The card is read first, since a crash within the `once` makes the outcome unknown."""
        parts = [a2a.Part(text=args["goal"]), *([part_of(args["input"])] if args.get("input") else [])]
        fault: Exception | None = None
        try:
            await self._connect()
        except (errors.A2AError, ToolError) as error:
            fault = _as_no_effect(error) or Retry(str(error))

        async def send() -> dict[str, Any]:
            if fault or self._scope.cancelled:
                raise fault or ToolError("it was cancelled before it was sent")
            began = {"attempt": self._scope.attempt, "answers": len(self._scope.answers)}
            return await self._send(0, a2a.Message(parts=parts)) | began

        while await self._is_replaced(first := await self._ctx.once(f"task {self._tasks_before}", send)):
            self._tasks_before += 1
        return first

    async def _is_replaced(self, first: dict[str, Any]) -> bool:
        """A task is sent anew if it had failed when its unknown outcome was resolved with a retry."""
        if "result" in first or first["attempt"] > self._scope.cleared:
            return False
        try:
            has_failed = (await self._get(first["task"])).status.state in _FAILED
        except CallFailed as failure:
            if not (has_failed := isinstance(failure.__cause__, errors.TaskNotFoundError)):
                raise
        # Stored, so that a later failure of a task that was still at work needs a decision of its own.
        name = f"task {self._tasks_before} after attempt {self._scope.cleared}"
        return bool(await self._ctx.once(name, lambda: has_failed))

    async def _connect(self) -> Client:
        if self._client is None:
            card = await A2ACardResolver(self._http, str(self._url)).get_agent_card()
            own = [
                each
                for each in card.supported_interfaces
                if _origin(httpx.URL(each.url)) == _origin(self._url)
            ]
            if self._has_headers and not own:
                raise ToolError(
                    f"the agent's card names no address on {self._url.host}, and its headers are sent "
                    "to no other host"
                )
            if own:
                card.ClearField("supported_interfaces")
                card.supported_interfaces.extend(own)
            bindings = ["JSONRPC", "HTTP+JSON"]
            config = ClientConfig(
                False, polling=True, httpx_client=self._http, supported_protocol_bindings=bindings
            )
            try:
                self._client = ClientFactory(config).create(card)
            except ValueError:
                raise ToolError("the agent's card offers neither JSON-RPC nor HTTP+JSON") from None
        return self._client

    async def _send(self, number: int, message: a2a.Message) -> dict[str, Any]:
        message.message_id = f"{self._scope.idempotency_key}-{self._tasks_before}-{number}"
        message.role = a2a.Role.ROLE_USER
        try:
            # An agent may do all its work before it replies, so only the tool's timeout applies.
            replies = (await self._connect()).send_message(
                a2a.SendMessageRequest(message=message), context=ClientCallContext(timeout=math.inf)
            )
            (reply,) = [each async for each in replies]
        except errors.A2AError as error:
            raise _as_no_effect(error) or error from None
        return (
            {"task": reply.task.id} if reply.HasField("task") else {"result": _result([reply.message.parts])}
        )

    async def _answer(self, task_id: str) -> str | None:
        """Sends the latest answer, if it is unsent. Returns the digest of the status that asked for it."""
        answers = self._scope.answers

        async def send() -> str:
            if task.status.state == TaskState.TASK_STATE_INPUT_REQUIRED:
                parts = [part_of(answers[-1])]
                await self._send(
                    len(answers), a2a.Message(task_id=task.id, context_id=task.context_id, parts=parts)
                )
            return _status_digest(task)

        while True:
            task = await self._get(task_id)
            if self._scope.cancelled:
                return None
            try:
                return str(await self._ctx.once(f"message {len(answers)}", send))
            except Retry:
                await asyncio.sleep(_LAST_PAUSE)
            except ToolError as error:
                raise CallFailed(Code.TOOL_ERROR, f"the agent refused the answer: {error}", "maybe") from None

    async def _get(self, task_id: str, history_length: int = 0) -> a2a.Task:
        """Retries while the agent is unreachable, since the task goes on meanwhile."""
        request = a2a.GetTaskRequest(id=task_id, history_length=history_length)
        while True:
            try:
                return await (await self._connect()).get_task(request)
            except (errors.A2AError, ToolError) as error:
                is_gone = isinstance(error, errors.TaskNotFoundError)
                if is_gone or isinstance(_as_no_effect(error), ToolError):
                    message = f"its task {preview(task_id)} cannot be read: {error}"
                    raise CallFailed(Code.TOOL_ERROR, message, "maybe") from error
            await asyncio.sleep(_LAST_PAUSE)

    async def _follow(self, task_id: str, answered: str | None) -> a2a.Task:
        """Polls until the task ends or asks a new question."""
        pause, began, cancel_sent = _FIRST_PAUSE, time.monotonic(), False
        while (task := await self._get(task_id)).status.state not in _ENDED:
            if self._scope.cancelled:
                if not cancel_sent and (cancel_sent := await self._cancel(task_id)):
                    pause = _FIRST_PAUSE
            elif task.status.state != TaskState.TASK_STATE_INPUT_REQUIRED:
                self._scope.progress(_status_text(task), None, None)
            elif _status_digest(task) != answered or time.monotonic() > began + _STALE_SECONDS:
                break
            await asyncio.sleep(pause := min(2 * pause, _LAST_PAUSE))
        return task

    async def _cancel(self, task_id: str) -> bool:
        """Whether it reached the agent, which may refuse it."""
        try:
            await (await self._connect()).cancel_task(a2a.CancelTaskRequest(id=task_id))
        except errors.A2AError as error:
            return not isinstance(error, A2AClientError)
        return True

    async def _outcome(self, task: a2a.Task) -> Any:
        state, words = task.status.state, _status_text(task) or "it gave no reason"
        if state == TaskState.TASK_STATE_COMPLETED:
            if task.artifacts or task.status.message.parts:
                return _result([each.parts for each in task.artifacts] or [task.status.message.parts])
            last = (await self._get(task.id, history_length=1)).history[-1:]
            return _result([each.parts for each in last if each.role == a2a.Role.ROLE_AGENT])
        if state == TaskState.TASK_STATE_REJECTED:
            raise ToolError(f"the agent rejected the task: {words}")
        if state == TaskState.TASK_STATE_CANCELED and self._scope.cancelled:
            raise CallFailed(Code.CANCELLED, "the agent has cancelled its task", "maybe")
        if state in _ENDED:
            how = "failed" if state == TaskState.TASK_STATE_FAILED else "was cancelled"
            raise CallFailed(Code.TOOL_ERROR, f"the agent's task {how}: {words}", "maybe")
        schemas = (value_of(each) for each in task.status.message.parts if each.media_type == SCHEMA)
        schema = next((each for each in schemas if isinstance(each, dict) and not schema_error(each)), None)
        self._scope.asked = len(self._scope.answers)
        await self._ctx.ask(_status_text(task) or "The agent needs more input.", schema)


def _origin(url: httpx.URL) -> tuple[str, str, int | None]:
    return url.scheme, url.host, url.port


def _as_no_effect(error: Exception) -> Exception | None:
    """A `Retry` or a `ToolError` if the agent certainly did nothing, and otherwise None."""
    cause = error.__cause__
    status = cause.response.status_code if isinstance(cause, httpx.HTTPStatusError) else 0
    if status == 429 or isinstance(cause, httpx.ConnectError | httpx.ConnectTimeout):
        return Retry(f"the agent cannot be reached now: {error}")
    return ToolError(str(error)) if isinstance(error, _REFUSALS) or 300 <= status < 500 else None


def _status_digest(task: a2a.Task) -> str:
    return digest(as_json(task.status))


def _status_text(task: a2a.Task) -> str:
    return "\n".join(text_of(each) for each in task.status.message.parts if each.media_type != SCHEMA)


def _result(artifacts: list[Any]) -> Any:
    """One value as it is, and several as a list. An artifact's pieces of text are one."""
    values: list[Any] = []
    for parts in artifacts:
        own = [value_of(each) for each in parts]
        values += ["".join(own)] if own and all(isinstance(each, str) for each in own) else own
    return values if len(values) > 1 else next(iter(values), None)


class _RemoteFunction(ForwardingFunction):
    def __init__(self, url: httpx.URL, headers: Mapping[str, str]) -> None:
        super().__init__(_ARGS)
        self._url, self._headers = url, headers

    async def forward(self, args: dict[str, Any], scope: CallScope) -> Any:
        traceparent = new_trace()[1]
        headers = {**self._headers, **({"traceparent": traceparent} if traceparent else {})}
        async with httpx.AsyncClient(headers=headers, timeout=_REQUEST_SECONDS) as http:
            return await _RemoteCall(self._url, http, scope, has_headers=bool(self._headers)).run(args)


def remote_tool(
    app: str, name: str, url: Any, headers: Any, description: str, effect: Effect, timeout: float
) -> Tool:
    try:
        address = httpx.URL(url.removesuffix("/.well-known/agent-card.json"))
    except (httpx.InvalidURL, AttributeError):
        address = httpx.URL()
    if address.scheme not in ("http", "https") or not address.host or address.userinfo or address.query:
        form = "as in https://example.com/a2a/shop/, with credentials only in `headers`"
        raise BadInput(f'The URL of the A2A agent "{name}" is not usable. Give it {form}.')
    given = headers or {}
    texts = [text for pair in given.items() for text in pair] if isinstance(given, Mapping) else [None]
    if not all(isinstance(text, str) and text.isascii() and text.isprintable() for text in texts):
        raise BadInput(
            f'The headers of the A2A agent "{name}" are a mapping of names to single lines of ASCII.'
        )
    function = _RemoteFunction(address, {key: value.strip() for key, value in given.items()})
    spec = ToolSpec(
        name=name,
        app=app,
        description=description or f"Give a goal to the agent {name}.",
        args=_ARGS,
        effect=effect,
        idempotent=True,
        timeout=timeout,
        cancels=True,
    )
    return forwarding_tool(spec, function)
