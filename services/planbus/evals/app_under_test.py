"""The app as it is tested: a copy with a fixed set of tools, whose models may be recorded or replayed."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from copy import copy
from dataclasses import replace
from os import PathLike
from typing import Any

from planbus.app.definition import AppDefinition
from planbus.app.tool import Tool
from planbus.hosting.app import App, definition_of
from planbus.models.chat import Chat
from planbus.models.planner import ModelPlanner, engine_of, wrap_models
from planbus.models.recording import Recorder, Replayer
from planbus.planner.fills import filler_of
from planbus.testing.runtime import AppRuntime
from planbus_schemas.errors import BadInput

File = str | PathLike[str]


@contextmanager
def app_under_test(
    app: App, record: File | None, replay: File | None
) -> Iterator[tuple[AppDefinition, AppRuntime]]:
    """Starts the MCP servers once for all trials, in the runtime. Only a whole run enters the lifespan."""
    if not isinstance(app, App):
        raise BadInput(f"Give the App first, not a {type(app).__name__}.")
    given = definition_of(app)
    if given.planner is None:
        raise BadInput(f'App "{app.name}" has no planner to test. Give it an @app.planner, or a model.')
    given = _with_recording(given, record, replay)
    hosted = replace(given, lifespan=None, tools=dict(given.tools))
    with closing(AppRuntime(hosted)) as runtime:
        # A snapshot, since the runtime's thread changes `hosted.tools` when a server's list changes.
        added = {n: _run_in(runtime, tool) for n, tool in [*hosted.tools.items()] if n not in given.tools}
        yield replace(given, servers=[], tools=given.tools | added), runtime


def _run_in(runtime: AppRuntime, tool: Tool) -> Tool:
    """Each run has a loop of its own, and a server's connection belongs to the loop that opened it."""
    real = tool.function.fn

    async def call(**arguments: Any) -> Any:
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(real(**arguments), runtime.loop))

    moved = copy(tool)
    moved.function = copy(tool.function)
    moved.function.fn = call
    return moved


def _with_recording(app: AppDefinition, record: File | None, replay: File | None) -> AppDefinition:
    if record is not None and replay is not None:
        raise BadInput("Replies are either recorded or replayed. Leave one of the two out.")
    if (engine := filler_of(app)) is None:
        if record is not None or replay is not None:
            raise BadInput("Only a model's replies are recorded and replayed, and this planner is code.")
        return app
    if replay is not None:
        replayer = Replayer(replay)
        return _wrapped(app, lambda _: replayer)
    engine.check()
    if record is None:
        return app
    recorders: dict[Any, Recorder] = {}

    def recorded(model: Any) -> Recorder:
        """One for each model: a new one would forget the earlier replies to a repeated prompt."""
        if id(model) not in recorders:
            recorders[id(model)] = Recorder(model, record)
        return recorders[id(model)]

    return _wrapped(app, recorded)


def _wrapped(app: AppDefinition, wrap: Callable[[Chat], Chat]) -> AppDefinition:
    own = None if app.fill_model is None else engine_of(ModelPlanner(app.fill_model))
    planner = wrap_models(app.planner, wrap) if isinstance(app.planner, ModelPlanner) else app.planner
    return replace(app, planner=planner, fill_model=own and wrap(own.model))
