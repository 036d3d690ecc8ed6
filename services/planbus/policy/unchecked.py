"""Arguments that a tool takes unchecked, because part of its schema could not be compiled.

A rule or a grant is written for the values that the schema admits. One that denies `"main"` lets
`["main"]` or `"main "` by, once the `type` or the `pattern` that kept those out has gone. The tool may well
read both as `main`.
"""

from typing import Any

from planbus.common.jsonschema.keywords import applied
from planbus.common.text import preview

#: At the top of a schema: each such argument, with the place of a keyword that was dropped from it.
UNCHECKED = "x-unchecked"
#: In place of an argument's name: the keyword applied to all arguments, or to which ones are allowed.
ALL_ARGUMENTS = "*"

_OF_ANY_ARGUMENT = {"additionalProperties", "patternProperties", "unevaluatedProperties", "const", "enum"}


def unchecked_reason(bound: Any, schema: dict[str, Any], args: dict[str, Any]) -> str | None:
    """Why `bound`, the `args` of a rule or a grant, cannot be trusted for these arguments, or None."""
    if not isinstance(unchecked := schema.get(UNCHECKED), dict):
        return None
    parts = applied([bound], bound)
    bounded = {name for part in parts for name, inner in part.get("properties", {}).items() if inner != {}}
    wide = any(part.get(key, False) is not False for part in parts for key in _OF_ANY_ARGUMENT)
    for name, dropped in unchecked.items():
        if name == ALL_ARGUMENTS or (name in args and (wide or name in bounded)):
            what = "the arguments" if name == ALL_ARGUMENTS else preview(name)
            return (
                f"it bounds {what}, and the tool's schema cannot "
                f'be checked at {dropped}. Give the tool an "inputSchema" in the overrides of its MCP server'
            )
    return None
