"""Validation: every reason why a plan cannot run, found before any of it does.

Only what can never work is a problem. What merely might not is left to the checks at dispatch.
"""

from collections import Counter
from contextlib import suppress

from planbus.common.json_values import KeyPath, compact
from planbus.common.jsonschema.keywords import misspelt_keywords
from planbus.common.jsonschema.marks import has_marks
from planbus.common.jsonschema.normal_form import forms_of
from planbus.common.jsonschema.tighten import tightened
from planbus.common.jsonschema.validate import compile_cost, schema_error
from planbus.common.text import listing, path_text, preview, printable, suggest
from planbus.plans.arguments import argument_faults
from planbus.plans.context import PastStep, ValidationContext
from planbus.plans.fields import InvalidStep, changed_fields
from planbus.plans.graph import cycles, in_order
from planbus.plans.kinds import NO_MODEL, check_app, with_fill_placeholders
from planbus.plans.order_checks import check_budgets, check_prerequisites
from planbus.plans.problems import ProblemReport, TooManyProblems
from planbus.plans.references import INPUT, dependencies, references_in, roots
from planbus.plans.scope import Scope
from planbus.plans.secrets import Mask
from planbus.plans.types import NULL, Exact, Shape, could_fit, mismatch_text, shape_effort
from planbus_schemas.plans import Action, Plan, Problem, Schema, Step
from planbus_schemas.tools import ToolSpec, name_in, pool_of

# Bounds the size of a plan's schemas: the router's other runs wait up to 40 µs a part while they compile.
_PLAN_PARTS, _PARTS_PER_STEP = 10_000, 2
_WHY_UNCHANGEABLE = {
    "running": "is already running",
    "succeeded": "has already succeeded",
    "unknown": "has an unknown outcome",
}


def validate(plan: Plan, context: ValidationContext) -> list[Problem]:
    """The problems of a plan that came from `parse_plan`: at most 100, and then a count of the rest."""
    report = ProblemReport()
    with suppress(TooManyProblems):
        _Validation(plan, context, report).run()
    return report.problems()


