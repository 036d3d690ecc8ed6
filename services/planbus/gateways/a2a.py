"""An app as an A2A agent: a context is a thread, and a task is one of its runs."""

import asyncio
import math
import re
import secrets
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager, suppress
from typing import Any, NoReturn, TypeVar

from a2a import types as a2a
from a2a.server.context import ServerCallContext
from a2a.server.events import Event
from a2a.server.request_handlers import RequestHandler, validate_request_params
from a2a.types import TaskState
from a2a.utils import errors
from a2a.utils.task import apply_history_length, validate_history_length, validate_page_size
from google.protobuf.message import Message

from planbus.a2a.parts import answer_in
from planbus.client.filters import RunFilter
from planbus.client.listing import newest
from planbus.client.run_client import RunClient
from planbus.client.stream import RunStream
from planbus.client.threads import SEND_SECONDS, ThreadClient, make_post
from planbus.common.json_values import digest
from planbus.gateways import a2a_tasks
from planbus.gateways.a2a_tasks import ANSWER, ENDED
from planbus.gateways.callers import CALLER, Caller
from planbus.gateways.common import AppView, clarification_of
from planbus.gateways.reach import thread_meant
from planbus.history.threads import owner_key, thread_owner
from planbus_bus.bus import Bus
from planbus_schemas.codes import RunStatus
from planbus_schemas.errors import BadInput, PlanbusError
from planbus_schemas.names import thread_of

M = TypeVar("M", bound=Message)

#: In a call's context: an async function that says whether the caller has disconnected.
HAS_LEFT = "has_left"
_ANYONE = "an A2A client"
_CANCEL_SECONDS = 10
_PAGE_SIZE = 50
_PAGE_TOKEN = re.compile(r"(\d+\.\d+) (\S+)")
#: How many of the app's newest runs, or of the tenant's in it, a list looks at.
MAX_LISTED_RUNS = 20_000
_ACTIVE = (TaskState.TASK_STATE_SUBMITTED, TaskState.TASK_STATE_WORKING)


def card_of(app: str, view: AppView, url: str) -> a2a.AgentCard:
    about = (view.planner and view.planner.description) or f"The agent {app}."
    bearer = a2a.SecurityScheme(http_auth_security_scheme=a2a.HTTPAuthSecurityScheme(scheme="Bearer"))
    return a2a.AgentCard(
        name=app,
        description=about,
        version=digest([about, [[each.name, each.args] for each in view.tools]])[:8],
        supported_interfaces=[
            a2a.AgentInterface(url=url, protocol_binding=binding, protocol_version="1.0")
            for binding in ("JSONRPC", "HTTP+JSON")
        ],
        capabilities=a2a.AgentCapabilities(streaming=True, push_notifications=False),
        security_schemes={"token": bearer},
        security_requirements=[a2a.SecurityRequirement(schemes={"token": a2a.StringList()})],
        default_input_modes=["text/plain", *a2a_tasks.INPUT_MODES],
        default_output_modes=["text/plain", "application/json"],
        skills=[a2a.AgentSkill(id=app, name=app, description=about, tags=[app])],
    )


@contextmanager
def _serving(context: ServerCallContext) -> Iterator[Caller]:
    """Gives the caller, and turns the block's errors into A2A's."""
    caller: Caller = context.state[CALLER]
    try:
        yield caller
    except BadInput as error:
        raise errors.InvalidParamsError(str(error)) from None
    except (PlanbusError, TimeoutError) as error:
        raise errors.InternalError(caller.told(error)) from None


def _shown_to(caller: Caller, message: M) -> M:
    """A2A has a context keep the id that its caller gave it, so the tenant is taken off again."""
    if not caller.id_prefix:
        return message
    for field, value in message.ListFields():
        if field.name == "context_id":
            setattr(message, field.name, value.removeprefix(caller.id_prefix))
        elif field.name in ("status", "message", "history", "tasks"):
            for each in [value] if isinstance(value, Message) else value:
                _shown_to(caller, each)
    return message


