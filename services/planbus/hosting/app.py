"""`App`, on which users register tools, a planner and checks. It builds an `AppDefinition`."""

import inspect
import logging
import re
import sys
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from copy import copy
from os import PathLike
from pathlib import Path
from typing import Any, Self, TypeVar, overload

from pydantic import PydanticUserError, TypeAdapter

from planbus.app.annotations import accepts
from planbus.app.definition import AppDefinition
from planbus.app.importing import MAIN_GUARD, REIMPORTING
from planbus.app.origin import current_origin
from planbus.app.tool import DEFAULT_TIMEOUT, Tool, Unresolved, unwrap_partial
from planbus.common.json_values import json_copy
from planbus.common.jsonschema.validate import schema_error
from planbus.hosting.lifespan import is_context_manager
from planbus.world.keys import DisputeRule, checked_declaration, checked_key
from planbus_schemas.codes import EFFECTS, Effect
from planbus_schemas.errors import BadInput
from planbus_schemas.names import checked
from planbus_schemas.plans import Plan, Schema
from planbus_schemas.tools import LONGEST_TIMEOUT
from planbus_schemas.triggers import CatchUp, Overlap

log = logging.getLogger("planbus")

F = TypeVar("F", bound=Callable[..., Any])
_USE = re.compile(r"[\w.*?!\[\]-]{1,100}(:[\w./*?!\[\]-]{1,200})?", re.ASCII)