class _Validation:
    def __init__(self, plan: Plan, context: ValidationContext, report: ProblemReport) -> None:
        self.plan = plan
        self.context = context
        self.report = report
        self.repeated = _repeated_ids(plan, report)
        self.steps = plan.steps
        if context.past:
            self.steps = [
                step
                for step in plan.steps
                if (past := context.past.get(step.id)) is None or _runs_again(step, past, report)
            ]
        self.new = {step.id: step for step in self.steps}
        self.scope = Scope(self.new, self.repeated, context, report)
        self.has_prerequisites = False
        self.schemas: set[str] = set()
        self.parts_left: float = _PLAN_PARTS + _PARTS_PER_STEP * len(self.steps)

    def run(self) -> None:
        counts: dict[str, int] = {}
        steps_left = self.context.limits.steps
        for step in self.steps:
            items = None if step.for_each is None else self.scope.known_items(step)
            counts[step.id] = 1 if items is None else len(items)
            # Past the budget, items go unchecked, or many steps over one long list would take for ever.
            steps_left -= counts[step.id]
            self._check_step(step, self.scope.item(step, check_each=steps_left >= 0))
        self.scope.shapes(self.plan.answer, None, None)

        # Which of two steps a repeated id means is not known, so it can close no cycle.
        needs = {name: [] if name in self.repeated else dependencies(step) for name, step in self.new.items()}
        for name, needed in needs.items():
            if name in needed:
                # That is reported already, and is no cycle.
                needed.remove(name)
        ordered = in_order(needs)
        if len(ordered) < len(needs):
            for cycle in cycles(needs, ordered):
                self._report_cycle(cycle)
        if self.has_prerequisites and not self.repeated:
            check_prerequisites(self.new, needs, ordered, self.context, self.report)
        counts |= dict.fromkeys([*self.scope.conditional, *(step.id for step in self.steps if step.wait)], 0)
        check_budgets(self.new, counts, needs, ordered, self.context, self.report)

    def _check_step(self, step: Step, item: Shape | None) -> None:
        self._check_call(step, step, (), item)
        if step.app is not None and not step.tool:
            check_app(step, self.context, self.report)
            self.scope.shapes(step.goal, step, item)
        if step.prompt is not None:
            self.scope.shapes(step.prompt, step, item)
            if not self.context.can_fill:
                self.report.add("no_model", f"prompt: {NO_MODEL}.", step.id)
        if step.wait:
            self.scope.shapes(step.wait.fact, step, item)
            if step.wait.until is not None:
                self._check_fixed_schema(step.wait.until, "wait.until", step)
        for key, schema in step.when.items():
            self._check_condition(step, key, schema, item)
        for index, fallback in enumerate(step.fallbacks):
            self._check_call(step, fallback, ("fallbacks", index), item)
        if step.undo is not None:
            self._check_call(step, step.undo, ("undo",), item)
        for name in step.after:
            if name == step.id:
                self.report.add("self_reference", 'it cannot come after itself. Fix its "after".', step.id)
            else:
                self.scope.exists(name, "after", step.id)
        if step.expect is not None:
            self._check_schema(step.expect, "expect", step)
        for key, schema in step.assumes.items():
            self.scope.shapes(key, step, item)
            self._check_schema(schema, f"assumes[{preview(key)}]", step)
            if not key:
                self.report.add("bad_key", "assumes has an empty key. Name a key of the world.", step.id)

    def _check_condition(self, step: Step, key: str, schema: Schema, item: Shape | None) -> None:
        where = f"when[{preview(key)}]"
        self._check_fixed_schema(schema, where, step)
        for reference, shape in self.scope.shapes(key, step, item).items():
            # A value that exists already may well not fit. A type that cannot is a mistake.
            typed = [option for option in shape if not isinstance(option, Exact)]
            is_usable = self.parts_left >= 0 and isinstance(schema, dict) and not roots(schema)
            if typed and is_usable and not schema_error(schema):
                wanted = forms_of(tightened(schema))
                if self.report.affords(shape_effort(shape)) and not could_fit(shape + NULL, wanted):
                    message = f"{where} can never hold: {reference} {mismatch_text(tuple(typed), wanted)}."
                    self.report.add("bad_when", message, step.id)

    def _check_fixed_schema(self, schema: Schema, where: str, step: Step) -> None:
        """A reference in it would be compared as text, and the step would silently never go on."""
        if reference := next(iter(references_in(schema)), None):
            fix = (
                "Put it in the key of the fact."
                if where == "wait.until"
                else "Compare the two values in a tool."
            )
            self.report.add("bad_schema", f"{where}: a schema cannot hold {reference}. {fix}", step.id)
        else:
            self._check_schema(schema, where, step)

    def _check_schema(self, schema: Schema, where: str, step: Step) -> None:
        if self.parts_left < 0:
            return
        if (text := compact(schema)) not in self.schemas:
            self.schemas.add(text)
            self.parts_left -= compile_cost(schema)
            if self.parts_left < 0:
                message = (
                    f"the schemas up to this {where} are too large to compile together: a plan's may have "
                    f"{_PLAN_PARTS:,} parts, and {_PARTS_PER_STEP} for each step. Use fewer or smaller ones."
                )
                self.report.add("bad_schema", message, step.id)
                return
        if isinstance(schema, bool):
            word = "true" if schema else "false"
            message = f'{where} is a JSON Schema, so {word} tests nothing. Write {{"const": {word}}}.'
            self.report.add("bad_schema", message, step.id)
        if reason := schema_error(schema):
            self.report.add("bad_schema", f"{where} is not a usable JSON Schema: {reason}.", step.id)
        for message in misspelt_keywords(schema):
            self.report.add("bad_schema", f"{where}: {message}", step.id)

    def _check_call(self, step: Step, call: Step | Action, at: KeyPath, item: Shape | None) -> None:
        invalid = isinstance(step, InvalidStep)
        tool = self._tool(call.tool, step.id, at) if call.tool or not (invalid or call is step) else None
        if call is step and not step.tool:
            tool = self.context.inputs.get(step.app or "")
        shapes = self.scope.shapes(call.args, step, item, undoing=call is step.undo)
        if tool is not None and not invalid:
            self.has_prerequisites |= bool(tool.requires)
            args, wanted = call.args, forms_of(tool.args)
            if call is step and step.fill:
                args = with_fill_placeholders(step, wanted, self.context, self.report)
            if found := argument_faults(args, wanted, shapes, (*at, "args"), self.report):
                mask = Mask()
                if has_marks(tool.args):
                    mask.learn(tool.args, args, {INPUT: self.context.input}.__getitem__)
                for kind, message in found:
                    self.report.add(kind, mask.message(message), step.id)

    def _tool(self, name: str, step: str, at: KeyPath) -> ToolSpec | None:
        context = self.context
        pool = pool_of(context.app, name)
        tool = context.tools.get(pool)
        if tool is not None and (context.allowed is None or context.allowed(pool)):
            return tool
        where = f"{path_text(at)}: " if at else ""
        usable = [
            name_in(context.app, one) for one in context.tools if not context.allowed or context.allowed(one)
        ]
        choice = f" The tools are {listing(sorted(usable))}." if usable else ""
        if tool is not None:
            self.report.add("not_allowed", f"{where}this run may not use {preview(name)}.{choice}", step)
            return None
        elsewhere = [one for one in usable if one.endswith((f":{name}", f".{name}"))]
        near = f" Did you mean {preview(elsewhere[0])}?" if elsewhere else suggest(name, usable)
        fix = near or choice or " Start an executor that serves it."
        self.report.add("unknown_tool", f"{where}there is no tool {preview(name)}.{fix}", step)
        return None

    def _report_cycle(self, cycle: list[str]) -> None:
        shown = cycle if len(cycle) <= 10 else [*cycle[:5], f"({len(cycle) - 7:,} more)", *cycle[-2:]]
        loop = " → ".join(printable(name) for name in (*shown, cycle[0]))
        message = f'these steps wait for each other in a cycle: {loop}. Remove a reference or an "after".'
        self.report.add("cycle", message, cycle[0])


def _repeated_ids(plan: Plan, report: ProblemReport) -> set[str]:
    if len({step.id for step in plan.steps}) == len(plan.steps):
        return set()
    repeated = {name: count for name, count in Counter(step.id for step in plan.steps).items() if count > 1}
    for name, count in repeated.items():
        report.add("repeated_id", f"this id is repeated: {count} steps have it. Give each its own.", name)
    return set(repeated)


def _runs_again(step: Step, past: PastStep, report: ProblemReport) -> bool:
    """Whether a started step would run again. A change to one that may not run again is reported."""
    # A skipped step is decided again if what it refers to is defined again.
    if past.state in ("failed", "skipped"):
        return True
    changed = changed_fields(past.step, step)
    if past.state == "tolerated":
        return bool(changed)
    if changed and not isinstance(step, InvalidStep):
        report.add(
            "changed_step",
            f"this step {_WHY_UNCHANGEABLE[past.state]}, so its {', '.join(changed)} cannot change. "
            "Repeat it unchanged or leave it out, and use a new id for new work.",
            step.id,
        )
    return False
