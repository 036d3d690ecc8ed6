"""Threads as the page shows them: the recent ones, one with its live run, and writing to that one."""

from contextlib import aclosing, suppress
from itertools import islice
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from planbus.client.filters import ALL_RUNS
from planbus.client.listing import each_of, newest, take
from planbus.console.access import CLIENT, READER
from planbus.console.api.questions import OpenQuestion, first_of, opened
from planbus.console.api.steering import Started
from planbus.console.api.threads import deliver, require_thread
from planbus.console.backend import Backend
from planbus.console.routing import PAGE, NotFound, Position, Routes, masked
from planbus.history.threads import await_reply, owner_key, untaken
from planbus.plans.secrets import Mask
from planbus.runs.conversation import MAX_MESSAGES
from planbus.runs.world_keys import covers
from planbus_bus.stores.threads import Posted
from planbus_schemas.codes import RunStatus
from planbus_schemas.errors import NotGranted
from planbus_schemas.messages import Post
from planbus_schemas.names import TENANT, USER, principal_value, thread_of
from planbus_schemas.outcomes import Summary
from planbus_schemas.stored import ThreadEntry

routes = Routes()

_THREADS, _MESSAGES, _WAITING, _QUESTIONS = 50, 50, 20, 5
# Bounds the work of one request where few runs are of threads.
_MAX_SCANNED = 10_000


class ListedThread(Struct, kw_only=True):
    """`status`, `goal` and `updated_at` are those of its latest run."""

    id: str
    app: str
    user: str
    status: RunStatus
    goal: str
    updated_at: float | None


class ThreadList(Struct):
    """`next` is the `cursor` of the following page, or null at the end. A page before it may be short."""

    threads: list[ListedThread]
    next: int | None


class PlacedMessage(Struct):
    """A message that no run has taken has no `run_id`."""

    position: int
    role: Literal["user", "assistant"]
    content: str
    run_id: str | None


class LiveRun(Struct):
    run_id: str
    status: RunStatus


class ThreadView(Struct, kw_only=True):
    """`earlier` is the `before` of the page before. `cannot_send` says why this caller cannot write to it."""

    id: str
    app: str
    user: str
    messages: list[PlacedMessage]
    earlier: int | None
    cannot_send: str | None
    live: LiveRun | None = None
    questions: list[OpenQuestion] = []
    open_questions: int = 0


class NextMessage(Struct, kw_only=True, forbid_unknown_fields=True):
    text: str
    id: str


def _user_of(principal: dict[str, Any]) -> str:
    return " · ".join(filter(None, (principal_value(principal, key)[:200] for key in (USER, TENANT))))


@routes.get(f"{PAGE}/threads", READER)
async def list_threads(backend: Backend, text: str = "", cursor: Position | None = None) -> ThreadList:
    """List threads by the start of their latest runs, newest first.

    Each word of `text` is searched for in their ids, apps, tenants and users, ignoring case.
    """
    identity, words, seen = backend.caller.identity, text.casefold().split(), set[str]()

    def has_words(run: Summary, principal: dict[str, Any]) -> bool:
        about = f"{thread_of(run.run_id)} {run.app} {_user_of(principal)}".casefold()
        return all(word in about for word in words)

    def wanted(run: Summary) -> bool:
        is_reached = identity.reaches(run.app, run.principal)
        return is_reached and thread_of(run.run_id) is not None and has_words(run, run.principal)

    async def listed(found: tuple[Summary, float | None]) -> ListedThread | None:
        run, updated_at = found
        last = await backend.bus.threads.last(thread := thread_of(run.run_id) or "")
        # A thread with a later run is on an earlier page. A run that has only just begun has no entry yet.
        if (last is None or last.run_id != run.run_id) and (run.status.ended or (last and not last.final)):
            return None
        mask = await backend.masks.of(run.run_id)
        # A search must not be able to confirm a secret.
        if not has_words(run, principal := mask.value(run.principal)):
            return None
        goal, user = mask.listed_goal(run.goal or ""), _user_of(principal)
        return ListedThread(
            id=thread, app=run.app, user=user, status=run.status, goal=goal, updated_at=updated_at
        )

    runs, scanned, following = list[tuple[Summary, float | None]](), 0, None
    where = backend.caller.narrowed(ALL_RUNS)
    async with aclosing(newest(backend.bus, _THREADS, cursor, wanted, where)) as entries:
        async for position, run, updated_at in entries:
            is_new = run is not None and thread_of(run.run_id) not in seen
            if position is not None and ((is_new and len(runs) >= _THREADS) or scanned == _MAX_SCANNED):
                following = position + 1
                break
            scanned += position is not None
            if run and is_new:
                seen.add(thread_of(run.run_id) or "")
                runs.append((run, updated_at))
    return ThreadList([each for each in await each_of(runs, listed) if each], following)


