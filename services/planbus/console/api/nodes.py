"""A step, an item or an undo at a glance: what the graph and the lists show of it."""

from functools import partial

from msgspec import Struct

from planbus.common.json_values import compact
from planbus.common.text import shortened
from planbus.console.api.confined import confined_pause
from planbus.console.backend import Backend
from planbus.console.run_cache import CachedRun
from planbus.insight.states import Hold, State, States
from planbus.runs.tasks import Task
from planbus_schemas.messages import Progress
from planbus_schemas.outcomes import Failure
from planbus_schemas.plans import Schema

_TEXT_LENGTH = 200


class Node(Struct, kw_only=True, omit_defaults=True):
    """A step stands for all its items and undos. `needs` are the steps that it waits for."""

    step: str
    tool: str
    status: State
    needs: list[str] = []
    why: str = ""
    #: The start of a prompt's text, or the key of a `wait`, as the plan has it.
    subject: str = ""
    #: Its conditions, in words.
    when: list[str] = []
    #: Why it was skipped.
    skipped: str | None = None
    hold: Hold | None = None
    attempts: int = 0
    items: dict[State, int] | None = None
    #: Its own failure, or else that of its undo.
    error: Failure | None = None
    tolerated: bool = False
    reused: bool = False
    fallback: bool = False
    corrected: bool = False
    #: A later version of the plan has taken its id.
    retired: bool = False
    #: The present version of the plan does not list its step.
    unlisted: bool = False
    child: str | None = None
    progress: Progress | None = None


class Nodes:
    """For one request. Text is masked before it is cut, so that no cut goes through a secret."""

    def __init__(self, backend: Backend, cached: CachedRun) -> None:
        self._changes, self._run, self._mask = backend.changes, cached.run, cached.mask
        self.states = States(cached.timeline, partial(confined_pause, backend), self._progress)

    def graph(self) -> list[Node]:
        return [self.of(task) for task in self._run.tasks.values() if not (task.parent or task.undoes)]

    def of(self, task: Task) -> Node:
        run, step = self._run, task.step
        sources = () if task.parent or task.undoes else task.inputs.values()
        items = task.fan_out.items if task.fan_out else [task]
        subject = "" if task.fallback_index else step.wait.fact if step.wait else step.prompt or ""
        undo = self.states.undos.get(task)
        return Node(
            step=task.key,
            tool=task.tool,
            status=self.states.of(task),
            needs=[source.key for source in sources if run.tasks.get(source.key) is source],
            why=step.why,
            subject=shortened(self._mask.text(subject), _TEXT_LENGTH),
            when=[self._condition(reference, schema) for reference, schema in step.when.items()],
            skipped=task.skipped,
            hold=self.states.hold(task),
            attempts=sum(item.attempts for item in items),
            items=dict(self.states.items(task)) if task.fan_out else None,
            error=task.failure or (undo.failure if undo else None),
            tolerated=task.tolerated,
            reused=task.reused,
            fallback=bool(task.fallback_index),
            corrected=any(item.correction for item in items),
            retired=task.retired,
            unlisted=(task.undoes or task).root.key not in run.listed,
            child=task.child_id,
            progress=self._progress(task),
        )

    def _progress(self, task: Task) -> Progress | None:
        return self._changes.progress(self._run.id, task.key, task.in_flight.at) if task.in_flight else None

    def _condition(self, reference: str, schema: Schema) -> str:
        verb, value = "fits", schema
        if isinstance(schema, dict) and schema.keys() == {"const"}:
            verb, value = "is", schema["const"]
        return f"{reference} {verb} {shortened(compact(self._mask.value(value)), _TEXT_LENGTH)}"
