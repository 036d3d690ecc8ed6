"""The world for tools, which run on another loop, thread or process than the bus."""

import asyncio
import functools
import typing
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator
from concurrent.futures import Future
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

import msgspec

from planbus.world.store import FactStore
from planbus.world.world import World

A = ParamSpec("A")
T = TypeVar("T")

#: Sends a method's name and arguments to the thread or process that has the store.
Send = Callable[[str, list[Any]], Future[Any]]


class _Relay:
    def __init__(self, send: Send, blocking: bool) -> None:
        self._send = send
        self._blocking = blocking

    def __getattr__(self, method: str) -> Callable[..., Coroutine[Any, Any, Any]]:
        async def call(*args: Any) -> Any:
            reply = self._send(method, list(args))
            return reply.result() if self._blocking else await asyncio.wrap_future(reply)

        return call


def relay(send: Send, *, blocking: bool) -> FactStore:
    return cast(FactStore, _Relay(send, blocking))


@functools.cache
def _hints(method: str) -> list[Any]:
    if method.startswith("_"):
        raise AttributeError(method)
    return list(typing.get_type_hints(getattr(FactStore, method)).values())


def typed_arguments(method: str, args: list[Any]) -> list[Any]:
    """A store method's arguments, converted from JSON data back to their types."""
    return [msgspec.convert(arg, hint) for arg, hint in zip(args, _hints(method)[:-1], strict=True)]


def typed_reply(method: str, reply: Any) -> Any:
    return msgspec.convert(reply, _hints(method)[-1])


def run_blocking(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that blocks where another would suspend. It needs no event loop."""
    try:
        work.send(None)
    except StopIteration as done:
        return cast(T, done.value)
    raise RuntimeError("the world of a plain tool awaited something other than its store")


def _blocking_method(
    method: Callable[Concatenate[World, A], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["SyncWorld", A], T]:
    def call(self: "SyncWorld", /, *args: A.args, **kwargs: A.kwargs) -> T:
        return run_blocking(method(self._world, *args, **kwargs))

    return call


def _blocking_iterator(
    method: Callable[Concatenate[World, A], AsyncGenerator[T, None]],
) -> Callable[Concatenate["SyncWorld", A], Iterator[T]]:
    def call(self: "SyncWorld", /, *args: A.args, **kwargs: A.kwargs) -> Iterator[T]:
        source = method(self._world, *args, **kwargs)
        try:
            while True:
                yield run_blocking(source.__anext__())
        except StopAsyncIteration:
            return
        finally:
            run_blocking(source.aclose())

    return call


class SyncWorld:
    """`World`, for plain tools: the same methods, not awaited."""

    def __init__(self, world: World) -> None:
        self._world = world

    revision = _blocking_method(World.revision)
    get = _blocking_method(World.get)
    get_many = _blocking_method(World.get_many)
    list = _blocking_method(World.list)
    scan = _blocking_iterator(World.scan)
    history = _blocking_method(World.history)
    diff = _blocking_method(World.diff)
    watch = _blocking_iterator(World.watch)
    put = _blocking_method(World.put)
    put_many = _blocking_method(World.put_many)
    update = _blocking_method(World.update)
    delete = _blocking_method(World.delete)
    purge = _blocking_method(World.purge)
    propose = _blocking_method(World.propose)
    settle = _blocking_method(World.settle)
