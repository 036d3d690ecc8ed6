"""A plan: the same data in JSON, YAML or Python."""

from typing import Any

from msgspec import Struct

Schema = dict[str, Any] | bool


class Action(Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """A tool with its arguments: a step's fallback or its undo."""

    tool: str
    args: dict[str, Any] = {}


class Estimate(Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """What one call of a step is expected to cost."""

    usd: float = 0.0
    tokens: int = 0
    seconds: float = 0.0


class Wait(Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """A key of the world, the JSON Schema that its fact must come to fit, and the most seconds to wait."""

    fact: str
    until: Schema | None = None
    timeout: float | None = None


class Step(Struct, omit_defaults=True, forbid_unknown_fields=True, repr_omit_defaults=True):
    """A call of a `tool`, a child run of an `app`, a `prompt` or a `wait`. With `for_each`, one per item."""

    id: str
    tool: str = ""
    args: dict[str, Any] = {}
    why: str = ""
    after: list[str] = []
    for_each: str | list[Any] | None = None
    concurrency: int | None = None
    expect: Schema | None = None
    assumes: dict[str, Schema] = {}
    observe: bool = False
    optional: bool = False
    fallbacks: list[Action] = []
    undo: Action | None = None
    delay: float = 0.0
    estimate: Estimate | None = None
    fill: list[str] = []
    app: str | None = None
    goal: str | None = None
    again: bool = False
    prompt: str | None = None
    when: dict[str, Schema] = {}
    wait: Wait | None = None


class Plan(Struct, omit_defaults=True, forbid_unknown_fields=True, repr_omit_defaults=True):
    """Steps, ordered by their references. With an `answer`, the run ends when they do."""

    steps: list[Step]
    goal: str | None = None
    answer: Any = None


class Problem(Struct, frozen=True, omit_defaults=True):
    """One reason to reject a plan. `kind` is a short stable word such as `unknown_tool`."""

    kind: str
    message: str
    step: str | None = None

    def __str__(self) -> str:
        return self.message if self.step is None else f'step "{self.step}": {self.message}'


class Limits(Struct, frozen=True, kw_only=True):
    """The bounds of one run."""

    steps: int = 100_000
    calls: int = 100_000
    replans: int = 100
    usd: float | None = None
    tokens: int | None = None
    seconds: float = 30 * 86_400.0
    plan_steps: int = 10_000
    plan_bytes: int = 8 << 20
    value_bytes: int = 64 << 20
    nesting: int = 64
    depth: int = 5


#: For reading a plan's shape where its size is for a router's policy to judge.
ANY_SIZE = Limits(plan_steps=2**62, plan_bytes=2**62, nesting=200)
