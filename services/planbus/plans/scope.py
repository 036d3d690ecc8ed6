"""Works out what each reference of a plan points at, and reports those that point at nothing."""

from itertools import chain
from typing import Any

from planbus.common.jsonschema.normal_form import ANY, forms_of
from planbus.common.jsonschema.tighten import tightened
from planbus.common.jsonschema.validate import schema_error
from planbus.common.text import listing, preview, printable, suggest
from planbus.plans.arguments import literal_value
from planbus.plans.conditions import conditional_steps
from planbus.plans.context import ValidationContext
from planbus.plans.fields import InvalidStep
from planbus.plans.problems import ProblemReport
from planbus.plans.references import (
    INPUT,
    ITEM,
    BadReference,
    Malformed,
    Reference,
    references_in,
    scan,
    whole_reference,
)
from planbus.plans.types import (
    LIST,
    NULL,
    OBJECT,
    TEXT,
    Exact,
    ListOf,
    Option,
    Shape,
    could_fit,
    describe,
    follow,
    items_of,
    shape_effort,
)
from planbus_schemas.plans import Schema, Step

# Keywords by which an object may have fields beyond its `properties`.
_OPENING = {"patternProperties", "$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas"}


class Scope:
    """`new` holds the steps that this version would start; other ids are looked up in `context.past`."""

    def __init__(
        self, new: dict[str, Step], repeated: set[str], context: ValidationContext, report: ProblemReport
    ) -> None:
        self._new = new
        #: The steps that may be skipped, or whose items may.
        self.conditional = conditional_steps(new, context)
        tested = references_in([key for step in new.values() for key in step.when])
        # The starts of the paths into the input that conditions test. An empty one covers all.
        self._tested = {part.path[:1] for part in tested if part.root == INPUT}
        self._context = context
        self._report = report
        self._roots: dict[str, Shape] = dict.fromkeys(repeated, ANY)
        self._own_result: tuple[Step, Shape] | None = None
        self._input = None if context.input is None else dict(context.input)
        self._roots[INPUT] = ANY if self._input is None else (Exact(self._input),)

    def exists(self, name: str, use: str, step: str | None) -> bool:
        """Whether a step may be depended on. If not, that is reported."""
        if name in self._new:
            return True
        past = self._context.past.get(name)
        if past is None:
            others = (other for other in chain([INPUT], self._new) if other != step)
            near = suggest(name, others) if self._report.affords(200 + 4 * min(len(self._new), 1_000)) else ""
            if use != "after" and self._input and name in self._input:
                near = f" Did you mean ${{input.{name}}}?"
            elif not near and use != "after":
                near = " Add that step, or write $${ for a literal ${."
            self._report.add("unknown_step", f"{use}: there is no step {preview(name)}.{near}", step)
        elif past.state == "failed":
            message = f"{use}: step {preview(name)} failed. Define it again in this plan, or do without it."
            self._report.add("failed_step", message, step)
        return past is not None and past.state != "failed"

    def shapes(
        self, template: Any, step: Step | None, item: Shape | None, *, undoing: bool = False
    ) -> dict[Reference, Shape]:
        """The shape of each valid reference in a template. The others are reported."""
        owner = step.id if step else None
        shapes: dict[Reference, Shape] = {}
        for part in scan(template):
            if type(part) is Malformed:
                self._report.add("bad_reference", str(part), owner)
            elif type(part) is Reference and part not in shapes:
                root = (
                    self._at_item(part, step, item) if part.at_item else self._root(part, step, item, undoing)
                )
                if root and len(root) > 1 and not self._report.affords(len(root) * len(part.path) / 2):
                    root = ANY
                try:
                    shapes[part] = follow(root, part) if root and part.path else root or ANY
                except BadReference as error:
                    self._report_path(part, error, owner)
        return shapes

    def _root(
        self, reference: Reference, step: Step | None, item: Shape | None, undoing: bool
    ) -> Shape | None:
        name, owner = reference.root, step.id if step else None
        if name == ITEM:
            if item is None:
                message = f"{reference} has a value only in the arguments of a step with for_each."
                self._report.add("item_outside_for_each", message, owner)
            return item
        if step is not None and name == owner and name != INPUT:
            if undoing:
                if self._own_result is None or self._own_result[0] is not step:
                    one = self._one_result(step) if step.for_each is not None else ()
                    self._own_result = step, self._result(step) + one
                return self._own_result[1]
            message = f"{reference} is this step's own result, which only its undo can use."
            self._report.add("self_reference", message, owner)
            return None
        if name not in self._roots:
            if name not in self._new and not self.exists(name, str(reference), owner):
                return None
            self._roots[name] = self._shape_of_step(name)
        if step is not None and step.id in self.conditional and self._may_be_guarded(reference):
            return ANY if name == INPUT else self._result(self._step(name)) + NULL
        return self._roots[name]

    def _may_be_guarded(self, reference: Reference) -> bool:
        """Whether to leave a known value unchecked, since a `when` may skip the step for just that value."""
        if reference.root == INPUT:
            return () in self._tested or reference.path[:1] in self._tested
        return reference.root not in self._new

    def _at_item(self, reference: Reference, step: Step | None, item: Shape | None) -> Shape | None:
        name, owner = reference.root, step.id if step else None
        if step is None or item is None:
            message = f"{reference} has a value only in a step with for_each, for each of its items."
            self._report.add("item_outside_for_each", message, owner)
            return None
        is_step = name not in (INPUT, ITEM)
        if is_step and self._root(reference, step, item, undoing=False) is None:
            return None
        if is_step and isinstance(other := self._step(name), InvalidStep):
            return ANY
        if not is_step or other.for_each is None:
            message = (
                f"{reference}: [item] picks a result of a step with for_each, and {preview(name)} is none."
            )
            self._report.add("bad_path", message, owner)
            return None
        ours, theirs = self.known_items(step), self.known_items(other)
        is_written = isinstance(step.for_each, list) and isinstance(other.for_each, list)
        is_sure = is_written or step.id not in self.conditional
        if is_sure and ours is not None and theirs is not None and len(ours) != len(theirs):
            self._report.add("bad_path", unequal_lists(reference, len(ours), len(theirs)), owner)
            return None
        return self._one_result(other) + (NULL if name in self.conditional else ())

    def _step(self, name: str) -> Step:
        return self._new[name] if name in self._new else self._context.past[name].step

    def _report_path(self, reference: Reference, error: BadReference, owner: str | None) -> None:
        name = reference.path[0]
        given = self._input or {}
        if reference.root == INPUT and isinstance(name, str) and name not in given:
            there = suggest(name, given) or (f" The input has {listing(given)}." if given else "")
            fix = f"Pass it with --input {printable(name)}=…"
            self._report.add("missing_input", f"{reference}: there is no such input.{there} {fix}", owner)
        else:
            self._report.add("bad_path", str(error), owner)

    def _shape_of_step(self, name: str) -> Shape:
        past = None if name in self._new else self._context.past[name]
        if past and past.state in ("succeeded", "tolerated"):
            return (Exact(past.value),)
        return self._result(self._step(name)) + (NULL if name in self.conditional else ())

    def _result(self, step: Step) -> Shape:
        one = self._one_result(step)
        if step.for_each is None or isinstance(step, InvalidStep):
            return one
        never_empty = bool(self.known_items(step)) and step.id not in self.conditional
        return (ListOf(one, never_empty), *(NULL if step.optional else ()))

    def _one_result(self, step: Step) -> Shape:
        if isinstance(step, InvalidStep):
            return ANY
        shape: Shape = () if step.prompt is None else _shape_of_reply(step.expect)
        names = {step.tool: None} if step.prompt is None else {}
        for fallback in step.fallbacks:
            names[fallback.tool] = None
        for name in names:
            tool = self._context.tool(name)
            shape += (forms_of(tool.result) if tool else ANY) or ANY
        return shape + NULL if step.optional else shape

    def known_items(self, step: Step) -> list[Any] | None:
        """The list that a for_each runs over, if it is written out or exists already."""
        if not isinstance(step.for_each, str):
            return step.for_each
        reference = whole_reference(step.for_each)
        if reference is None or reference.root in self._new:
            return None
        past = self._context.past.get(reference.root)
        value = self._input if reference.root == INPUT else past and past.state == "succeeded" and past.value
        try:
            (found,) = follow((Exact(value),), reference)
        except BadReference:
            return None
        return found.value if isinstance(found, Exact) and isinstance(found.value, list) else None

    def item(self, step: Step, *, check_each: bool) -> Shape | None:
        """The shape of `${item}` in a step, once its for_each is checked."""
        if step.for_each is None:
            return ANY if isinstance(step, InvalidStep) else None
        # With neither `optional` nor a fallback, one item that does not fit is sure to fail the step.
        certain = not (step.optional or step.fallbacks or step.id in self.conditional)
        if isinstance(step.for_each, list):
            shapes = self.shapes(step.for_each, step, None)
            written = [_shape_of_item(member, shapes, certain) for member in step.for_each]
            if not self._report.affords(sum(len(shape) - 1 for shape in written) / 8):
                return ANY
            return tuple(option for shape in written for option in shape) or ANY
        reference = whole_reference(step.for_each)
        if reference is None:
            return ANY
        shape = self.shapes(step.for_each, step, None).get(reference, ANY)
        if not self._report.affords(len(shape) - 1):
            return ANY
        if not could_fit(shape, LIST):
            message = f"for_each needs a list, but {reference} is {describe(shape)}."
            self._report.add("bad_for_each", message, step.id)
            return ANY
        known = None if step.id in self.conditional else self.known_items(step)
        if known is None and step.id in self.conditional and isinstance(shape[0], Exact):
            return ANY
        if known is None:
            return items_of(shape) if self._report.affords(shape_effort(shape)) else ANY
        return tuple(Exact(value, certain) for value in known) if known and check_each else ANY


def unequal_lists(reference: Reference, ours: int, theirs: int) -> str:
    return (
        f"{reference} needs lists of the same length, but this step has {ours:,} items and "
        f"{preview(reference.root)} has {theirs:,}. Give both the same for_each."
    )


def _shape_of_reply(expect: Schema | None) -> Shape:
    """A model is asked for the fields that `expect` names, so a reference to any other is a mistake."""
    if expect is None or schema_error(expect):
        return TEXT if expect is None else ANY
    closed = {"additionalProperties": False} if isinstance(expect, dict) and "properties" in expect else None
    schema = tightened(expect)
    return forms_of(closed | schema if closed and not _OPENING & schema.keys() else schema) or ANY


def _shape_of_item(member: Any, shapes: dict[Reference, Shape], certain: bool) -> tuple[Option, ...]:
    is_literal, value = literal_value(member)
    if is_literal:
        return (Exact(value, certain),)
    if isinstance(member, str):
        reference = whole_reference(member)
        return shapes.get(reference, ANY) if reference else TEXT
    return LIST if isinstance(member, list) else OBJECT
