"""Validates a case against the app's tools: a check on a tool or argument that does not exist cannot fail."""

from collections.abc import Iterator, Sequence

from planbus.common.jsonschema.validate import violations
from planbus.common.text import listing, preview, suggest
from planbus.evals.cases import CallPattern, Case
from planbus.policy import policy
from planbus.policy.rule import RuleInput
from planbus_schemas.tools import ToolSpec, among, name_in


def validate_case(case: Case, app: str, specs: Sequence[ToolSpec], rules: policy.Policy) -> Iterator[str]:
    """The problems with the case, each prefixed by its key."""
    allowed = rules.setting("allowed_tools", RuleInput(case.principal or {}))[0]
    offered = [s for s in specs if among(app, s.pool, case.tools) and among(app, s.pool, allowed)]
    names = [name_in(app, spec.pool) for spec in specs]
    for key, match in _tool_patterns(case):
        named = [spec for spec in specs if among(app, spec.pool, [match.tool])]
        if not named:
            fix = suggest(match.tool, names) or (f" The tools are {listing(names)}." if names else "")
            yield f"{key}: {preview(match.tool)} matches no tool.{fix}"
        elif key.startswith("expect") and not (named := [spec for spec in named if spec in offered]):
            yield f"{key}: `tools` or the policy rules out {preview(match.tool)}, so no plan can use it."
        elif all(faults := [_argument_problem(match, spec) for spec in named]):
            yield f"{key}: {faults[0]}"
    if run := case.run:
        for name in (*run.stubs, *run.errors):
            if name not in names:
                yield f"run: there is no tool {preview(name)} to stub.{suggest(name, names)}"


def _tool_patterns(case: Case) -> Iterator[tuple[str, CallPattern]]:
    expect, run = case.expect, case.run
    yield from (("expect.uses", match) for match in expect.uses or ())
    yield from (("expect.uses_none", match) for match in expect.uses_none or ())
    patterns = {
        "expect.uses_only": expect.uses_only,
        "expect.order": [pattern for chain in expect.order or () for pattern in chain],
        "tools": case.tools,
        **({"run.real": run.real, "run.approve": run.approve, "run.deny": run.deny} if run else {}),
    }
    yield from ((key, CallPattern(tool=pattern)) for key, some in patterns.items() for pattern in some or ())


def _argument_problem(match: CallPattern, spec: ToolSpec) -> str | None:
    """Why no call of the tool could have these arguments."""
    known, schema = spec.args.get("properties", {}), match.args_schema or {}
    takes_any = bool(spec.args.get("additionalProperties", not known))
    for name in (*(match.args or ()), *schema.get("properties", ()), *schema.get("required", ())):
        if name not in known and not takes_any:
            fix = suggest(name, known) or (f" It has {listing(known)}." if known else "")
            return f"{preview(spec.name)} has no argument {preview(name)}.{fix}"
    each = {key: spec.args[key] for key in ("properties", "$defs", "definitions") if key in spec.args}
    if problems := violations(each, match.args or {}, at=["args"]):
        return f"no call of {preview(spec.name)} can have these arguments: {problems[0]}."
    return None
