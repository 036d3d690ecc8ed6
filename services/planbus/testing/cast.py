"""The apps of a simulation, and what stands in for an app or for a model that fills arguments."""

from collections.abc import Iterable, Mapping
from typing import Any

from planbus.common.serialize.encoder import to_json
from planbus.hosting.app import App
from planbus.models.blanks import Blanks
from planbus.models.chat import ModelError
from planbus_schemas.errors import BadInput
from planbus_schemas.intents import Answer, GiveUp, Intent, State
from planbus_schemas.outcomes import Cost

Apps = Iterable[App] | Mapping[str, Any]


def apps_by_name(app: App, others: Apps | None) -> dict[str, App]:
    """By name, with the app under test first."""
    if isinstance(others, Mapping):
        others = [each if isinstance(each, App) else _stand_in(name, each) for name, each in others.items()]
    apps = {app.name: app}
    for other in [others] if isinstance(others, App) else others or ():
        if not isinstance(other, App):
            raise BadInput(f"`apps` is a list of apps, or a mapping of stubs by name, not {other!r}.")
        if apps.setdefault(other.name, other) is not other:
            raise BadInput(f'Two apps are named "{other.name}". Give each its own: App("name").')
    return apps


def _stand_in(name: str, stub: Any) -> App:
    app = App(name)

    @app.planner
    def plan(state: State) -> Intent:
        reply = stub(state) if callable(stub) else stub
        if isinstance(reply, BaseException):
            return GiveUp(str(reply))
        return reply if isinstance(reply, Intent) else Answer(reply)

    return app


class FillStubs:
    """By step or by item: the arguments, a function that makes them, or an exception."""

    def __init__(self, stubs: Mapping[str, Any]) -> None:
        if not isinstance(stubs, Mapping):
            raise BadInput('`fills` gives arguments by step, as in {"note": {"text": "Hello"}}.')
        self._stubs = stubs

    async def fill(self, blanks: Blanks, model: str | None) -> tuple[dict[str, Any], Cost]:
        stub = self._stubs.get(blanks.step, self._stubs.get(blanks.step.partition("[")[0]))
        if stub is None:
            raise ModelError(f'`fills` has nothing for step "{blanks.step}"', final=True)
        if isinstance(stub, BaseException):
            raise ModelError(str(stub), final=True)
        return to_json(stub(blanks) if callable(stub) else stub), Cost()

    _fill = fill  # SHIM
