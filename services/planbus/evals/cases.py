"""The format of evaluation cases. Anything that would let a check pass vacuously is rejected."""

from collections import Counter
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from planbus.common.config import ArgsSchema, StrictModel, parse_strict
from planbus.common.documents import read_document
from planbus.common.text import preview, printable
from planbus.policy.settings import Bounds, Count, Pattern
from planbus_schemas.errors import BadInput

T = TypeVar("T")
IntentName = Literal["plan", "answer", "ask", "give_up", "continue"]

_ANNOTATIONS = {"title", "description", "examples", "default", "$comment", "$schema", "$id", "$defs"}
_PLAN_KEYS = ("uses", "uses_none", "uses_only", "order", "max_steps")
ANSWER_KEYS = ("answer", "answer_schema")


def _as_list(value: Any) -> Any:
    return list(value) if isinstance(value, list | tuple) else [value]


def _as_text(value: Any) -> Any:
    return str(value) if type(value) in (int, float) else value


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("should have some text")
    return text


def _not_trivial(schema: dict[str, Any]) -> dict[str, Any]:
    if not schema.keys() - _ANNOTATIONS:
        raise ValueError("every value fits this schema. Give it a keyword such as `type` or `const`")
    return schema


def _chains(value: Any) -> Any:
    chains = _as_list(value)
    chains = chains if all(isinstance(chain, list | tuple) for chain in chains) else [chains]
    if any(len(chain) < 2 for chain in chains):
        raise ValueError("an order has two tools or more, as in [find, update]")
    return [list(chain) for chain in chains]


OneOrMore = Annotated[list[T], Field(min_length=1), BeforeValidator(_as_list)]
Text = Annotated[str, BeforeValidator(_as_text), AfterValidator(_not_blank)]
Schema = Annotated[ArgsSchema, AfterValidator(_not_trivial)]


class CallPattern(StrictModel):
    """Matches the calls of a tool or a pattern of tools, optionally only those with certain arguments."""

    tool: Pattern
    args: Annotated[dict[str, Any], Field(min_length=1)] | None = None
    args_schema: Schema | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"tool": value} if isinstance(value, str) else value

    def __str__(self) -> str:
        args = f" with {preview(self.args)}" if self.args else ""
        schema = f" with arguments that fit {preview(self.args_schema)}" if self.args_schema else ""
        return f"{preview(self.tool)}{args}{schema}"


class ExpectedCall(CallPattern):
    times: Annotated[int, Field(ge=1)] | None = None


class Expectation(StrictModel):
    intent: OneOrMore[IntentName] | None = None
    uses: OneOrMore[ExpectedCall] | None = None
    uses_none: OneOrMore[CallPattern] | None = None
    uses_only: OneOrMore[Pattern] | None = None
    order: Annotated[list[list[Pattern]], Field(min_length=1), BeforeValidator(_chains)] | None = None
    max_steps: Count | None = None
    max_repairs: Count | None = None
    says: OneOrMore[Text] | None = None
    answer: Any = None
    tolerance: Annotated[float, Field(ge=0)] | None = None
    answer_schema: Schema | None = None

    @model_validator(mode="after")
    def _expects_something(self) -> Self:
        if not self.model_fields_set:
            raise ValueError("it expects nothing. Add a key such as `uses`, `intent` or `answer`")
        if self.tolerance is not None and self.answer is None:
            raise ValueError("`tolerance` is for the numbers in `answer`. Add that, or leave it out")
        return self


class RunSoFar(StrictModel):
    """How far a run has come when the planner is consulted."""

    plan: dict[str, Any]
    results: dict[str, Any] = {}  # noqa: RUF012
    failures: dict[str, Text] = {}  # noqa: RUF012

    @model_validator(mode="after")
    def _one_outcome_each(self) -> Self:
        if both := self.results.keys() & self.failures.keys():
            raise ValueError(f"step {preview(min(both))} has both a result and a failure. Keep one")
        return self


