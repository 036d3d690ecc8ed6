"""Test a tool, a planner or a whole app with no server. docs/testing.md shows how."""

from planbus.app.context import Asking
from planbus.models.blanks import Blanks
from planbus.testing.contexts import RecordingContext, RecordingSyncContext, context, sync_context
from planbus.testing.simulation import Simulation, simulate
from planbus.testing.stubs import Lost, TimedOut
from planbus.testing.triggers import TriggerSimulation, simulate_triggers

__all__ = [
    "Asking",
    "Blanks",
    "Lost",
    "RecordingContext",
    "RecordingSyncContext",
    "Simulation",
    "TimedOut",
    "TriggerSimulation",
    "context",
    "simulate",
    "simulate_triggers",
    "sync_context",
]