class App:
    """`lifespan` makes a context manager, plain or async. Each executor enters it once, for `ctx.deps`.

    A model that plans for the app may use only its tools and what `uses` adds: other apps' tools, as in
    `"billing:*"`, and apps to give goals to, as in `"research"`.

    `fill_model` names the model that answers its plans' prompts and fills their arguments, whoever plans.

    `input` is the type of the input that comes with a goal from another app's step, or from an MCP client.
    """

    def __init__(
        self,
        name: str = "default",
        lifespan: Callable[..., Any] | None = None,
        *,
        uses: Sequence[str] = (),
        fill_model: str | None = None,
        input: type | dict[str, Any] | None = None,
    ) -> None:
        self.name = checked("app name", name)
        self._definition = AppDefinition(self.name, lifespan, checked_uses(uses))
        self._definition.input = {} if input is None else _input_schema(input)
        if fill_model is not None:
            from planbus.models.planner import ModelPlanner

            ModelPlanner(fill_model)  # Refuses a malformed name.
            self._definition.fill_model = fill_model
        if lifespan is None or is_context_manager(lifespan) or accepts(lifespan, 0):
            return
        if not accepts(lifespan, 1):
            raise BadInput(
                "A lifespan is a function that yields the value of ctx.deps. It takes the app, or nothing."
            )
        self._definition.app_for = self._with_definition

    def __copy__(self) -> Self:
        other = self._with_definition(copy(self._definition))
        if other._definition.app_for:
            other._definition.app_for = other._with_definition
        return other

    def _with_definition(self, definition: AppDefinition) -> Self:
        if definition is self._definition:
            return self
        other = object.__new__(type(self))
        other.__dict__ = self.__dict__ | {"_definition": definition}
        return other

    @overload
    def tool(self, fn: F, /) -> F: ...

    @overload
    def tool(
        self,
        /,
        *,
        name: str | None = None,
        effect: Effect = "irreversible",
        idempotent: bool | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        requires: Sequence[str] = (),
        settle: Callable[..., Any] | None = None,
        isolated: bool = False,
    ) -> Callable[[F], F]: ...

    def tool(
        self,
        fn: F | None = None,
        /,
        *,
        name: str | None = None,
        effect: Effect = "irreversible",
        idempotent: bool | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        requires: Sequence[str] = (),
        settle: Callable[..., Any] | None = None,
        isolated: bool = False,
    ) -> F | Callable[[F], F]:
        """Register a function as a tool. It stays callable as it was.

        `requires` names tools whose steps must come before this one's. `settle` finds out whether a call
        with an unknown outcome took effect: it returns the result if so, and raises `ToolError` if not.
        An `isolated` tool runs in a process of its own, which a timeout or a cancel ends.
        """
        if fn is not None and not callable(fn):
            raise BadInput(f"@app.tool takes its options by name: write @app.tool(name={fn!r}).")
        _check_effect_and_timeout(effect, timeout)
        if not isinstance(idempotent, bool | None):
            raise BadInput(f"`idempotent` is True or False, not {idempotent!r}.")
        if not isinstance(isolated, bool):
            raise BadInput(f"`isolated` is True or False, not {isolated!r}.")
        if not (settle is None or callable(settle)):
            raise BadInput(f"`settle` is a function that finds out what a call did, not {settle!r}.")
        needs: list[Any] = list(requires) if isinstance(requires, list | tuple | set) else [requires]
        if not all(isinstance(each, str) and each for each in needs):
            raise BadInput(f'`requires` is a list of tool names, such as ["backup"], not {requires!r}.')
        frame = sys._getframe(1)
        location = f"{frame.f_code.co_filename}, line {frame.f_lineno}"
        at_top = frame.f_locals is frame.f_globals
        names = {} if at_top else dict(frame.f_locals)
        module = frame.f_globals.get("__name__") if at_top else None

        def register(fn: F) -> F:
            own_name = getattr(unwrap_partial(fn), "__name__", "<none>")
            if name is None and own_name.startswith("<"):
                raise BadInput('This tool has no name of its own. Give it one: app.tool(name="…")(function).')
            tool_name = checked("tool name", own_name if name is None else name)
            importable = "<locals>" not in getattr(fn, "__qualname__", "<locals>")
            self._require_free(tool_name)
            tool = Tool(
                fn=fn,
                app=self.name,
                name=tool_name,
                effect=effect,
                idempotent=effect == "read" if idempotent is None else idempotent,
                timeout=float(timeout),
                requires=needs,
                settle_fn=settle,
                isolated=isolated,
                local_names=names,
                location=location,
                module=module or (fn.__module__ if importable else None),
            )
            if not REIMPORTING.get():
                # A name may be defined further down the file. It is looked up again when the app is served.
                with suppress(*([] if self._definition.listeners else [Unresolved])):
                    _ = tool.spec
            self._definition.tools[tool_name] = tool
            self._definition.note_defined("tool", tool_name)
            return fn

        return register if fn is None else register(fn)

    def mcp(self, servers: Mapping[str, Any] | str | PathLike[str], /) -> None:
        """Add the tools of MCP servers, each as `server.tool`, from an `mcpServers` file or its data.

        The servers start when an executor does, and stop with it.
        """
        if REIMPORTING.get():
            return
        from planbus.mcp.files import load_servers

        app, added = self._definition, load_servers(servers)
        replaced = {server.name for server in added if app.may_replace("server", server.name)}
        every = [*(server for server in app.servers if server.name not in replaced), *added]
        for index, server in enumerate(every):
            if any(server.name == earlier.name for earlier in every[:index]):
                raise BadInput(f'{server.where}: there is another server named "{server.name}". Rename one.')
        app.servers = every
        for server in added:
            app.note_defined("server", server.name)
        if app.listeners:
            log.warning("MCP servers start with `app.serve()`. Serve the app again for these to be used.")

    def a2a(
        self,
        name: str,
        url: str,
        *,
        description: str = "",
        headers: Mapping[str, str] | None = None,
        effect: Effect = "irreversible",
        timeout: float = 86_400,
    ) -> None:
        """Add the A2A agent at `url` as a tool, which takes a `goal` and perhaps an `input`.

        `description` tells planners what it is for. `headers` go with each request, as for a token.
        """
        if REIMPORTING.get():
            return
        try:
            from planbus.a2a.remote import remote_tool
        except ImportError:
            raise BadInput('app.a2a needs an extra. Run: pip install "planbus[a2a]"') from None
        _check_effect_and_timeout(effect, timeout)
        self._require_free(checked("tool name", name))
        tool = remote_tool(self.name, name, url, headers, str(description), effect, float(timeout))
        self._definition.tools[name] = tool
        self._definition.note_defined("tool", name)

    def _require_free(self, name: str) -> None:
        if name in self._definition.tools and not self._definition.may_replace("tool", name):
            raise BadInput(
                f'App "{self.name}" has two tools named "{name}". Give one another name with name=.'
            )

    @overload
    def planner(self, fn: F, /) -> F: ...

    @overload
    def planner(self, /, *, facts: Sequence[str] = ()) -> Callable[[F], F]: ...

    def planner(self, fn: F | None = None, /, *, facts: Sequence[str] = ()) -> F | Callable[[F], F]:
        """Register the app's planner: a function without side effects from `State` to `Intent`.

        `facts` are the keys of the world, or patterns of them, that it is to find in `state.facts`.
        """
        wanted = [checked_key(each) for each in ([facts] if isinstance(facts, str) else facts)]

        def register(fn: F) -> F:
            if self._definition.planner is not None and not self._definition.may_replace("planner"):
                raise BadInput(f'App "{self.name}" has two planners. Keep one, or make a second App.')
            if not accepts(fn, 1):
                raise BadInput("A planner takes one argument, the State: def plan(state: State) -> Intent.")
            self._definition.planner, self._definition.facts = fn, wanted
            self._definition.note_defined("planner")
            return fn

        return register if fn is None else register(fn)

    def agent(
        self,
        existing: object,
        /,
        *,
        effects: Mapping[str, Effect] | None = None,
        deps: Any = None,
        price: tuple[float, float] | None = None,
    ) -> None:
        """Take an agent of pydantic-ai, the OpenAI Agents SDK or LangChain's `create_agent`.

        Its model becomes the app's planner, and its tools the app's, irreversible unless `effects` says
        otherwise. `deps` is the framework's deps or context, or a function of the principal that gives it.
        `price` is its models' dollars for a million tokens in and out, where no price list has them.
        """
        if REIMPORTING.get():
            return
        from planbus.adapters.registration import add_agent

        add_agent(definition_of(self), existing, effects, deps, price)

    def check(self, fn: F, /) -> F:
        """Register `fn(plan)` or `fn(plan, state)`, which returns a reason to reject the plan, or None."""
        if not (accepts(fn, 1) or accepts(fn, 2)):
            raise BadInput("A check takes the plan, and optionally the state: def check(plan, state).")
        checks = self._definition.checks
        at = next(
            (n for n, old in enumerate(checks) if _replaces_check(self._definition, fn, old)), len(checks)
        )
        checks[at : at + 1] = [fn]
        self._definition.note_defined("check", id(fn))
        return fn

    def declare(
        self,
        pattern: str,
        *,
        schema: Schema | None = None,
        ttl: float | None = None,
        rule: str | Sequence[str] | DisputeRule | None = None,
        keep: int | None = None,
    ) -> None:
        """Set the schema, TTL, dispute rule and `keep` of the matching keys, once the app is served."""
        if pattern in self._definition.declarations and not self._definition.may_replace("key", pattern):
            raise BadInput(f'App "{self.name}" declares "{pattern}" twice. Merge them into one app.declare.')
        if callable(rule) and (inspect.iscoroutinefunction(rule) or not accepts(rule, 1)):
            raise BadInput("A rule is a plain function of the beliefs: def rule(beliefs: list[Belief]).")
        declaration = checked_declaration(pattern, schema, ttl, rule, self.name, keep)
        self._definition.declarations[pattern] = declaration
        if callable(rule):
            self._definition.rules[pattern] = rule
        else:
            self._definition.rules.pop(pattern, None)
        self._definition.note_defined("key", pattern)

    def trigger(
        self,
        name: str,
        *,
        cron: str | None = None,
        zone: str | None = None,
        fact: str | None = None,
        subject: str | None = None,
        when: Mapping[str, Any] | None = None,
        goal: str | None = None,
        plan: Plan | Mapping[str, Any] | str | PathLike[str] | None = None,
        input: Mapping[str, Any] | None = None,
        principal: Mapping[str, Any] | None = None,
        limits: Mapping[str, float] | None = None,
        world: Mapping[str, Sequence[str]] | None = None,
        catch_up: CatchUp | None = None,
        overlap: Overlap | None = None,
        max_per_hour: int | None = None,
    ) -> None:
        """Have routers start a run at each time of `cron`, write of `fact` or message on `subject`.

        What fired is in the run's `input["trigger"]`. `when` is a JSON Schema for the fact's value or the
        message's data. For a `cron`, the defaults are `zone="UTC"`, `catch_up="latest"` and `overlap="skip"`.
        """
        if REIMPORTING.get():
            return
        from planbus.hosting.triggers import add_trigger, make_trigger

        source = {"cron": cron, "zone": zone, "fact": fact, "subject": subject, "when": when}
        run = {"goal": goal, "plan": plan, "input": input, "principal": principal, "limits": limits}
        pace = {"catch_up": catch_up, "overlap": overlap, "max_per_hour": max_per_hour}
        trigger = make_trigger(self.name, name, world=world, **source, **run, **pace)
        add_trigger(self._definition, trigger)

    def serve(
        self,
        url: str | None = None,
        *,
        namespace: str | None = None,
        policy: Mapping[str, Any] | str | PathLike[str] | None = None,
        grant: Mapping[str, Any] | str | PathLike[str] | None = None,
        concurrency: int | None = None,
        router: bool = True,
    ) -> AbstractAsyncContextManager[None]:
        """Host this app's executors and planner, and a router unless one is running already.

        Async tools run on the caller's event loop. Leaving the block waits for the running calls.
        """
        if REIMPORTING.get():
            raise BadInput(f"Importing this file serves the app, as each isolated call would. {MAIN_GUARD}")
        if policy is not None and not router:
            raise BadInput(
                "Policy belongs to the router. Leave out router=False, or give it to `planbus router`."
            )
        # Imported here, so that a file that only defines an app does not load NATS.
        from planbus.hosting.roles import Roles, host
        from planbus.policy.files import load_grant, load_policy

        roles = Roles(
            app=definition_of(self),
            # The caller's file, since `__main__` may be a web server that many programs share.
            file=str(Path(sys._getframe(1).f_code.co_filename).resolve()),
            executor=True,
            planner=True,
            router="guest" if router else None,
            policy=None if policy is None else load_policy(policy),
            grant=None if grant is None else load_grant(grant),
            concurrency=concurrency,
        )

        @asynccontextmanager
        async def serving() -> AsyncIterator[None]:
            async with host(roles, url, namespace):
                yield

        return serving()


