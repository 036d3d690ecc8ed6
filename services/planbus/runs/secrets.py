"""Finds the secrets of a run: the values that its plans pass to marked arguments, and its marked results."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

from planbus.common.jsonschema import marks
from planbus.common.jsonschema.validate import SchemaCache
from planbus.common.redact import MIN_SECRET_LENGTH
from planbus.common.text import suggest
from planbus.plans import references
from planbus.plans.references import (
    INPUT,
    ITEM,
    SKIPPED,
    BadReference,
    Reference,
    has_member,
    references_in,
    step_at_item,
)
from planbus.plans.secrets import Lookup, Mask
from planbus.runs.state import Run
from planbus.runs.tasks import Task, step_id_of
from planbus_schemas import events as e
from planbus_schemas.codes import QuestionKind, StepStatus
from planbus_schemas.intents import State
from planbus_schemas.messages import Returned, Verdict
from planbus_schemas.plans import Step
from planbus_schemas.tools import ToolSpec, pool_of

#: Tools by pool, or by the names that a plan has for them.
Tools = Mapping[str, ToolSpec]

_marked = SchemaCache(marks.has_marks)
_names = SchemaCache(marks.secret_names)
_nested_names = SchemaCache(marks.nested_secret_names)
_arguments = SchemaCache(marks.argument_names)
_SECRET = {"writeOnly": True}
_STEP_FIELDS = frozenset(Step.__struct_fields__)
# Of the earlier calls' secrets, how many a result is searched for.
_MAX_ECHOES = 100


def takes_secrets(spec: ToolSpec) -> bool:
    return _marked.get(spec.args)


def tools_for_masking(pools: Tools) -> dict[str, ToolSpec]:
    """All the tools if any of them marks an argument or a result, and otherwise none."""
    any_marks = any(_marked.get(spec.args) or _marked.get(spec.result) for spec in pools.values())
    return dict(pools) if any_marks else {}


class RunSecrets:
    """Give `add_record` each record of one run, and call `learn` before anything of the run is shown."""

    def __init__(self, mask: Mask) -> None:
        self._mask = mask
        # Calls as plans write them, until the values of their secrets are known.
        self._calls: list[dict[str, Any]] = []
        # The tool of each step's latest call, and the results that are new, each with its tool.
        self._called: dict[str, str] = {}
        self._results: list[tuple[str, Any]] = []
        # By question, the tool of the call that an approver may correct.
        self._asked: dict[str, str] = {}
        self._inputs_suspect = False

    def add_record(self, run: Run, record: e.Record) -> None:
        """The record must have been applied to `run`."""
        for event in record.events:
            match event:
                case e.PlanAccepted():
                    self._calls += _calls_of({"steps": msgspec.to_builtins(event.steps)})
                case e.PlanProposed():
                    self._calls += _calls_of(event.plan)
                case e.PlanRejected(intent=dict(intent)):
                    self._calls += _calls_of(intent.get("plan"))
                    self._inputs_suspect = not (run.version or run.planning.planned)
                case e.PlanRejected():
                    self._inputs_suspect = not run.version
                case e.RunEnded(planned=True):
                    self._calls += _calls_of(event.answer)
                case e.StepReused():
                    self._calls += _calls_of({"steps": [msgspec.to_builtins(event.definition)]})
                    tools = _tools_of(event.definition)
                    kept = [each for each in (event.result, *event.items.values()) if each]
                    self._calls += [
                        {"tool": tools[each.route], "args": references.literal(each.correction)}
                        for each in kept
                        if each.correction
                    ]
                    self._results += [(tools[each.route], each.value) for each in kept]
                case e.Filled() if event.args and (task := run.tasks.get(event.step)):
                    self._calls.append({"tool": task.step.tool, "args": references.literal(event.args)})
                case e.QuestionAsked(question=asked) if asked.tool and asked.kind is QuestionKind.APPROVAL:
                    self._asked[asked.id] = asked.tool
                case e.QuestionClosed(args=args) | e.WordPassed(word=Verdict(args=args)) if args:
                    closed = event.question if isinstance(event, e.QuestionClosed) else event.word.question
                    self._calls.append({"tool": self._asked.get(closed), "args": references.literal(args)})
                case e.Dispatched():
                    self._called[event.step] = event.pool
                case (
                    e.StepSucceeded(step=step, value=value)
                    | e.StepFailed(step=step, value=value)
                    | e.LateResult(step=step, result=Returned(value=value))
                ) if step in self._called:
                    self._results.append((self._called[step], value))

    def learn(self, run: Run, tools: Tools) -> None:
        def lookup(root: str) -> Any:
            if root == INPUT:
                return run.submission.input
            if not ((task := run.tasks[root]).released or task.status is StepStatus.SUCCEEDED):
                raise KeyError(root)
            return SKIPPED if task.skipped else task.value

        learner = _Learner(self._mask, tools, run.app, hides_unknown=self._inputs_suspect)
        learner.input(run.submission.input, [spec for spec in tools.values() if spec.app == run.app])
        if self._inputs_suspect and learner.secret_names():
            # The rejected plan is wrong, or not in the log, so any input may be for a secret argument.
            self._mask.add(run.submission.input)
        while self._results:
            learner.result(*self._results.pop())
        self._calls = [call for call in self._calls if not learner.call(call, lookup)]


def mask_of_plan(
    plan: Any, tools: Tools, app: str, known: Mapping[str, Any], mask: Mask | None = None
) -> Mask:
    """`plan` is data, and need not be valid. `known` has the values of its references' roots."""
    learner = _Learner(Mask() if mask is None else mask, tools, app)
    for call in _calls_of(plan) if tools else ():
        learner.call(call, known.__getitem__)
    return learner.mask


