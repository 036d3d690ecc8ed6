"""What a model may look up while it is consulted. A lookup never reaches the router."""

from dataclasses import dataclass
from typing import Any

from planbus.models.chat import Exchange, FunctionCall
from planbus.models.functions import FIND_TOOLS, VIEW, Names
from planbus.models.grounding import lookup_in
from planbus.models.previews import shown
from planbus.models.quoting import quote
from planbus.models.relevance import search
from planbus.plans.references import BadReference, resolve, whole_reference
from planbus_schemas.intents import State

#: How many times a model may look something up in one consultation.
LOOKUPS = 3


@dataclass(frozen=True)
class FindTools:
    query: str


@dataclass(frozen=True)
class ViewResult:
    reference: str
    start: int = 0


Lookup = FindTools | ViewResult


def lookup_turn(lookup: Lookup, state: State, names: Names, budget: int) -> Exchange:
    if isinstance(lookup, ViewResult):
        call = FunctionCall(VIEW, quote({"reference": lookup.reference, "start": lookup.start}))
        return Exchange([call], [_viewed(lookup, state, budget)])
    found = [names.of_tool(name) for name in search(state.tools, lookup.query)]
    result = f"You can now use {shown(found, 2_000)}." if found else "No tool matches."
    return Exchange([FunctionCall(FIND_TOOLS, quote({"query": lookup.query}))], [result])


def _viewed(view: ViewResult, state: State, budget: int) -> str:
    reference = view.reference if whole_reference(view.reference) else f"${{{view.reference}}}"
    try:
        value: Any = resolve(reference, lookup_in(state))
    except BadReference as error:
        return f"Error: {shown(str(error), 600)}"
    if isinstance(value, dict) and view.start:
        value = dict(list(value.items())[view.start :])
    return shown(value[view.start :] if isinstance(value, str | list) else value, budget)