async def _waiting(backend: Backend, thread: str, last: ThreadEntry | None) -> list[Posted]:
    async with aclosing(untaken(backend.bus, thread, last)) as messages:
        return await take(messages, _WAITING)


async def _last_post(backend: Backend, thread: str, last: ThreadEntry | None, waiting: list[Posted]) -> Post:
    latest = waiting[-1] if waiting else last and await backend.bus.threads.message(thread, last.cursor)
    if not latest:
        raise NotFound(f'The last run of thread "{thread}" is being deleted.')
    return latest.post


def _next_post(backend: Backend, last: Post) -> Post:
    """A message from the page must not lift the limits that the thread's own program has set.

    Raises NotGranted.
    """
    caller = backend.caller
    CLIENT.require(caller.identity)
    if not backend.bus.inbox.may_send("submit"):
        raise NotGranted("This console's NATS user lacks the role client.")
    principal = last.principal if caller.identity.name is None else caller.identity.principal
    if owner_key(last.app, principal) != owner_key(last.app, last.principal):
        raise NotGranted("Only the user who began this thread can write to it.")
    if last.private:
        raise NotGranted("A command hosts this thread's app. Go on with `planbus chat --thread`.")
    caller.require_app(last.app, last.tools)
    own = caller.identity.world
    world = last.world if covers(own, last.world) else own
    return replace(last, text="", input={}, restored_from=None, world=world)


@routes.get(f"{PAGE}/threads/{{thread}}", READER)
async def get_thread(backend: Backend, thread: str, before: Position | None = None) -> ThreadView:
    """Get a thread's latest messages, or those before a position, and its live run with its questions."""
    await require_thread(backend, thread)
    await await_reply(backend.bus, thread)
    last = await backend.bus.threads.last(thread)
    post = await _last_post(backend, thread, last, waiting := await _waiting(backend, thread, last))
    count = last.position if last else 0
    end = count if before is None else min(before - 1, count)
    start, entries = max(end - _MESSAGES, 0), list[ThreadEntry]()
    async with aclosing(backend.bus.threads.entries(thread, start)) as stored:
        async for entry in stored:
            # A secret that the user gives may first be used by a later run, whose planner still sees it.
            if entry.position > min(end + MAX_MESSAGES, count):
                break
            if last and entry.owner == last.owner:
                entries.append(entry)
    latest = last.run_id if last and not last.final else waiting[0].run_id if waiting else None
    runs = dict.fromkeys([*([latest] if latest else []), *(each.run_id for each in reversed(entries))])
    mask = await backend.masks.of(*runs) if runs else Mask()
    messages = [
        PlacedMessage(it.position, it.role, mask.text(it.content), it.run_id)
        for it in entries
        if it.position <= end
    ]
    # Retention removes a thread's oldest runs first, so there is nothing before a page that begins late.
    earlier = start + 1 if start and messages and messages[0].position == start + 1 else None
    cannot_send = None
    try:
        _next_post(backend, post)
    except NotGranted as error:
        cannot_send = f"You can only read this thread. {error}"
    user = _user_of(mask.value(post.principal))
    view = ThreadView(
        id=thread, app=post.app, user=user, messages=messages, earlier=earlier, cannot_send=cannot_send
    )
    if before is None:
        for position, each in enumerate(waiting, count + 1):
            messages.append(PlacedMessage(position, "user", mask.text(each.post.text), None))
        if latest:
            await _add_live_run(backend, view, latest)
    return view


async def _add_live_run(backend: Backend, view: ThreadView, run_id: str) -> None:
    with suppress(NotFound):
        async with backend.open_run(run_id) as cached:
            asked = cached.run.questions
            view.live, view.open_questions = LiveRun(run_id, cached.run.status), len(asked)
            first = first_of(islice(asked.values(), _QUESTIONS))
            view.questions = [masked(cached.mask, opened(cached, each)) for each in first]


@routes.post(f"{PAGE}/threads/{{thread}}/messages", CLIENT, 202)
async def continue_thread(backend: Backend, thread: str, body: NextMessage) -> Started:
    """Send a message with the app, the principal and the limits of the thread's last one."""
    await require_thread(backend, thread)
    last = await backend.bus.threads.last(thread)
    post = await _last_post(backend, thread, last, await _waiting(backend, thread, last))
    return await deliver(backend, thread, _next_post(backend, post), body.text, body.id)
