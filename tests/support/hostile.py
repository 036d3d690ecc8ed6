"""Plans that would take a router minutes or gigabytes, were its work not bounded.

They need one read tool, `echo(x: Any = None) -> Any`, which returns its argument.
"""

from typing import Any, NamedTuple


class Hostile(NamedTuple):
    plan: dict[str, Any]
    #: The run fails with this code, and its message has these words.
    code: str
    cause: str


def ref(number):
    return {"$ref": f"#/$defs/d{number}"}


def chain(length, link, last):
    """Definitions of which each is `link` of a reference to the next."""
    return {"$defs": {f"d{n}": link(ref(n + 1)) for n in range(length)} | {f"d{length}": last}, **ref(0)}


def nested(depth, wrap, innermost):
    for _ in range(depth):
        innermost = wrap(innermost)
    return innermost


def echo(name, value=None, **fields):
    return {"id": name, "tool": "echo", "args": {"x": value}, **fields}


def _refused(schema, cause, value="hi"):
    return Hostile({"steps": [echo("a", value, expect=schema)]}, "invalid_plan", cause)


def _broken(schema, value, cause):
    return Hostile({"steps": [echo("a", value, expect=schema)]}, "contradiction", cause)


def _invalid(steps, cause):
    return Hostile({"steps": steps}, "invalid_plan", cause)


def _coins(length):
    return format(7**length, "b")[:length].replace("0", "a").replace("1", "b")


_SHORT = {"minLength": 5}
_FAN_OUT = "subschemas would apply to one value"
_STEPS = "steps on this value"
_GIVES_UP = "takes too many steps on this text"
_LINES = [f"some ordinary words in a line of text that ends badly {n}!" for n in range(500)]
_BACKTRACKS = r"^(?=.*\w)(\w+\s?)*(?<!x)$"
#: On a list of numbers, it takes a few milliseconds, which one check may.
AFFORDABLE = {"items": {"allOf": [{"minimum": -n} for n in range(40)]}}
_DEEP = nested(40, lambda inner: [inner], 1)