def definition_of(app: App) -> AppDefinition:
    """The app's own definition, not a copy. It is a function so that it stays out of the public API."""
    app._definition.name = app.name
    return app._definition


def _replaces_check(app: AppDefinition, new: Callable[..., Any], old: Callable[..., Any]) -> bool:
    """Lambdas, and the checks that one factory makes, share a name. So their place has to be the same too."""
    name, now, then = getattr(new, "__qualname__", "<"), current_origin(), app.origins.get(("check", id(old)))
    if not (now and then and name == getattr(old, "__qualname__", "<") and app.may_replace("check", id(old))):
        return False
    # Two imported modules may each have a check of this name.
    is_imported = id(getattr(inspect.unwrap(new), "__globals__", None)) != now.namespace
    if is_imported and getattr(new, "__module__", None) != getattr(old, "__module__", None):
        return False
    return name.isidentifier() or now.is_same_place(then)


def _check_effect_and_timeout(effect: object, timeout: object) -> None:
    if effect not in EFFECTS:
        raise BadInput(f'{effect!r} is not an effect. Use "read", "write" or "irreversible".')
    if isinstance(timeout, bool) or not (isinstance(timeout, int | float) and 0 < timeout <= LONGEST_TIMEOUT):
        raise BadInput(f"A tool's timeout is a number of seconds, up to a week, not {timeout!r}.")


def _input_schema(given: Any) -> dict[str, Any]:
    try:
        schema = json_copy(given) if isinstance(given, dict) else TypeAdapter(given).json_schema()
    except (TypeError, PydanticUserError):
        schema = {}
    if why := schema_error(schema) or (
        "it is not that of an object" if schema.get("type") != "object" else ""
    ):
        raise BadInput(f"`input` is a pydantic model, a dataclass or a JSON Schema, and {why}.")
    return dict(schema)


def checked_uses(uses: object) -> list[str]:
    forms = 'another app\'s tools, as in "billing:refund" or "billing:*", or an app, as in "research"'
    if not isinstance(uses, list | tuple) or len(uses) > 1_000:
        raise BadInput(f"`uses` is a list of up to 1,000 names, not {uses!r:.100}. Each names {forms}.")
    for each in uses:
        if not (isinstance(each, str) and _USE.fullmatch(each)):
            raise BadInput(f"{each!r:.100} cannot be in `uses`. Name {forms}.")
    return list(uses)