class A2aGateway(RequestHandler):
    def __init__(self, bus: Bus, app: str, closing: asyncio.Event) -> None:
        self._bus, self._app, self._closing = bus, app, closing

    def _owner(self, caller: Caller) -> str:
        return owner_key(self._app, caller.identity.principal)

    @validate_request_params
    async def on_message_send(
        self, params: a2a.SendMessageRequest, context: ServerCallContext
    ) -> a2a.Task | a2a.Message:
        with _serving(context) as caller:
            run, answered = await self._send(caller, params)
            async with aclosing(self._tasks(run, answered)) as tasks:
                stream, status, _ = await anext(tasks)
                while status.state in _ACTIVE and not params.configuration.return_immediately:
                    if await context.state[HAS_LEFT]() or (later := await anext(tasks, None)) is None:
                        break
                    stream, status, _ = later
            if message := a2a_tasks.message_of(stream.run, stream.mask):
                return _shown_to(caller, message)
            return _shown_to(caller, apply_history_length(_task(stream, status), params.configuration))

    @validate_request_params
    async def on_message_send_stream(
        self, params: a2a.SendMessageRequest, context: ServerCallContext
    ) -> AsyncGenerator[Event, None]:
        with _serving(context) as caller:
            run, answered = await self._send(caller, params)
            async with aclosing(self._events(run, answered, params.configuration)) as events:
                async for event in events:
                    yield _shown_to(caller, event)
                    if (
                        getattr(event, "status", a2a.TaskStatus()).state
                        == TaskState.TASK_STATE_INPUT_REQUIRED
                    ):
                        return

    @validate_request_params
    async def on_subscribe_to_task(
        self, params: a2a.SubscribeToTaskRequest, context: ServerCallContext
    ) -> AsyncGenerator[Event, None]:
        with _serving(context) as caller:
            if (await self._find(caller, params.id)).run.end:
                raise errors.UnsupportedOperationError("The task has ended. Get it instead.")
            async with aclosing(self._events(RunClient(self._bus, params.id), None, None)) as events:
                async for event in events:
                    yield _shown_to(caller, event)

    @validate_request_params
    async def on_get_task(self, params: a2a.GetTaskRequest, context: ServerCallContext) -> a2a.Task:
        validate_history_length(params)
        with _serving(context) as caller:
            return _shown_to(caller, apply_history_length(_task(await self._find(caller, params.id)), params))

    @validate_request_params
    async def on_cancel_task(self, params: a2a.CancelTaskRequest, context: ServerCallContext) -> a2a.Task:
        with _serving(context) as caller:
            if (await self._find(caller, params.id)).run.end:
                raise errors.TaskNotCancelableError("The task has ended.")
            await (run := RunClient(self._bus, params.id)).cancel(by=caller.signer(None, _ANYONE))
            # Undoing may take longer, and the task is then given as it stands.
            with suppress(TimeoutError):
                await run.result(_CANCEL_SECONDS)
            return _shown_to(caller, _task(await self._read(run.id)))

    @validate_request_params
    async def on_list_tasks(
        self, params: a2a.ListTasksRequest, context: ServerCallContext
    ) -> a2a.ListTasksResponse:
        validate_history_length(params)
        validate_page_size(size := params.page_size if params.HasField("page_size") else _PAGE_SIZE)
        if (cursor := _PAGE_TOKEN.fullmatch(params.page_token)) is None and params.page_token:
            raise errors.InvalidParamsError("The page token is not one of this server's.")
        last = (float(cursor[1]), cursor[2]) if cursor else (math.inf, "")
        with _serving(context) as caller:
            found = sorted([each async for each in self._matching(caller, params)], reverse=True)
            rest, tasks = [each for each in found if each < last], []
            for _, run_id in rest[:size]:
                with suppress(BadInput):
                    tasks.append(apply_history_length(_task(await self._read(run_id)), params))
        for task in () if params.include_artifacts else tasks:
            task.ClearField("artifacts")
        token = "{!r} {}".format(*rest[size - 1]) if len(rest) > size else ""
        page = a2a.ListTasksResponse(
            tasks=tasks, next_page_token=token, page_size=size, total_size=len(found)
        )
        return _shown_to(caller, page)

    async def _matching(
        self, caller: Caller, params: a2a.ListTasksRequest
    ) -> AsyncGenerator[tuple[float, str], None]:
        def wanted(summary: Any) -> bool:
            thread = thread_of(summary.run_id)
            return bool(
                summary.app == self._app and thread and _is_context(caller, params.context_id, thread)
            )

        since, looked_at, owners = params.status_timestamp_after.ToMilliseconds(), 0, dict[str, str | None]()
        where = caller.narrowed(RunFilter(app=self._app))
        async with aclosing(newest(self._bus, MAX_LISTED_RUNS, wanted=wanted, where=where)) as entries:
            async for _, summary, at in entries:
                if (looked_at := looked_at + 1) > MAX_LISTED_RUNS:
                    return
                if summary is None or (at is not None and int(at * 1000) < since):
                    continue
                if (thread := thread_of(summary.run_id) or "") not in owners:
                    owners[thread] = await thread_owner(self._bus, thread)
                if owners[thread] == self._owner(caller) and await self._has_state(
                    summary.run_id, summary.status, params.status
                ):
                    yield at or 0.0, summary.run_id

    async def _has_state(self, run_id: str, status: RunStatus, state: int) -> bool:
        if not state or status in (RunStatus.SUCCEEDED, RunStatus.CANCELLED):
            return not state or state == ENDED[status]
        with suppress(BadInput):
            return _status(await self._read(run_id)).state == state
        return False

    async def _find(self, caller: Caller, task_id: str) -> RunStream:
        with suppress(BadInput):
            if (thread := thread_of(task_id)) and await thread_owner(self._bus, thread) == self._owner(
                caller
            ):
                return await self._read(task_id)
        raise errors.TaskNotFoundError

    async def _read(self, run_id: str) -> RunStream:
        """The run as it is now, with its secrets."""
        async with aclosing((stream := RunStream(RunClient(self._bus, run_id))).updates()) as updates:
            await anext(updates)
        if stream.updated_at is not None and not stream.run.submission.thread:
            raise BadInput("The run's id looks like that of a thread's run, but the run is in no thread.")
        return stream

    async def _send(self, caller: Caller, params: a2a.SendMessageRequest) -> tuple[RunClient, str | None]:
        """The message's run, and the id of the tool's question that it answers, if any."""
        message, (text, given) = params.message, a2a_tasks.post_of(params.message)
        validate_history_length(params.configuration)
        if params.configuration.HasField("task_push_notification_config"):
            raise errors.PushNotificationNotSupportedError
        # A repeat is known by its content, since some clients reuse one id for different messages.
        name, context = (
            digest(given),
            await thread_meant(self._bus, caller, message.context_id or secrets.token_hex(12)),
        )
        if message.task_id:
            now = (await self._find(caller, message.task_id)).run
            run, by = RunClient(self._bus, now.id), f"{caller.signer(None, _ANYONE)}, in message {name[:16]}"
            if not _is_context(caller, message.context_id, context := thread_of(run.id) or ""):
                raise BadInput("The task belongs to another context.")
            if name in now.planning.message_ids.values() or any(
                it.by == by for it in now.questions.closed.values()
            ):
                return run, None
            if now.end or now.stop:
                raise errors.UnsupportedOperationError(
                    "The task has ended, or is ending. Send the message to its context."
                )
            if (question := clarification_of(now)) and question.step is not None:
                await run.answer(question, answer_in(message, question.schema), by=by)
                return run, question.id
        post = make_post(self._app, caller.identity.principal)
        post.world = caller.identity.world
        return await ThreadClient(self._bus, context, post).send(text, name, SEND_SECONDS, given), None

    async def _tasks(
        self, run: RunClient, answered: str | None
    ) -> AsyncGenerator[tuple[RunStream, a2a.TaskStatus, list[Any]], None]:
        """Yields at once, and then whenever the run may have changed, until it ends or this server stops."""
        async with aclosing((stream := RunStream(run)).updates()) as updates:
            async for chunks in updates:
                status = _status(stream)
                if answered in stream.run.questions:
                    status = a2a.TaskStatus(state=TaskState.TASK_STATE_WORKING, timestamp=status.timestamp)
                yield stream, status, chunks
                if self._closing.is_set():
                    return

    async def _events(self, run: RunClient, answered: str | None, config: Any) -> AsyncGenerator[Event, None]:
        ids: dict[str, Any] = {"task_id": run.id, "context_id": thread_of(run.id)}
        shown, has_text = None, False

        def text_event(text: str, *, append: bool, last: bool = False) -> Event:
            artifact = a2a.Artifact(artifact_id=ANSWER, parts=[a2a.Part(text=text)])
            return a2a.TaskArtifactUpdateEvent(artifact=artifact, append=append, last_chunk=last, **ids)

        async with aclosing(self._tasks(run, answered)) as tasks:
            async for stream, status, chunks in tasks:
                if shown is None:
                    # However quickly the run has ended, its artifacts and its end follow as events.
                    shown = a2a.TaskStatus(state=TaskState.TASK_STATE_WORKING) if stream.run.end else status
                    (task := _task(stream, shown)).ClearField("artifacts")
                    yield apply_history_length(task, config)
                for chunk in () if stream.run.end else chunks:
                    if chunk.kind in ("text", "reset"):
                        yield text_event(chunk.text, append=has_text and chunk.kind == "text")
                        has_text = True
                    elif chunk.kind == "progress" and chunk.text and status.state in _ACTIVE:
                        note = a2a_tasks.agent_message(
                            run.id, secrets.token_hex(4), [a2a.Part(text=chunk.text)]
                        )
                        progress = a2a.TaskStatus(
                            state=status.state, message=note, timestamp=status.timestamp
                        )
                        yield a2a.TaskStatusUpdateEvent(status=progress, **ids)
                artifacts = a2a_tasks.artifacts_of(stream.run, stream.mask)
                if has_text and stream.run.end and all(each.artifact_id != ANSWER for each in artifacts):
                    yield text_event("", append=False, last=True)
                for artifact in artifacts:
                    yield a2a.TaskArtifactUpdateEvent(artifact=artifact, last_chunk=True, **ids)
                if (status.state, status.message) != (shown.state, shown.message):
                    yield a2a.TaskStatusUpdateEvent(status=(shown := status), **ids)

    async def _no_push(self, *_: Any, **__: Any) -> NoReturn:
        raise errors.PushNotificationNotSupportedError

    on_create_task_push_notification_config = on_get_task_push_notification_config = _no_push
    on_list_task_push_notification_configs = on_delete_task_push_notification_config = _no_push

    async def on_get_extended_agent_card(self, *_: Any, **__: Any) -> NoReturn:
        raise errors.UnsupportedOperationError("This agent has no extended card.")


def _is_context(caller: Caller, given: str, thread: str) -> bool:
    """True too if none is given."""
    return not given or thread in (given, caller.own_id(given))


def _status(stream: RunStream) -> a2a.TaskStatus:
    return a2a_tasks.status_of(stream.run, stream.mask, stream.updated_at)


def _task(stream: RunStream, status: a2a.TaskStatus | None = None) -> a2a.Task:
    return a2a_tasks.task_of(stream.run, stream.mask, status or _status(stream))
