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

#: Asks whoever has the shelf to call one of its methods.
Ask = Callable[[str, list[Any]], Future[Any]]


class _Relay:
    def __init__(self, ask: Ask, blocking: bool) -> None:
        self._ask = ask
        self._blocking = blocking

    def __getattr__(self, method: str) -> Callable[..., Coroutine[Any, Any, Any]]:
        async def call(*args: Any) -> Any:
            reply = self._ask(method, list(args))
            return reply.result() if self._blocking else await asyncio.wrap_future(reply)

        return call


def relay(ask: Ask, *, blocking: bool) -> FactStore:
    return cast(FactStore, _Relay(ask, blocking))


@functools.cache
def _hints(method: str) -> list[Any]:
    if method.startswith("_"):
        raise AttributeError(method)
    return list(typing.get_type_hints(getattr(FactStore, method)).values())


def typed_arguments(method: str, args: list[Any]) -> list[Any]:
    """A shelf method's arguments, after a journey as JSON."""
    return [msgspec.convert(arg, hint) for arg, hint in zip(args, _hints(method)[:-1], strict=True)]


def typed_reply(method: str, reply: Any) -> Any:
    return msgspec.convert(reply, _hints(method)[-1])


def run_blocking(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that blocks where another would suspend. It needs no event loop."""
    try:
        work.send(None)
    except StopIteration as done:
        return cast(T, done.value)
    raise RuntimeError("the world of a plain tool awaited something else than its shelf")


def _plain(
    method: Callable[Concatenate[World, A], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["SyncWorld", A], T]:
    def call(self: "SyncWorld", /, *args: A.args, **kwargs: A.kwargs) -> T:
        return run_blocking(method(self._world, *args, **kwargs))

    return call


def _iterated(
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

    revision = _plain(World.revision)
    get = _plain(World.get)
    get_many = _plain(World.get_many)
    list = _plain(World.list)
    scan = _iterated(World.scan)
    history = _plain(World.history)
    diff = _plain(World.diff)
    watch = _iterated(World.watch)
    put = _plain(World.put)
    put_many = _plain(World.put_many)
    update = _plain(World.update)
    delete = _plain(World.delete)
    propose = _plain(World.propose)
    settle = _plain(World.settle)