class RunSetup(StrictModel):
    """For a whole run: which tools are stubbed or real, and which approvals are given or denied."""

    stubs: dict[str, Any] = {}  # noqa: RUF012
    errors: dict[str, Text] = {}  # noqa: RUF012
    real: OneOrMore[Pattern] | None = None
    approve: OneOrMore[Pattern] | None = None
    deny: OneOrMore[Pattern] | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_flag(cls, value: Any) -> Any:
        if value is False:
            raise ValueError("leave `run` out to test the planner alone")
        return {} if value is True else value

    @model_validator(mode="after")
    def _one_stub_each(self) -> Self:
        if both := self.stubs.keys() & self.errors.keys():
            raise ValueError(f"{preview(min(both))} is in both `stubs` and `errors`. Keep one")
        return self


class ConversationTurn(StrictModel):
    role: Literal["user", "assistant"]
    content: Text


class Case(StrictModel):
    """A goal, its context, and what is expected of the planner or of the whole run."""

    name: Text | None = None
    goal: Text
    input: dict[str, Any] | None = None
    principal: dict[str, Any] | None = None
    limits: Bounds | None = None
    tools: OneOrMore[Pattern] | None = None
    facts: dict[str, Any] | None = None
    messages: OneOrMore[ConversationTurn] | None = None
    replies: OneOrMore[Any] | None = None
    so_far: RunSoFar | None = None
    run: RunSetup | None = None
    expect: Expectation

    def __str__(self) -> str:
        return printable(" ".join((self.name or self.goal).split()), 200)

    @model_validator(mode="after")
    def _can_be_met(self) -> Self:
        intents, expect = set(expected_intents(self)), self.expect
        if self.run and self.so_far:
            raise ValueError("a whole run starts from its goal. Leave out `so_far`, or `run`")
        if self.run and intents & {"plan", "continue"}:
            raise ValueError("a whole run ends with the intent answer, ask or give_up. Expect one of those")
        if not self.run and "plan" not in intents and (key := first_given(expect, _PLAN_KEYS)):
            raise ValueError(
                f"`{key}` is about a plan, and the case expects the planner to {min(intents)} instead. "
                "Add `run: true` to judge a whole run, or leave one of them out"
            )
        if "answer" not in intents and (key := first_given(expect, ANSWER_KEYS)):
            raise ValueError(f"`{key}` needs an answer, which `intent` rules out. Leave one of them out")
        if expect.says and not intents & {"answer", "ask", "give_up"}:
            raise ValueError("`says` is about an answer, a question or a reason to give up. Fix `intent`")
        return self


def expected_intents(case: Case) -> list[IntentName]:
    """Never empty, so that a planner cannot meet `uses_none` by giving up."""
    answers = case.run is not None or first_given(case.expect, (*ANSWER_KEYS, "says"))
    return case.expect.intent or ["answer" if answers else "plan"]


def first_given(expect: Expectation, keys: tuple[str, ...]) -> str | None:
    return next((key for key in keys if key in expect.model_fields_set), None)


class _File(StrictModel):
    cases: Annotated[list[Any], Field(min_length=1)]


def parse_case(data: Case | Mapping[str, Any], where: str = "case") -> Case:
    if isinstance(data, Case):
        return data
    name = data.get("name") or data.get("goal") if isinstance(data, Mapping) else None
    if isinstance(name, str):
        where = f"{where} {preview(name, 60)}"
    return parse_strict(Case, dict(data) if isinstance(data, Mapping) else data, where)


def load_cases(path: str | PathLike[str]) -> list[Case]:
    """The cases of a YAML or JSON file. `str(case)` is a case's name."""
    data, source = read_document(Path(path), "cases"), printable(str(path), 500)
    entries = parse_strict(_File, {"cases": data} if isinstance(data, list) else data, source).cases
    cases, faults = [], []
    for number, entry in enumerate(entries, 1):
        try:
            cases.append(parse_case(entry, f"{source}, case {number}"))
        except BadInput as error:
            faults.append(str(error))
    if faults:
        raise BadInput("\n".join(faults[:20]))
    return require_unique_names(cases)


def require_unique_names(cases: list[Case]) -> list[Case]:
    for name, count in Counter(map(str, cases)).items():
        if count > 1:
            raise BadInput(f"{count} cases are named {preview(name, 60)}. Give each its own `name`.")
    return cases
