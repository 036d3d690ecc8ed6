"""One call of an MCP tool, from its first request to its reply or its next question."""

import asyncio
from typing import TYPE_CHECKING, Any

from planbus.app.context import Asking, CallFailed, CallScope
from planbus.mcp.config import ServerConfig
from planbus.mcp.elicitation import Elicitation
from planbus.mcp.requests import AmbiguousElicitation, Request, ServerQuestion
from planbus.mcp.tool_specs import McpTool
from planbus_schemas.codes import Code

if TYPE_CHECKING:
    from planbus.mcp.connection import Connection

Json = dict[str, Any]

_MAX_ROUNDS = 1_000


class ToolCall:
    def __init__(
        self, connection: "Connection", config: ServerConfig, tool: McpTool, args: Json, scope: CallScope
    ) -> None:
        self._connection = connection
        self._config = config
        self._tool = tool
        self._args = args
        self._scope = scope
        self._idempotent = tool.spec.idempotent
        self._elicitation = Elicitation(scope, args, config.secrets.sensitive, idempotent=self._idempotent)

    async def reply(self) -> Json:
        """The server's final reply. Raises Asking, CallFailed or Retry."""
        last_reply = await self._elicitation.resume()
        if self._connection.is_modern:
            return await self._call_in_rounds(last_reply)
        probe = not self._idempotent and self._config.transport != "http"
        for _ in range(3):
            try:
                async with self._connection.requests.serialized(self._tool.name, probe=probe):
                    return await self._call_in_one_request()
            except AmbiguousElicitation:
                if not self._idempotent:
                    break
        message = (
            "several calls asked questions at once, and this server does not say whose each is, "
            "so they were stopped there. From now on they take turns"
        )
        raise CallFailed(Code.LOST, message, "maybe")

    async def _call_in_rounds(self, reply: Json | None) -> Json:
        """For a stateless server, which sends a question as a reply, with a state that we send back."""
        resuming = reply is not None
        if not resuming:
            self._restart()
        for count in range(_MAX_ROUNDS):
            responses = await self._elicitation.respond(self._questions_in(reply), reply) if reply else None
            if reply and not responses:
                await asyncio.sleep(min(0.05 * count, 2))
            try:
                reply = await self._finish(
                    self._begin(reply and reply.get("requestState"), responses or None)
                )
            except CallFailed as failure:
                # The stored state has expired, or came from another process of the server.
                if not (resuming and count == 0 and failure.took_effect == "no"):
                    raise
                self._restart()
                reply = None
                continue
            if reply.get("resultType") != "input_required":
                return reply
        raise CallFailed(Code.TOOL_ERROR, f"the tool had no result after {_MAX_ROUNDS} requests", "maybe")

    def _questions_in(self, reply: Json) -> Json:
        requests = reply.get("inputRequests") or {}
        if not isinstance(requests, dict) or not all(
            isinstance(each, dict) and each.get("method") == "elicitation/create"
            for each in requests.values()
        ):
            message = (
                "the tool wants sampling or roots from its client, and planbus supports only elicitation"
            )
            raise CallFailed(Code.TOOL_ERROR, message, "maybe")
        return {key: each.get("params") for key, each in requests.items()}

    async def _call_in_one_request(self) -> Json:
        """For an older server, which keeps the request open while it asks. An early answer resumes it."""
        held = self._connection.requests.release(self._scope.idempotency_key)
        if held and not held.task.done():
            held.progress = self._scope.progress
            return await self._finish(held)
        if held and not self._idempotent and (reply := held.successful_reply()) is not None:
            # The tool stopped waiting for the answer and finished, so its effect has happened.
            return reply
        self._restart()
        return await self._finish(self._begin(None, None))

    def _restart(self) -> None:
        if self._elicitation.declined and not self._idempotent:
            raise CallFailed(Code.TOOL_ERROR, "its question was declined, so it was not started again", "no")
        self._elicitation.restart()

    def _begin(self, state: Any, responses: Json | None) -> Request:
        request = Request(self._tool.name, self._scope.progress)
        coroutine = self._connection.call(request, self._args, self._scope.idempotency_key, state, responses)
        self._connection.requests.begin(request, coroutine)
        return request

    async def _finish(self, request: Request) -> Json:
        try:
            while isinstance(outcome := await self._connection.requests.next_event(request), ServerQuestion):
                outcome.respond((await self._elicitation.respond({"": outcome.params}, None))[""])
        except Asking:
            self._connection.requests.hold(self._scope.idempotency_key, request)
            raise
        except BaseException:
            request.cancel()
            raise
        return outcome
