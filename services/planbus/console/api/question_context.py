"""What a person should know of a question, beyond the question itself."""

from typing import Any

from msgspec import Struct

from planbus.common.json_values import same
from planbus.common.jsonschema.marks import marked_values
from planbus.console.run_cache import CachedRun
from planbus.plans.references import references_to_steps, roots
from planbus.runs.state import Run
from planbus_schemas.outcomes import Question

_MAX_USES = 10


class Earlier(Struct):
    """An approval of the same call, by `by`, after which the call was asked about again.

    Either it did not count, for the reason in `refusal`, or it changed the arguments in `corrected`.
    `args` has their former values.
    """

    question: str
    by: str
    refusal: str | None
    corrected: list[str]
    args: dict[str, Any]


def earlier_approval(cached: CachedRun, question: Question) -> Earlier | None:
    if (name := cached.asked[question.id].previous) is None:
        return None
    asked, closed = cached.asked[name].question, cached.asked[name].closed
    if closed is None or closed.by is None:
        return None
    if closed.how == "void":
        return Earlier(name, closed.by, closed.reason, [], {})
    # A revision may have given the step other arguments since.
    if closed.how == "approved" and closed.args and _is_within(closed.args, question.args):
        former = {key: value for key, value in (asked.args or {}).items() if key in closed.args}
        return Earlier(name, closed.by, None, list(closed.args), former)
    return None


def _is_within(given: Any, shown: Any) -> bool:
    """A question shows the given arguments with the tool's defaults added, at any depth."""
    if isinstance(given, dict) and isinstance(shown, dict):
        return all(key in shown and _is_within(each, shown[key]) for key, each in given.items())
    if isinstance(given, list) and isinstance(shown, list):
        return len(given) == len(shown) and all(map(_is_within, given, shown))
    return same(given, shown)


def hidden_arguments(cached: CachedRun, question: Question, schema: Any) -> list[str]:
    """The arguments that are shown with stars for all or part of their value."""
    return [
        name
        for name, value in (question.args or {}).items()
        if cached.mask.value(value) != value or list(marked_values(schema, {name: value}))
    ]


def result_uses(run: Run, question: Question) -> list[str]:
    """The first few parts of the plan that read the result of the question's step."""
    if question.step not in run.tasks or (task := run.tasks[question.step]).undoes:
        return []
    step = task.step
    uses = ["its `expect`"] if step.expect is not None else []
    if step.undo and step.id in roots(step.undo.args):
        uses.append("its undo")
    if step.id in roots(run.answer):
        uses.append("the run's answer")
    for other in run.listed.values():
        if any(reference.root == step.id for reference in references_to_steps(other)):
            uses.append(f"step {other.id}")
    return uses[:_MAX_USES]
