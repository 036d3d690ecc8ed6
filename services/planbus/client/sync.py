"""`connect_sync`: the client for plain code. Each method is its async namesake, not awaited."""

import functools
from collections.abc import AsyncIterable, Callable, Coroutine, Generator, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

from planbus.client.background import Background, Session
from planbus.client.client import Client, connect
from planbus.client.handle import RunHandle
from planbus.client.subscriptions import Subscription
from planbus.client.threads import Thread
from planbus.world.relay import SyncWorld, relay
from planbus.world.world import World

A = ParamSpec("A")
T = TypeVar("T")
W = TypeVar("W")


def connect_sync(
    url: str | None = None, *, namespace: str | None = None, author: str | None = None
) -> "SyncClient":
    """Like `connect`. Threads may share the client, and a forked process connects again by itself."""
    background = Background(lambda: connect(url, namespace=namespace, author=author))
    return SyncClient(background, lambda client: client)


class _Wrapper(Generic[W]):
    """Stands for an object of the async client, which `make` builds again after a fork."""

    def __init__(self, background: Background, make: Callable[[Client], W], made: W | None = None) -> None:
        self._background, self._make = background, make
        session = background.session()
        self._made = session, make(session.client) if made is None else made

    def _current(self) -> tuple[Session, W]:
        if (session := self._background.session()) is not self._made[0]:
            self._made = session, self._make(session.client)
        return self._made

    def _world(self, run_id: str | None) -> SyncWorld:
        background = self._background

        def send(method: str, args: list[Any]) -> Any:
            session = background.session()
            return session.start(lambda: getattr(session.client._bus.facts, method)(*args))

        return SyncWorld(World(relay(send, blocking=True), background.session().client._author, run_id))


def _blocking(
    method: Callable[Concatenate[W, A], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[_Wrapper[W], A], T]:
    @functools.wraps(method)
    def call(self: _Wrapper[W], /, *args: A.args, **kwargs: A.kwargs) -> T:
        session, wrapped = self._current()
        return session.call(lambda: method(wrapped, *args, **kwargs))

    return call


def _iterating(
    method: Callable[Concatenate[W, A], AsyncIterable[T]],
) -> Callable[Concatenate[_Wrapper[W], A], Generator[T, None, None]]:
    @functools.wraps(method)
    def call(self: _Wrapper[W], /, *args: A.args, **kwargs: A.kwargs) -> Generator[T, None, None]:
        session, wrapped = self._current()
        yield from session.iterate(method(wrapped, *args, **kwargs))

    return call


def _giving_run(
    method: Callable[Concatenate[W, A], Coroutine[Any, Any, RunHandle]],
) -> Callable[Concatenate[_Wrapper[W], A], "SyncRunHandle"]:
    @functools.wraps(method)
    def call(self: _Wrapper[W], /, *args: A.args, **kwargs: A.kwargs) -> "SyncRunHandle":
        run_id = (run := _blocking(method)(self, *args, **kwargs)).id
        return SyncRunHandle(self._background, lambda client: client.run(run_id), run)

    return call


class SyncRunHandle(_Wrapper[RunHandle]):
    @property
    def id(self) -> str:
        return self._made[1].id

    @property
    def trace_id(self) -> str | None:
        return self._made[1].trace_id

    @property
    def world(self) -> SyncWorld:
        return self._world(self.id)

    def __repr__(self) -> str:
        return repr(self._made[1])

    status = _blocking(RunHandle.status)
    result = _blocking(RunHandle.result)
    stream = _iterating(RunHandle.stream)
    approve = _blocking(RunHandle.approve)
    deny = _blocking(RunHandle.deny)
    answer = _blocking(RunHandle.answer)
    cancel = _blocking(RunHandle.cancel)
    delete = _blocking(RunHandle.delete)
    fork = _giving_run(RunHandle.fork)
    retry = _giving_run(RunHandle.retry)
    preview_fork = _blocking(RunHandle.preview_fork)


class SyncThread(_Wrapper[Thread]):
    @property
    def id(self) -> str:
        return self._made[1].id

    def __repr__(self) -> str:
        return repr(self._made[1])

    send = _giving_run(Thread.send)
    messages = _blocking(Thread.messages)


class SyncSubscription:
    """Receives messages inside `with`, or for the duration of a `for`."""

    def __init__(self, background: Background, subscription: Subscription[Any]) -> None:
        self._background, self._subscription = background, subscription
        self._session = background.session()
        self._stack = ExitStack()

    @property
    def missed(self) -> int:
        return self._subscription.missed

    def __enter__(self) -> Self:
        self._stack.enter_context(self._session.enter(self._subscription))
        return self

    def __exit__(self, *details: Any) -> None:
        self._stack.__exit__(*details)

    def __iter__(self) -> Iterator[Any]:
        # A generator, so that the client stays open for as long as the loop lasts.
        yield from self._session.iterate(self._subscription)

    def __next__(self) -> Any:
        try:
            return self._session.call(self._subscription.__anext__)
        except StopAsyncIteration:
            raise StopIteration from None


def _giving_thread(
    method: Callable[Concatenate[Client, A], Thread],
) -> Callable[Concatenate["SyncClient", A], SyncThread]:
    @functools.wraps(method)
    def call(self: "SyncClient", /, *args: A.args, **kwargs: A.kwargs) -> SyncThread:
        return SyncThread(self._background, lambda client: method(client, *args, **kwargs))

    return call


class SyncClient(_Wrapper[Client]):
    """It is open until `close`, the end of its `with` block, or the end of the process."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._background.close()

    @property
    def world(self) -> SyncWorld:
        return self._world(None)

    def run(self, run_id: str) -> SyncRunHandle:
        return SyncRunHandle(self._background, lambda client: client.run(run_id))

    def subscribe(self, *topics: str, **options: Any) -> SyncSubscription:
        return SyncSubscription(self._background, self._current()[1].subscribe(*topics, **options))

    @contextmanager
    def serve(self, name: str, fn: Callable[..., Any], **options: Any) -> Iterator[None]:
        session = self._background.session()

        async def make() -> Any:
            return session.client.serve(name, fn, **options)

        with session.enter(session.call(make)):
            yield

    thread = _giving_thread(Client.thread)
    submit = _giving_run(Client.submit)
    runs = _blocking(Client.runs)
    retry = _blocking(Client.retry)
    cancel = _blocking(Client.cancel)
    delete = _blocking(Client.delete)
    approvals = _blocking(Client.approvals)
    approve = _blocking(Client.approve)
    deny = _blocking(Client.deny)
    erase = _blocking(Client.erase)
    usage = _blocking(Client.usage)
    tools = _blocking(Client.tools)
    pause = _blocking(Client.pause)
    resume = _blocking(Client.resume)
    questions = _iterating(Client.questions)
    subscriptions = _blocking(Client.subscriptions)
    unsubscribe = _blocking(Client.unsubscribe)
    broadcast = _blocking(Client.broadcast)
    request = _blocking(Client.request)
