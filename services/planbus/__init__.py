"""planbus: planners, a router and executor pools over NATS JetStream."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from planbus.app.context import Context, Retry, SyncContext, ToolError
    from planbus.client.client import Client, connect
    from planbus.client.handle import RunHandle
    from planbus.client.requests import NotServed, Response
    from planbus.client.subscriptions import Event, Notice, Subscription
    from planbus.hosting.app import App
    from planbus.models.planner import ModelPlanner
    from planbus.plans.references import literal
    from planbus.telemetry.logs import LogFormatter
    from planbus.world.relay import SyncWorld
    from planbus.world.world import World
    from planbus_schemas.codes import Code, Layer, QuestionKind, Reason, RunStatus, StepStatus
    from planbus_schemas.errors import (
        BadInput,
        NotGranted,
        Overloaded,
        PlanbusError,
        StaleWrite,
        StorageFull,
        Unreachable,
    )
    from planbus_schemas.facts import Belief, Change, Fact
    from planbus_schemas.intents import Answer, Ask, Continue, GiveUp, Intent, Message, State, Trigger
    from planbus_schemas.outcomes import Failure, ForkPreview, Outcome, Question, Report, RunError, Summary
    from planbus_schemas.plans import Action, Estimate, Plan, Step
    from planbus_schemas.tools import ToolSpec

__all__ = [
    "Action",
    "Answer",
    "App",
    "Ask",
    "BadInput",
    "Belief",
    "Change",
    "Client",
    "Code",
    "Context",
    "Continue",
    "Estimate",
    "Event",
    "Fact",
    "Failure",
    "ForkPreview",
    "GiveUp",
    "Intent",
    "Layer",
    "LogFormatter",
    "Message",
    "ModelPlanner",
    "NotGranted",
    "NotServed",
    "Notice",
    "Outcome",
    "Overloaded",
    "Plan",
    "PlanbusError",
    "Question",
    "QuestionKind",
    "Reason",
    "Report",
    "Response",
    "Retry",
    "RunError",
    "RunHandle",
    "RunStatus",
    "StaleWrite",
    "State",
    "Step",
    "StepStatus",
    "StorageFull",
    "Subscription",
    "Summary",
    "SyncContext",
    "SyncWorld",
    "ToolError",
    "ToolSpec",
    "Trigger",
    "Unreachable",
    "World",
    "connect",
    "literal",
]

# Names load on first use, so that `planbus --help` does not pay for pydantic and NATS.
_HOMES = {
    "planbus.client.requests": ["NotServed", "Response"],
    "planbus.client.subscriptions": ["Event", "Notice", "Subscription"],
    "planbus.hosting.app": ["App"],
    "planbus.app.context": ["Context", "Retry", "SyncContext", "ToolError"],
    "planbus.client.client": ["Client", "connect"],
    "planbus.client.handle": ["RunHandle"],
    "planbus.models.planner": ["ModelPlanner"],
    "planbus.plans.references": ["literal"],
    "planbus.telemetry.logs": ["LogFormatter"],
    "planbus.world.relay": ["SyncWorld"],
    "planbus.world.world": ["World"],
    "planbus_schemas.codes": ["Code", "Layer", "QuestionKind", "Reason", "RunStatus", "StepStatus"],
    "planbus_schemas.errors": [
        "BadInput",
        "NotGranted",
        "Overloaded",
        "PlanbusError",
        "StaleWrite",
        "StorageFull",
        "Unreachable",
    ],
    "planbus_schemas.facts": ["Belief", "Change", "Fact"],
    "planbus_schemas.intents": [
        "Answer",
        "Ask",
        "Continue",
        "GiveUp",
        "Intent",
        "Message",
        "State",
        "Trigger",
    ],
    "planbus_schemas.outcomes": [
        "Failure",
        "ForkPreview",
        "Outcome",
        "Question",
        "Report",
        "RunError",
        "Summary",
    ],
    "planbus_schemas.plans": ["Action", "Estimate", "Plan", "Step"],
    "planbus_schemas.tools": ["ToolSpec"],
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for module, names in _HOMES.items():
            if name in names:
                globals()[name] = value = getattr(import_module(module), name)
                return value
        raise AttributeError(f"module 'planbus' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
