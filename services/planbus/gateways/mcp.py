"""An app as an MCP server. Each call is a run, whose id is all the state that a caller brings back."""

import asyncio
import secrets
from collections.abc import Mapping
from contextlib import aclosing, suppress
from importlib.metadata import version
from typing import Any

import anyio
import mcp_types as types
from mcp import MCPError
from mcp.server import Server, ServerRequestContext
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from planbus.client.run_client import RunClient
from planbus.client.stream import Chunk, RunStream
from planbus.client.submission import make_submission
from planbus.client.submit import submit
from planbus.common.json_values import compact, same
from planbus.common.jsonschema.validate import fits, violations
from planbus.common.text import preview
from planbus.gateways import mcp_forms, mcp_tools
from planbus.gateways.callers import CALLER, Caller
from planbus.gateways.common import AppView, awaits_operator, clarification_of, view_of
from planbus.gateways.reach import reaches_run
from planbus.plans.references import literal
from planbus.plans.secrets import Mask
from planbus_bus.bus import Bus
from planbus_schemas.codes import RunStatus
from planbus_schemas.errors import BadInput, PlanbusError
from planbus_schemas.outcomes import Question
from planbus_schemas.tools import ToolSpec

Result = types.CallToolResult | types.InputRequiredResult

_PREFIX = "mcp-"
_PAGE = 500
_CANCEL_SECONDS = 5


class McpGateway:
    def __init__(
        self, bus: Bus, app: str, principal: Mapping[str, Any] | None, closing: asyncio.Event
    ) -> None:
        """Once `closing` is set, a call that ends early leaves its run as it is.

        Over HTTP there is no `principal`, since each request has a caller of its own.
        """
        self._bus, self._app, self._closing = bus, app, closing
        self._only_caller = None if principal is None else Caller.unnamed(principal)
        self.server: Server[Any] = Server(
            app, version=version("planbus"), on_list_tools=self._list, on_call_tool=self._call
        )

    def _caller(self, ctx: ServerRequestContext[Any]) -> Caller:
        request: Any = ctx.request
        caller: Caller = self._only_caller or request.scope[CALLER]
        return caller

    def _signer(self, ctx: ServerRequestContext[Any]) -> str:
        return self._caller(ctx).signer(None, "an MCP client")

    def _tools(self, ctx: ServerRequestContext[Any], view: AppView) -> dict[str, ToolSpec]:
        """Calling a tool submits a plan, so a token for goals only is offered none."""
        return {} if self._caller(ctx).identity.goals_only else mcp_tools.tools_by_name(self._app, view)

    async def _list(
        self, ctx: ServerRequestContext[Any], params: types.PaginatedRequestParams | None
    ) -> types.ListToolsResult:
        view, after = await view_of(self._bus, self._app), (params and params.cursor) or ""
        tools = self._tools(ctx, view)
        names = [name for name in sorted(tools) if name > after]
        page = [mcp_tools.listed_tool(name, tools[name]) for name in names[:_PAGE]]
        return types.ListToolsResult(
            tools=page if after else [mcp_tools.goal_tool(self._app, view), *page],
            next_cursor=names[_PAGE - 1] if len(names) > _PAGE else None,
        )

    async def _call(self, ctx: ServerRequestContext[Any], params: types.CallToolRequestParams) -> Result:
        args, run, caller, by = params.arguments or {}, None, self._caller(ctx), self._signer(ctx)
        try:
            view = await view_of(self._bus, self._app)
            tool = self._tools(ctx, view).get(params.name)
            if tool is None and params.name != self._app:
                raise MCPError(types.INVALID_PARAMS, f"There is no tool {preview(params.name)}.")
            picked_up = None if tool else args.get("run_id") or None
            if known := params.request_state or picked_up:
                run = await self._find(caller, known, None if tool else args.get("goal"))
            else:
                # Named first, so that a cancel during the submission finds it.
                run = RunClient(self._bus, _PREFIX + secrets.token_hex(12))
            try:
                if not known:
                    run = await self._submit(caller, run.id, view, tool, args)
                elif params.request_state:
                    return await self._resume(ctx, run, tool, params.input_responses or {})
                elif "answer" in args and (question := clarification_of(run.last_read)):
                    await run.answer(question, mcp_forms.as_answer(question.schema, args["answer"]), by=by)
                return await self._follow(ctx, run, tool)
            except asyncio.CancelledError:
                # Neither a caller that only picked the run up, nor a token that has expired, cancels the run.
                if not (picked_up or caller.lapsed or self._closing.is_set()):
                    with anyio.move_on_after(_CANCEL_SECONDS, shield=True), suppress(PlanbusError):
                        await run.cancel(by=by)
                raise
        except PlanbusError as error:
            more = f' The run is "{run.id}".' if run and run.trace_id else ""
            return mcp_tools.message(f"{caller.told(error)}{more}")

    async def _find(self, caller: Caller, run_id: object, goal: object) -> RunClient:
        submission, identity = None, caller.identity
        if (
            isinstance(run_id, str)
            and run_id.startswith(_PREFIX)
            and await reaches_run(self._bus, identity, run_id)
        ):
            with suppress(BadInput):
                _, submission = await (run := RunClient(self._bus, run_id)).read_with_submission()
        if not (
            submission and submission.app == self._app and same(submission.principal, identity.principal)
        ):
            raise BadInput(f"This server has started no run {preview(run_id)}.")
        if goal and goal != submission.goal:
            raise BadInput(
                "That run has another goal. To pick it up, leave goal out. To start anew, leave run_id out."
            )
        return run

    async def _submit(
        self, caller: Caller, run_id: str, view: AppView, tool: ToolSpec | None, args: dict[str, Any]
    ) -> RunClient:
        schema = tool.args if tool else mcp_tools.goal_tool(self._app, view).input_schema
        faults = violations(schema, args)
        if not (tool or faults) and view.planner and view.planner.args:
            faults = violations(view.planner.args, args.get("input", {}))
        if faults:
            raise BadInput(Mask.of(schema, args).message(f"The arguments do not fit: {'; '.join(faults)}"))
        if not (tool or args.get("goal")):
            raise BadInput(f"Give {'a goal, or ' * bool(view.planner)}the run_id of a call that was waiting.")
        step = tool and {"id": "call", "tool": tool.name, "args": literal(args)}
        plan = {"steps": [step], "answer": "${call}"} if step else None
        goal, given = (None, None) if tool else (args["goal"], args.get("input"))
        submission = make_submission(goal, plan, given, self._app, caller.identity.principal, None, None)
        submission.as_given, submission.world = bool(tool), caller.identity.world
        return await submit(self._bus, submission, run_id)

    async def _resume(
        self,
        ctx: ServerRequestContext[Any],
        run: RunClient,
        tool: ToolSpec | None,
        responses: Mapping[str, Any],
    ) -> Result:
        question = clarification_of(run.last_read)
        if not (question and isinstance(response := responses.get(question.id), types.ElicitResult)):
            return await self._follow(ctx, run, tool)
        if response.action == "cancel":
            return await self._follow(ctx, run, tool, may_elicit=False)
        return await self._follow(
            ctx, run, tool, await _respond(run, question, response, self._signer(ctx)), question.id
        )

    async def _follow(
        self,
        ctx: ServerRequestContext[Any],
        run: RunClient,
        tool: ToolSpec | None,
        fault: str = "",
        answered: str = "",
        *,
        may_elicit: bool = True,
    ) -> Result:
        stream, progress = RunStream(run), _Progress(ctx)
        # A client whose connection breaks can still pick the run up.
        await progress.send(Chunk("progress", f"run_id: {run.id}", done=0))
        async with aclosing(stream.updates()) as updates:
            async for chunks in updates:
                for chunk in chunks:
                    await progress.send(chunk)
                now, question = stream.run, clarification_of(stream.run)
                if now.end:
                    return mcp_tools.ended(now, stream.mask, tool)
                if self._closing.is_set():
                    return self._waiting(run, tool, "This server is stopping, and the run goes on.")
                if question and (fault or question.id != answered):
                    text = stream.mask.text(f"{fault}\n{question.text}").strip()
                    form = types.ElicitRequestFormParams(
                        message=text, requested_schema=mcp_forms.form_for(question.schema)
                    )
                    if not (may_elicit and _can_elicit(ctx)):
                        return self._waiting(run, tool, stream.mask.text(_asks(question)))
                    if ctx.protocol_version in MODERN_PROTOCOL_VERSIONS:
                        requests: Any = {question.id: types.ElicitRequest(params=form)}
                        return types.InputRequiredResult(input_requests=requests, request_state=run.id)
                    try:
                        response = await ctx.session.elicit_form(text, form.requested_schema, ctx.request_id)
                    except MCPError:
                        response = types.ElicitResult(action="cancel")
                    if response.action == "cancel":
                        return self._waiting(run, tool, stream.mask.text(_asks(question)))
                    fault, answered = await _respond(run, question, response, self._signer(ctx)), question.id
                elif now.status is RunStatus.WAITING and not question and await run.waits_for_person():
                    return self._waiting(run, tool, awaits_operator(now) or "It waits for an event.")
        raise AssertionError("a run's updates end with the run")

    def _waiting(self, run: RunClient, tool: ToolSpec | None, why: str) -> types.CallToolResult:
        text = (
            f"This is not done yet. {why} Do not make the call again: to pick it up, "
            f'call "{self._app}" with run_id "{run.id}".'
        )
        # A tool's result must fit its schema, unless it is an error.
        return mcp_tools.message(text, is_error=tool is not None, run=run.last_read, status="waiting")