HOSTILE = {
    "any_of": _refused(chain(14, lambda next: {"anyOf": [next] * 9}, _SHORT), _FAN_OUT),
    "all_of": _refused(chain(14, lambda next: {"allOf": [next] * 9}, _SHORT), _FAN_OUT),
    "one_of": _refused(chain(30, lambda next: {"oneOf": [next] * 2}, _SHORT), "nested more than 32 deep"),
    "if_not": _refused(chain(14, lambda next: dict.fromkeys(("if", "else", "not"), next), _SHORT), _FAN_OUT),
    "dynamic_ref": _refused(
        {
            "$defs": {
                f"d{n}": {"$dynamicAnchor": f"a{n}", "anyOf": [{"$dynamicRef": f"#a{n + 1}"}] * 9}
                for n in range(12)
            }
            | {"last": {"$dynamicAnchor": "a12", **_SHORT}},
            **ref(0),
        },
        _FAN_OUT,
    ),
    "unevaluated": _refused(
        nested(28, lambda inner: {"anyOf": [inner], "unevaluatedProperties": False}, {"required": ["a"]}),
        _FAN_OUT,
        {"a": 1},
    ),
    "cycles": _refused(
        {"$defs": {f"d{n}": {"allOf": [ref(other) for other in range(14)]} for n in range(14)}, **ref(0)},
        "applies itself to the same value",
    ),
    "deep_stack": _refused(
        chain(1_500, lambda next: {"allOf": [next]}, {"items": ref(0)}), "nested more than 32 deep", _DEEP
    ),
    "long_chain": _refused(chain(30_000, lambda next: next, _SHORT), "too large to compile"),
    "scopes": _refused(
        {
            "$id": "urn:all",
            "$ref": "urn:a0",
            "$defs": {
                f"{side}{n}": {
                    "$id": f"urn:{side}{n}",
                    "properties": {next: {"$ref": f"urn:{next}{n + 1}"} for next in "ab" if n < 30},
                }
                for n in range(31)
                for side in "ab"
            },
        },
        "too large to compile",
    ),
    "long_name": _refused(
        {"properties": {"x" * 500_000: {"anyOf": [_SHORT] * 4_000}}}, "too large to compile"
    ),
    "malformed": _refused(
        {"$schema": "http://json-schema.org/draft-07/schema#", "items": {"required": [1] * 200_000}},
        "breaks the rules of its draft",
    ),
    "unique_types": _refused({"type": [10**30 + n for n in range(20_000)]}, "too large to compile"),
    "large_patterns": _refused(
        {"allOf": [{"pattern": rf"\p{{L}}{{150}}{n}"} for n in range(300)]}, "too large to compile"
    ),
    "many_schemas": _invalid(
        [echo(f"s{n}", expect={"pattern": rf"\p{{L}}{{150}}{n}"}) for n in range(300)],
        "too large to compile together: a plan's may have 10,000 parts",
    ),
    "recursion": _broken(
        {"type": "array", "anyOf": [{"items": {"$ref": "#"}}] * 2}, _DEEP, "breaks `expect`"
    ),
    "error_tree": _broken(
        {"anyOf": [{"items": {"type": "string"}}] * 10}, list(range(100_000)), "does not fit the schema"
    ),
    "error_copies": _broken(
        {"anyOf": [{"type": "null"}] * 1_000}, "x" * 2_000_000, "does not fit the schema"
    ),
    "error_paths": _broken(
        {"additionalProperties": {"anyOf": [{"type": "null"}] * 1_000}},
        {"x" * 2_000_000: 1},
        "breaks `expect`",
    ),
    "backtracking": _broken({"contains": {"pattern": _BACKTRACKS}}, _LINES, _GIVES_UP),
    "backtracking_names": _broken(
        {"patternProperties": {_BACKTRACKS: False}}, dict.fromkeys(_LINES, 1), _GIVES_UP
    ),
    "look_ahead": _broken({"pattern": "(?=.*[xy])a"}, "a" * 200_000, _GIVES_UP),
    "automaton": _broken({"pattern": "a[ab]{2000}[cd]"}, _coins(10_000) * 20, _STEPS),
    "enum": _broken({"items": {"enum": [[n] for n in range(20_000)]}}, [[19_999]] * 20_000, _STEPS),
    "contains": _broken(
        {"allOf": [{"contains": {"const": -n}} for n in range(2_000)]},
        [*range(1, 100_000), *range(0, -2_000, -1)],
        _STEPS,
    ),
    "unique_items": _broken({"uniqueItems": True}, [10**30 + n for n in range(20_000)], _STEPS),
    "multiple_of": _broken({"items": {"allOf": [{"multipleOf": 0.3}] * 500}}, [3 * 10**4000] * 20, _STEPS),
    "typos": _invalid([echo(f"step_{n}", f"${{stpe_{n - 1}}}") for n in range(10_000)], "there is no step"),
    "long_typos": _invalid(
        [echo(f"{'ab' * 60}{n}", f"${{{'ba' * 60}{n}}}") for n in range(2_000)], "there is no step"
    ),
    "one_typo_often": _invalid(
        [echo("a", ["${stpe_1}"] * 100_000), *(echo(f"step_{n}") for n in range(2_000))], "there is no step"
    ),
    "items_times_references": _invalid(
        [echo("a", ["${item}"] * 5_000, for_each=list(range(20_000))), echo("b", "${c}")], "there is no step"
    ),
    "items_times_paths": _invalid(
        [
            echo("a"),
            echo("b", [f"${{item.k{n}}}" for n in range(5_000)], for_each=["${a}"] * 20_000),
            echo("c", "${d}"),
        ],
        "there is no step",
    ),
    "just_affordable": Hostile(
        {
            "steps": [
                echo("a", [*range(2_000)]),
                echo("b", "${a}", for_each=[*range(300)], expect=AFFORDABLE),
                echo("c", after=["b"], expect={"type": "string"}),
            ]
        },
        "contradiction",
        'Step "c"',
    ),
    "multiplied_value": Hostile(
        {"steps": [echo("a", "x" * 10_000), echo("b", "${a}" * 100), echo("c", "${b}" * 10_000)]},
        "too_large",
        "limits.value_bytes",
    ),
}

#: By name, each as plain data.
PLANS = {name: each.plan for name, each in HOSTILE.items()}
