"""Each figure of docs/limits.md is the code's."""

import re
from pkgutil import resolve_name

import msgspec
import pytest

from manual.pages import rows, text_of
from planbus.app.tool import DEFAULT_TIMEOUT
from planbus.executor.service import DEFAULT_CONCURRENCY
from planbus.policy.files import load_policy
from planbus_schemas.errors import BadInput
from planbus_schemas.names import checked
from planbus_schemas.plans import Limits

DAY = 86_400
UNITS = {"KiB": 1 << 10, "MiB": 1 << 20, "day": DAY, "days": DAY, "years": 365.25 * DAY}
UNITS |= dict.fromkeys(("", "s", "bytes", "characters"), 1)

CONSTANTS = {
    "A step's id": "planbus.plans.parse:_MAX_ID_LENGTH",
    "An idempotency key of an HTTP write": "planbus.console.api.writes:_MAX_IDEMPOTENCY_KEY_LENGTH",
    "A key of the world": "planbus_schemas.facts:MAX_KEY_LENGTH",
    "A fact's author": "planbus.world.keys:_MAX_AUTHOR_LENGTH",
    "A topic, or an agent's name": "planbus.client.names:MAX_NAME_BYTES",
    "A tool's `timeout`": "planbus_schemas.tools:LONGEST_TIMEOUT",
    "A step's `delay`": "planbus.plans.parse:_MAX_DELAY",
    "The `timeout` of a request to a named agent": "planbus_bus.messaging.agents:MAX_REQUEST_SECONDS",
    "A plan, policy or grant file": "planbus.common.files:MAX_FILE_BYTES",
    "The body of an HTTP request": "planbus.console.web:_MAX_BODY_BYTES",
    "A tool's description and schemas": "planbus_bus.stores.registry:_MAX_SPEC_BYTES",
    "A broadcast, or a named agent's request or response": "planbus_bus.encoding.codec:INLINE",
    "Keys in one `put_many`": "planbus.world.writer:MAX_KEYS",
    "Beliefs about one key": "planbus.world.beliefs:MAX_BELIEFS",
    "Facts in a planner's state": "planbus.world.reader:MAX_FACTS",
    "Topics in one subscription": "planbus.client.subscriptions:_MAX_TOPICS",
    "A model and its fallbacks": "planbus.common.model_spec:_MAX_MODELS",
    "Examples for a model": "planbus.models.guidance:_MAX_EXAMPLES",
    "Tools and apps that are paused at once": "planbus_bus.stores.registry:_MAX_PAUSES",
    "Tools of one app": "planbus.executor.pools:MAX_TOOLS",
    "Tools, planners and checks of one namespace": "planbus_bus.provisioning.streams:MAX_CONSUMERS",
    "[Parts of a schema](plans.md#costly-schemas)": "planbus.common.jsonschema.subschemas:MAX_PARTS",
    "Parts of all the schemas of a policy or a grant": "planbus.common.config:_MAX_DOCUMENT_PARTS",
    "Subschemas that apply to one value": "planbus.common.jsonschema.subschemas:MAX_APPLIED",
    "Levels of `$ref`, `allOf` and the like on one value": "planbus.common.jsonschema.subschemas:MAX_DEPTH",
    "An MCP server's `envFile`": "planbus.mcp.variables:_MAX_BYTES",
    "An MCP server's instructions": "planbus.mcp.tool_specs:_MAX_INSTRUCTIONS_LENGTH",
    "An MCP tool's description": "planbus.mcp.tool_specs:_MAX_DESCRIPTION_LENGTH",
    "The distinct large values in a run's open questions": "planbus.router.core.turn:_MAX_QUESTION_BYTES",
    "Tools of one MCP server": "planbus.mcp.connection:_MAX_TOOLS",
    "Questions in one call of an MCP tool": "planbus.mcp.elicitation:_MAX_QUESTIONS",
    "A run's calls in flight to one tool": "planbus.router.core.dispatch:WINDOW",
    "Tools that a run has calls in flight to": "planbus.router.core.dispatch:MAX_POOLS",
    "A run's open questions": "planbus.router.core.dispatch:_MAX_QUESTIONS",
    "A child run's questions that its parent shows": "planbus.router.core.parent_link:MAX_RELAYED",
    "The wait that a tool's `Retry` asks for": "planbus.router.core.step_outcomes:_MAX_PAUSE",
    "Messages that wait for a live subscriber": "planbus_bus.messaging.feeds:MAX_BUFFERED",
    "The total size of those waiting messages": "planbus_bus.messaging.feeds:MAX_BUFFERED_BYTES",
    "Earlier messages that a thread or `follows` gives a planner": "planbus.runs.conversation:MAX_MESSAGES",
    "The total length of those earlier messages": "planbus.runs.conversation:MAX_CONVERSATION_LENGTH",
    "The length of one earlier message": "planbus.runs.conversation:MAX_MESSAGE_LENGTH",
    "A message to a thread": "planbus_schemas.messages:MAX_POST_LENGTH",
    "Calls of each earlier run that a thread gives a planner": "planbus.runs.conversation:MAX_PAST_CALLS",
    "The text that one call or model streams": "planbus_schemas.messages:MAX_STREAMED_LENGTH",
    "A trigger's subject": "planbus_bus.subjects:MAX_SUBJECT_LENGTH",
    "All the triggers of one app, with their plans": "planbus_bus.stores.registry:_MAX_SPEC_BYTES",
    "Runs in a chain of [triggers](triggers.md#facts-and-messages)": "planbus.triggers.chains:MAX_CHAIN",
    "A message for a trigger": "planbus.triggers.firings:MAX_MESSAGE_BYTES",
    "Messages that wait for a namespace's triggers": "planbus_bus.stores.captures:MAX_WAITING",
    "Missed times that `catch_up: all` fires": "planbus.triggers.states:MAX_CAUGHT_UP",
    "A client's wait for a server": "planbus.client.client:_RETRY_SECONDS",
}
# These have no constant, so they are tried at the bound and just past it.
TRIALS = {
    "A namespace": lambda most: checked("namespace", "a" * most),
    "An app's name": lambda most: checked("app name", "a" * most),
    "A tool's name": lambda most: checked("tool name", "a" * most),
    "A trigger's name": lambda most: checked("trigger name", "a" * most),
    "A run's id": lambda most: checked("run id", "a" * most),
    "A thread's id": lambda most: checked("thread id", "a" * most),
    "A message's id": lambda most: checked("message id", "a" * most),
    "`limits.nesting`": lambda most: load_policy({"limits": {"nesting": most}}),
    "`limits.depth`": lambda most: load_policy({"limits": {"depth": most}}),
}


def figures(heading):
    def value(text):
        number, _, unit = text.partition(" ")
        return None if text == "none" else int(number.replace(",", "")) * UNITS[unit]

    return {row[0]: value(row[1]) for row in rows("docs/limits.md", heading)}


def test_the_defaults_of_a_run_are_the_codes():
    defaults = msgspec.structs.asdict(Limits())
    assert figures("## A run's limits") == {f"`{name}`": value for name, value in defaults.items()}


def test_the_fixed_bounds_are_the_codes():
    stated = figures("## Fixed bounds")
    for what, attempt in TRIALS.items():
        attempt(most := stated.pop(what))
        with pytest.raises(BadInput):
            attempt(most + 1)
    assert stated.pop("A run's input, or a fact's value") == Limits().value_bytes
    assert stated == {what: resolve_name(name) for what, name in CONSTANTS.items()}


def test_the_defaults_of_a_tool_are_the_codes():
    assert ["`timeout`", f"{DEFAULT_TIMEOUT:g}"] in [row[:2] for row in rows("docs/tools.md", "## Options")]
    assert re.findall(r"up to (\d+) calls", text_of("docs/tools.md")) == [str(DEFAULT_CONCURRENCY)]