def _asks(question: Question) -> str:
    shape = "" if question.schema is None else f", as JSON that fits {compact(question.schema)}"
    return f"It asks: {question.text}\nGive the reply in `answer`{shape}."


def _can_elicit(ctx: ServerRequestContext[Any]) -> bool:
    capabilities = ctx.session.client_capabilities
    wanted = capabilities.elicitation if capabilities else None
    return wanted is not None and (wanted.form is not None or wanted.url is None)


async def _respond(run: RunClient, question: Question, response: types.ElicitResult, by: str) -> str:
    """Returns what is wrong with the answer, if anything."""
    schema = question.schema
    if response.action == "accept":
        values = [mcp_forms.answer_from(schema, response.content or {})]
    else:
        values = [each for each in (None, False) if schema is not None and fits(schema, each)]
    try:
        if values:
            await run.answer(question, values[0], by=by)
        else:
            await run.cancel(by=by, reason="it declined to answer")
    except BadInput as error:
        return str(error) if question.id in (await run.read()).questions else ""
    return ""


class _Progress:
    """MCP's progress must rise, and that of a run's next step starts anew."""

    def __init__(self, ctx: ServerRequestContext[Any]) -> None:
        self._ctx, self._last = ctx, -1.0

    async def send(self, chunk: Chunk) -> None:
        if chunk.kind != "progress":
            return
        rises = chunk.done is not None and chunk.done > self._last
        self._last = chunk.done if chunk.done is not None and rises else self._last + 1
        await self._ctx.session.report_progress(
            self._last, chunk.total if rises else None, chunk.text or None
        )
