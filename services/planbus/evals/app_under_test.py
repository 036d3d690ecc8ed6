"""The app as it is tested: a copy with a fixed set of tools, whose models may be recorded or replayed."""

import asyncio
from collections.abc import Iterator
from contextlib import closing, contextmanager
from copy import copy
from os import PathLike
from typing import Any

from planbus.app.tool import Tool
from planbus.hosting.app import App
from planbus.models.planner import engine_of, wrap_models
from planbus.models.recording import Recorder, Replayer
from planbus.testing.runtime import AppRuntime
from planbus_schemas.errors import BadInput

File = str | PathLike[str]


@contextmanager
def app_under_test(app: App, record: File | None, replay: File | None) -> Iterator[tuple[App, AppRuntime]]:
    """MCP servers run once for all trials, on the stage. Only a whole run enters the app's lifespan."""
    if not isinstance(app, App):
        raise BadInput(f"Give the App first, not a {type(app).__name__}.")
    if app._planner is None:
        raise BadInput(f'App "{app.name}" has no planner to test. Give it an @app.planner, or a model.')
    subject, keeper = copy(app), copy(app)
    subject._planner = _taped(app._planner, record, replay)
    keeper._lifespan, keeper._tools = None, dict(app._tools)
    with closing(AppRuntime(keeper)) as runtime:
        subject._servers = []
        subject._tools = {
            name: tool if name in app._tools else _on(runtime, tool)
            for name, tool in [*keeper._tools.items()]
        }
        yield subject, runtime


def _on(runtime: AppRuntime, tool: Tool) -> Tool:
    """Each run has a loop of its own, and a server's connection belongs to the loop that opened it."""
    real = tool.function.fn

    async def call(**arguments: Any) -> Any:
        loop = runtime._runner.app_loop
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(real(**arguments), loop))

    moved = copy(tool)
    moved.function = copy(tool.function)
    moved.function.fn = call
    return moved


def _taped(planner: Any, record: File | None, replay: File | None) -> Any:
    if record is not None and replay is not None:
        raise BadInput("Replies are either recorded or replayed. Leave one of the two out.")
    if (engine := engine_of(planner)) is None:
        if record is not None or replay is not None:
            raise BadInput("Only a model's replies are recorded and replayed, and this planner is code.")
        return planner
    if replay is not None:
        replayer = Replayer(replay)
        return wrap_models(planner, lambda _: replayer)
    engine.check()
    if record is None:
        return planner
    recorders: dict[Any, Recorder] = {}

    def recorded(model: Any) -> Recorder:
        """One for each model: a new one would forget the earlier replies to a repeated prompt."""
        if id(model) not in recorders:
            recorders[id(model)] = Recorder(model, record)
        return recorders[id(model)]

    return wrap_models(planner, recorded)
