"""What agents say about themselves: the tools that exist, and who is alive to serve them."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, Protocol

from msgspec import Struct

from planbus_schemas.codes import EFFECTS, Effect
from planbus_schemas.facts import Declaration
from planbus_schemas.plans import Action, Step

PLANNER = "@planner"
CHECK = "@check"
RULE = "@rule"
FILL = "@fill"
# Nobody serves these. They are how logs, reports and rules name the steps that call no tool.
RUN = "@run"
PROMPT = "@prompt"
WAIT = "@wait"

# The roles of routers: a service, or a guest that a command or a program hosts while there is none.
STANDING = "router"
GUEST = "guest-router"

#: In seconds.
LONGEST_TIMEOUT = 7 * 86_400


class ToolSpec(Struct, kw_only=True):
    """A tool as the registry describes it. `args` and `result` are JSON Schemas."""

    name: str
    app: str = "default"
    description: str = ""
    args: dict[str, Any] = {}
    result: dict[str, Any] = {}
    effect: Effect = "irreversible"
    idempotent: bool = False
    timeout: float = 300.0
    requires: list[str] = []
    settles: bool = False
    # Its work goes on between its calls, so it is sent one more when its step is given up.
    cancels: bool = False
    # What its MCP server says of how to use its tools.
    instructions: str = ""

    @property
    def pool(self) -> str:
        return f"{self.app}:{self.name}"


def prompt_spec(app: str) -> ToolSpec:
    """A `prompt` step, as a policy's rules see it."""
    args = {"type": "object", "properties": {"prompt": {"type": "string"}}, "required": ["prompt"]}
    return ToolSpec(name=PROMPT, app=app, args=args, effect="read", idempotent=True)


class _HasEffect(Protocol):
    effect: Effect
    idempotent: bool


def is_idempotent_read(what: _HasEffect) -> bool:
    """Whether a tool, or a call of it, may be stopped and made again at any time. It needs no claim."""
    return what.effect == "read" and what.idempotent


def is_stricter(spec: ToolSpec, effect: Effect, idempotent: bool) -> bool:
    """Whether the tool is riskier than the effect and idempotence that a call was reviewed under."""
    return EFFECTS.index(spec.effect) > EFFECTS.index(effect) or (idempotent and not spec.idempotent)


class Presence(Struct, kw_only=True, omit_defaults=True):
    """A live agent's heartbeat. `refuses` are pools whose code it has but its grant leaves out."""

    id: str
    role: str
    serves: list[str] = []
    refuses: list[str] = []
    leaving: bool = False
    # Digests of the definitions that it serves. Without them, it is taken to serve those that are registered.
    definitions: list[str] = []
    # How many requests of each pool it works on at once. 0 if it does not say.
    slots: int = 0
    # The name under which an executor takes direct calls. While it is `draining`, it takes no new ones.
    direct: str = ""
    draining: bool = False


class PrivateApp(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """An app as one command hosts it. It is stored with that command's run, and never in the registry."""

    app: str
    # Names its queues. The router sets it.
    id: str = ""
    # Its tools, and its planner and checks as `@planner` and `@check`.
    specs: list[ToolSpec] = []
    declarations: list[Declaration] = []
    # It has no planner, and leaves its goal to the app's planner service.
    shares_planner: bool = False
    # The run, or the one that it is a fork of, was submitted to the services. Their policy still governs it.
    adopted: bool = False


def private_queue(pool: str, host: str) -> str:
    """A pool's queue at one command. The queue that services share has the pool's own name."""
    return f"{pool}#{host}"


def pool_of(app: str, tool: str) -> str:
    """The pool that `tool` names inside `app`: `search` is `app:search`, `team:search` is itself."""
    return tool if ":" in tool else f"{app}:{tool}"


def tool_of(action: Step | Action) -> str:
    if action.tool or isinstance(action, Action):
        return action.tool
    if action.app is not None:
        return f"{action.app}:{RUN}"
    return PROMPT if action.prompt is not None else WAIT if action.wait else ""


def planning_apps(pools: Iterable[str]) -> list[str]:
    """The apps that can take a goal."""
    return sorted(pool.partition(":")[0] for pool in pools if pool.endswith(f":{PLANNER}"))


def typed_apps(pools: Mapping[str, ToolSpec]) -> dict[str, ToolSpec]:
    """The planners of the apps that declare an `input`, by app."""
    return {spec.app: spec for spec in pools.values() if spec.name == PLANNER and spec.args}


def among(app: str, pool: str, patterns: Iterable[str] | None) -> bool:
    """Whether one of an app's names or patterns of tools matches a pool. None stands for all tools."""
    return patterns is None or any(fnmatchcase(pool, pool_of(app, each)) for each in patterns)


def name_in(app: str, pool: str) -> str:
    """What a plan of `app` calls a pool."""
    return pool.removeprefix(f"{app}:")
