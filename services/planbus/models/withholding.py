"""Parts of a run's state that a model is not shown, since it could pass them on."""

import re

from msgspec.structs import replace

from planbus.runs.secrets import takes_secrets
from planbus_schemas.intents import State

# Matches the router's message for a denial, which a child run's failure quotes too.
_NOTE = re.compile(r"denied by [^:\n]*: .*", re.DOTALL)
_HIDDEN = "(arguments withheld)"


def without_notes(state: State) -> State | None:
    """The state without approvers' notes, or None if it has none."""
    failures = {
        key: replace(it, message=_NOTE.sub("denied", it.message)) for key, it in state.failures.items()
    }
    triggers = [replace(it, message=_NOTE.sub("denied", it.message)) for it in state.triggers]
    if (failures, triggers) == (state.failures, state.triggers):
        return None
    # A rejected reply is dropped, since the model saw the notes when it wrote it.
    return replace(state, failures=failures, triggers=triggers, rejected=None)


def without_secret_arguments(state: State) -> State:
    """This run cannot know an earlier run's secrets, so it shows no arguments of a tool that may take one."""
    if not state.effects:
        return state
    plain = {spec.pool for spec in state.tools.values() if not takes_secrets(spec)}

    def call(text: str) -> str:
        pool = text.partition(" ")[0]
        return text if pool in plain or ":" not in pool else f"{pool} {_HIDDEN}"

    effects = [
        replace(it, args=it.args if it.pool in plain else _HIDDEN, within=tuple(map(call, it.within)))
        for it in state.effects
    ]
    return replace(state, effects=effects)
