"""Discriminated unions. The library reads the tag of an object, and tries no alternative that has another.

It does so only for some unions. This must find no others, as skipped alternatives count as costing nothing.
"""

from functools import cache

from planbus.common.jsonschema.subschemas import Graph, Subschema

_MIN_ALTERNATIVES = 3


def tags_in(graph: Graph) -> dict[Subschema, tuple[str, str]]:
    """The name and the value of the tag of each alternative of such a union."""
    nodes = graph.nodes.values()
    # To learn what is unevaluated it tries every alternative, and draft 4 has no `const`.
    if any(node.repeats > 1 or "draft-04" in str(node.keywords.get("$schema")) for node in nodes):
        return {}
    first_choice, tags = cache(_first_choice), dict[Subschema, tuple[str, str]]()
    for node, key in ((node, key) for node in nodes for key in ("anyOf", "oneOf") if key in node.keywords):
        found = {
            each: choice
            for each in node.same
            if each.path[len(node.path)] == key
            and (choice := first_choice(each.targets[0] if len(each.targets) == 1 else each))
        }
        tagged = {each: (name, tag) for each, (name, tag) in found.items() if tag is not None}
        if len(tagged) == len(found) >= _MIN_ALTERNATIVES and len({name for name, _ in tagged.values()}) == 1:
            tags |= tagged
    return tags


def _first_choice(model: Subschema) -> tuple[str, str | None] | None:
    """The first field, by name, that may have listed values, with its text if it has just one."""
    fields = {name: each for name, each in model.members if isinstance(name, str) and _may_list(each)}
    if not fields:
        return None
    field = fields[name := min(fields)]
    tag = field.keywords.get("const")
    return name, tag if isinstance(tag, str) and not (field.targets or model.targets) else None


def _may_list(field: Subschema) -> bool:
    return any(each.targets for each in field.targets) or any(
        "const" in each.keywords or "enum" in each.keywords for each in (field, *field.targets)
    )