def mask_of_state(state: State, mask: Mask | None = None) -> Mask:
    """The secrets that a state shows by itself: none of related runs, or of tools that are not offered."""
    learner = _Learner(Mask() if mask is None else mask, tools_for_masking(state.tools), "")
    if learner.tools:
        learner.input(state.input, list(state.tools.values()))
        steps = {step.id: step for step in (*state.earlier, *(state.plan.steps if state.plan else ()))}
        for key, value in (*state.results.items(), *state.unexpected.items()):
            if step := steps.get(step_id_of(key)):
                is_list = step.for_each is not None and key == step.id and isinstance(value, list)
                for tool in _tools_of(step):
                    for each in value if is_list else [value]:
                        learner.result(tool, each)
        for key, args in state.corrections.items():
            for tool in _tools_of(step) if (step := steps.get(step_id_of(key))) else ():
                learner.call({"tool": tool, "args": references.literal(args)}, state.results.__getitem__)
        plans = msgspec.to_builtins([state.plan, {"steps": state.earlier}])
        for plan in (*plans, (state.rejected or {}).get("plan")):
            mask_of_plan(plan, learner.tools, "", {**state.results, INPUT: state.input}, learner.mask)
    return learner.mask


def secrets_passed(run: Run, task: Task, pools: Tools) -> list[str]:
    """The secret results in a call's arguments, which its own schema may take for plain text."""
    # Every call comes through here, and few have such a source.
    for source in task.inputs.values():
        if source.fan_out or _secrecy_of(run, source, pools):
            break
    else:
        return []
    found: list[Any] = []
    if task.undoes and task.undoes.last_call and (given := task.undoes.last_call.secrets):
        # A revision may have moved the item, so an undo cannot follow `item` to its source.
        found += _found_in(run.args(task), given)
    for root, path, at_item in _references(task):
        if (step := task.inputs.get(root)) is None:
            continue
        sources = step.fan_out.items if step.fan_out else [step]
        if at_item:
            sources = sources[task.position : task.position + 1]
        elif step.fan_out and path:
            if len(step.value or ()) != len(sources):
                sources = [each for each in sources if not each.skipped]
            at, path = path[0], path[1:]
            sources = [sources[at]] if isinstance(at, int) and has_member(sources, at) else []
        for source in sources:
            if secrecy := _secrecy_of(run, source, pools):
                (schema, given), value = secrecy, source.value
                for key in path:
                    value = value[key] if has_member(value, key) else None
                # A tool that was given a secret may have returned it, as part of a header or an address.
                found += [*marks.marked_values(schema, value, path), *_found_in(value, given)]
    return [text for text in dict.fromkeys(map(str, found)) if len(text) >= MIN_SECRET_LENGTH]


def _secrecy_of(run: Run, source: Task, pools: Tools) -> tuple[Any, list[str]] | None:
    """The schema of a task's result and the secrets that its call was given, unless neither has a secret."""
    call = source.last_call
    spec = pools.get(call.pool if call else run.pool(source))
    schema, given = spec.result if spec and _marked.get(spec.result) else None, call.secrets if call else []
    return (schema, given) if schema or given else None


def _references(task: Task) -> Iterator[Reference]:
    """What a call's arguments refer to, with `item` followed to the step that it comes from."""
    for part in references_in(task.template(task.fallback_index)):
        if part.root != ITEM:
            yield part
        elif task.parent:
            at, items = task.position, task.step.for_each
            if isinstance(items, list):
                yield from references_in(items[at : at + 1])
            elif source := references.whole_reference(items or ""):
                yield Reference(source.root, (*source.path, at, *part.path))


