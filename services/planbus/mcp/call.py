"""One call of an MCP tool, from its first request to its reply or its next question."""

import asyncio
from typing import TYPE_CHECKING, Any

from planbus.app.context import Asking, CallFailed, CallScope
from planbus.mcp.config import ServerConfig
from planbus.mcp.elicitation import Elicitation
from planbus.mcp.requests import AmbiguousElicitation, Exchange, Question
from planbus.mcp.tool_specs import McpTool
from planbus_schemas.codes import Code

if TYPE_CHECKING:
    from planbus.mcp.connection import Connection

_MOST_ROUNDS = 1_000


class ToolCall:
    def __init__(
        self, link: "Connection", config: ServerConfig, tool: McpTool, args: dict[str, Any], scope: CallScope
    ) -> None:
        self._link = link
        self._config = config
        self._tool = tool
        self._args = args
        self._scope = scope
        self._idempotent = tool.spec.idempotent
        self._interview = Elicitation(scope, args, config.secrets.sensitive, idempotent=self._idempotent)

    async def reply(self) -> dict[str, Any]:
        """Raises Asking, CallFailed or Retry."""
        stopped_at = await self._interview.recall()
        if self._link.modern:
            return await self._in_rounds(stopped_at)
        probe = not self._idempotent and self._config.transport != "http"
        for _ in range(3):
            try:
                async with self._link.exchanges.turn(self._tool.name, probe=probe):
                    return await self._in_one_request()
            except AmbiguousElicitation:
                if not self._idempotent:
                    break
        message = (
            "several calls asked questions at once, and this server does not say whose each is, "
            "so they were stopped there. From now on they take turns"
        )
        raise CallFailed(Code.LOST, message, "maybe")

    async def _in_rounds(self, reply: dict[str, Any] | None) -> dict[str, Any]:
        """The server keeps nothing: a question comes as a reply, with a state to send back."""
        resuming = reply is not None
        if not resuming:
            self._start_again()
        for count in range(_MOST_ROUNDS):
            responses = await self._interview.respond(self._questions_in(reply), reply) if reply else None
            if reply and not responses:
                await asyncio.sleep(min(0.05 * count, 2))
            try:
                reply = await self._finish(
                    self._begin(reply and reply.get("requestState"), responses or None)
                )
            except CallFailed as failure:
                # The state has expired, or it is another process's.
                if not (resuming and count == 0 and failure.took_effect == "no"):
                    raise
                self._start_again()
                reply = None
                continue
            if reply.get("resultType") != "input_required":
                return reply
        raise CallFailed(Code.TOOL_ERROR, f"the tool had no result after {_MOST_ROUNDS} requests", "maybe")

    def _questions_in(self, reply: dict[str, Any]) -> dict[str, Any]:
        requests = reply.get("inputRequests") or {}
        if not isinstance(requests, dict) or not all(
            isinstance(each, dict) and each.get("method") == "elicitation/create"
            for each in requests.values()
        ):
            message = "the tool wants sampling or roots from its client, and planbus only puts questions"
            raise CallFailed(Code.TOOL_ERROR, message, "maybe")
        return {key: each.get("params") for key, each in requests.items()}

    async def _in_one_request(self) -> dict[str, Any]:
        """An older server keeps the request open while it asks. It is held for a prompt answer."""
        held = self._link.exchanges.release(self._scope.idempotency_key)
        if held and not held.task.done():
            held.progress = self._scope.progress
            return await self._finish(held)
        if held and not self._idempotent and (reply := held.success()) is not None:
            # It gave up waiting and went on, so its effect has happened.
            return reply
        self._start_again()
        return await self._finish(self._begin(None, None))

    def _start_again(self) -> None:
        if self._interview.declined and not self._idempotent:
            raise CallFailed(Code.TOOL_ERROR, "its question was declined, so it was not started again", "no")
        self._interview.start_again()

    def _begin(self, state: Any, responses: dict[str, Any] | None) -> Exchange:
        exchange = Exchange(self._tool.name, self._scope.progress)
        request = self._link.call(exchange, self._args, self._scope.idempotency_key, state, responses)
        self._link.exchanges.begin(exchange, request)
        return exchange

    async def _finish(self, exchange: Exchange) -> dict[str, Any]:
        try:
            while isinstance(outcome := await self._link.exchanges.follow(exchange), Question):
                outcome.respond((await self._interview.respond({"": outcome.params}, None))[""])
        except Asking:
            self._link.exchanges.hold(self._scope.idempotency_key, exchange)
            raise
        except BaseException:
            exchange.drop()
            raise
        return outcome
