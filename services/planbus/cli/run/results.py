"""Prints a run's answer or error, and chooses the exit code."""

from typing import Any

import msgspec

from planbus.cli import output
from planbus.cli.plan_files import BadPlan, located
from planbus.cli.run.planners import NoPlanner
from planbus.client.run_client import RunClient
from planbus.insight import display
from planbus.plans.references import literal
from planbus.runs.state import Run
from planbus_schemas.codes import LAYERS, Code, Layer, RunStatus
from planbus_schemas.errors import Overloaded, PlanbusError, Unreachable
from planbus_schemas.outcomes import Report, RunError

_BAD_INPUT = (Code.INVALID_PLAN, Code.INVALID_SUBMISSION, Code.NO_PLANNER)


def answer_text(answer: Any) -> str:
    answer = display.process_mask().value(answer)
    text = answer.get("text") if isinstance(answer, dict) else answer
    return text if isinstance(text, str) else output.as_json(answer)


def plan_made(run: Run) -> dict[str, Any] | None:
    """The plan of a --plan-only run. If the planner answered directly, it is a plan with no steps."""
    if not (run.submission.plan_only and run.end and run.status is RunStatus.SUCCEEDED):
        return None
    plan = run.end.answer if run.end.planned else {"steps": [], "answer": literal(run.end.answer)}
    return {"goal": run.submission.goal, **plan}


def error_text(run: Run, error: RunError, plan_file: str | None = None) -> str:
    heading = f"Run {run.id} {run.status} ({error.code}, in the {error.layer} layer):"
    if plan_file and error.code is Code.INVALID_PLAN and not run.planning.planned:
        return f"{heading}\n{located(plan_file, error.message.split(chr(10)))}"
    return f"{heading}\n{error.message}"


def print_result(run: Run, plan_file: str | None, *, json: bool) -> int:
    assert run.end
    if run.status is RunStatus.SUCCEEDED:
        if not json:
            output.emit(answer_text(run.end.answer))
        return 0
    error = run.end.error
    output.note(error_text(run, error, plan_file) if error else f"Run {run.id} {run.status}.")
    if error and error.code is Code.INVALID_PLAN and run.planning.planned and run.usage.spent.tokens:
        output.note("A model plans better with examples (--instructions FILE). Or try a stronger --model.")
    return 2 if error and (error.code in _BAD_INPUT or _model_refused(run)) else 1


async def print_status(client: RunClient, text: str, *, json: bool) -> None:
    """For a command that does not follow the run: its report with --json, and otherwise `text`."""
    if json:
        output.emit_report(await client.status())
    else:
        output.emit(text)


def _model_refused(run: Run) -> bool:
    """A wrong model name or key shows only as the provider's refusal of the first request."""
    final = run.stop and (run.stop.error.code, run.stop.rule) == (Code.PLANNER_ERROR, "not retried")
    return bool(final) and run.planning.consults == 1


def error_report(error: PlanbusError, *, interrupted: bool) -> dict[str, Any]:
    """The --json report of a command that failed before it had a run."""
    code = Code.INVALID_PLAN if isinstance(error, BadPlan) else Code.INVALID_SUBMISSION
    code = Code.NO_PLANNER if isinstance(error, NoPlanner) else code
    code = Code.CANCELLED if interrupted else code
    failure = RunError(code, LAYERS[code], str(error))
    if isinstance(error, Unreachable | Overloaded):
        failure = RunError(Code.UNAVAILABLE, Layer.ROUTER, str(error))
    report = Report(run_id="", trace_id="", status=RunStatus.FAILED, error=failure)
    return {**msgspec.to_builtins(report), "run_id": None, "trace_id": None, "app": None}