def _found_in(value: Any, secrets: Sequence[str]) -> list[str]:
    texts = list(_texts(value)) if secrets else []
    return [each for each in secrets[:_MAX_ECHOES] if any(each in text for text in texts)]


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _texts(member)


def _tools_of(step: Step) -> list[str]:
    return [step.tool, *(fallback.tool for fallback in step.fallbacks)]


def _calls_of(plan: Any) -> Iterator[dict[str, Any]]:
    """The parts of a malformed plan that are not calls are given as the arguments of a call with no tool."""
    steps = plan.get("steps") if isinstance(plan, dict) else None
    if not isinstance(steps, list):
        yield {"tool": "", "args": plan}
        return
    for step in steps:
        if not isinstance(step, dict):
            yield {"tool": "", "args": step}
            continue
        fallbacks, items = step.get("fallbacks"), step.get("for_each")
        for call in (step, step.get("undo"), *(fallbacks if isinstance(fallbacks, list) else [fallbacks])):
            if isinstance(call, dict) and call.get("args") and not call.get("app"):
                yield {"tool": str(call.get("tool")), "args": call["args"], "for_each": items}
            if isinstance(call, dict) and (others := call.keys() - _STEP_FIELDS):
                yield {"tool": "", "args": {key: call[key] for key in others}, "for_each": items}


class _Learner:
    def __init__(self, mask: Mask, tools: Tools, app: str, *, hides_unknown: bool = False) -> None:
        """With `hides_unknown`, an unknown argument is secret unless its tool is known to take none."""
        self.mask, self.tools, self._app, self._hides_unknown = mask, tools, app, hides_unknown
        self._secret_names: set[str] | None = None

    def _spec(self, tool: str) -> ToolSpec | None:
        return self.tools.get(pool_of(self._app, tool) if self._app else tool)

    def secret_names(self) -> set[str]:
        """The names that any tool has for a secret."""
        if self._secret_names is None:
            schemas = [spec.args for spec in self.tools.values() if _marked.get(spec.args)]
            self._secret_names = {name for schema in schemas for name in _nested_names.get(schema)}
        return self._secret_names

    def input(self, given: Mapping[str, Any], specs: list[ToolSpec]) -> None:
        """Before there is a plan, only an input's name shows what it is for."""
        names = {name for spec in specs if _marked.get(spec.args) for name in _names.get(spec.args)}
        for name in names & given.keys():
            self.mask.add(given[name])

    def result(self, tool: str, value: Any) -> None:
        if (spec := self._spec(tool)) and _marked.get(spec.result):
            self.mask.learn_result(spec.result, value)

    def call(self, call: dict[str, Any], lookup: Lookup) -> bool:
        """Whether there is nothing more to learn from it."""
        if (schema := self._schema(call["tool"], call["args"])) is None:
            return True
        if self.mask.learn(schema, call["args"], lookup):
            return True
        try:
            items = references.resolve(call.get("for_each"), lookup)
        except BadReference:
            return False

        def of_item(position: int, item: Any) -> bool:
            def with_item(source: str) -> Any:
                if step := step_at_item(source):
                    return SKIPPED if lookup(step) is SKIPPED else lookup(f"{step}[{position}]")
                return item if source == ITEM else lookup(source)

            return self.mask.learn(schema, call["args"], with_item)

        return isinstance(items, list) and all(list(map(of_item, range(len(items)), items)))

    def _schema(self, tool: str, args: Any) -> Any:
        """A misspelt tool or argument does not make a secret public, so what is unknown goes by its name."""
        if (spec := self._spec(tool)) is None:
            names = self.secret_names()
            if names and self._hides_unknown and isinstance(args, dict):
                known = (_arguments.get(each.args) for each in self.tools.values())
                names = names | set(args).difference(*known)
            anywhere = {"additionalProperties": {"$ref": "#"}, "items": {"$ref": "#"}}
            return anywhere | {"properties": dict.fromkeys(names, _SECRET)} if names else None
        if not _marked.get(spec.args):
            return None
        unknown = args.keys() - _arguments.get(spec.args) if isinstance(args, dict) else ()
        secrets = _names.get(spec.args)
        if misspelt := [name for name in unknown if self._hides_unknown or suggest(str(name), secrets)]:
            properties = spec.args.get("properties", {}) | dict.fromkeys(misspelt, _SECRET)
            return spec.args | {"properties": properties}
        return spec.args
