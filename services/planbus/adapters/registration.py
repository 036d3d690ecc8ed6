"""`app.agent`: picks the adapter, and adds the agent's planner and tools to the app."""

import math
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from planbus.adapters.base import Adapter, AgentTool, Effects
from planbus.adapters.deps import check_source
from planbus.adapters.discovery import package_of
from planbus.adapters.planner import AgentPlanner
from planbus.adapters.tools import app_tool
from planbus.app.definition import AppDefinition
from planbus.common.text import listing, preview, suggest
from planbus_schemas.codes import EFFECTS
from planbus_schemas.errors import BadInput

#: By the package of the agent's class: the module, the class and the extra.
_ADAPTERS = {
    "pydantic_ai": ("pydantic_ai", "PydanticAdapter", "pydantic-ai"),
    "agents": ("openai_agents", "OpenAIAdapter", "openai-agents"),
    "langgraph": ("langchain", "LangChainAdapter", "langchain"),
}


def add_agent(app: AppDefinition, agent: object, named: Any, deps: Any, price: Any) -> None:
    if app.planner is not None and not app.may_replace("planner"):
        raise BadInput(f'App "{app.name}" has a planner or an agent already. Keep one, or make a second App.')
    _check_options(named := {} if named is None else named, deps, price)
    adapter = _adapter_for(agent, effects := Effects(named))
    if deps is None and (kind := getattr(adapter.deps_type, "__name__", None)):
        raise BadInput(
            f"The agent takes {kind}. Give it one: app.agent(…, deps=lambda principal: {kind}(…))."
        )
    tools: dict[str, AgentTool] = {}
    # The tools of an agent that this one replaces.
    earlier = {name for kind, name in app.origins if kind == "agent's tool"}
    for tool in adapter.tools:
        if (tool.name in app.tools and tool.name not in earlier) or tools.setdefault(
            tool.name, tool
        ).source is not tool.source:
            raise BadInput(f'App "{app.name}" would have two tools named "{tool.name}". Rename one.')
    made = {n: app_tool(app.name, t, effects.of_tool(t), deps, price) for n, t in tools.items()}
    for name in effects.named.keys() - effects.seen:
        known = sorted(effects.seen)
        fix = suggest(name, known) or (f" It has {listing(known)}." if known else "")
        raise BadInput(f"`effects` names {preview(name)}, and the agent has no such tool.{fix}")
    for name in app.tools.keys() & earlier:
        del app.tools[name], app.origins["agent's tool", name]
    app.tools |= made
    app.origins |= dict.fromkeys(("agent's tool", name) for name in made)
    app.planner = AgentPlanner(adapter, deps, price, [tool.spec for tool in made.values()])
    app.note_defined("planner")


def _check_options(named: Any, deps: Any, price: Any) -> None:
    if not isinstance(named, Mapping) or not all(isinstance(name, str) for name in named):
        raise BadInput(f'`effects` maps tools\' names to effects, as in {{"lookup": "read"}}, not {named!r}.')
    for name, effect in named.items():
        if effect not in EFFECTS:
            raise BadInput(
                f'{effect!r}, for "{name}", is not an effect. Use "read", "write" or "irreversible".'
            )
    is_pair = isinstance(price, tuple | list) and len(price) == 2
    if price is not None and not (
        is_pair and all(type(n) in (int, float) and 0 <= n < math.inf for n in price)
    ):
        raise BadInput(
            f"`price` is dollars for a million tokens in and out, as in (0.15, 0.60), not {price!r}."
        )
    check_source(deps)


def _adapter_for(agent: object, effects: Effects) -> Adapter:
    packages = (package_of(each) for each in reversed(type(agent).__mro__))
    if (found := next((_ADAPTERS[each] for each in packages if each in _ADAPTERS), None)) is None:
        raise BadInput(
            "app.agent takes an Agent of pydantic-ai or of the OpenAI Agents SDK, or what LangChain's "
            f"create_agent returns, not a {type(agent).__name__}."
        )
    module, name, extra = found
    try:
        import_module("genai_prices")
        kind = getattr(import_module(f"planbus.adapters.{module}"), name)
    except ImportError as error:
        raise BadInput(f'This agent needs an extra ({error}). Run: pip install "planbus[{extra}]"') from None
    adapter: Adapter = kind(agent, effects)
    return adapter
