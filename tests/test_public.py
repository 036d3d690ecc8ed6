"""Public names are kept for good, so public.txt lists them, and what can be reached from them.

To add one on purpose: python tests/test_public.py > tests/public.txt
"""

import ast
import enum
import inspect
import textwrap
import typing
from pathlib import Path

import msgspec
import pydantic

import planbus
import planbus.evals
import planbus.testing

# Users are handed these, and never call their constructors.
HANDED_OUT = {
    *("Client", "RunHandle", "World", "SyncWorld", "Subscription", "Response", "Context", "SyncContext"),
    *("Simulation", "RecordingContext", "RecordingSyncContext"),
}


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("planbus")


def parameters(function):
    signature = inspect.signature(function)
    bare = [
        each.replace(annotation=each.empty, default=each.empty if each.default is each.empty else ...)
        for each in signature.parameters.values()
        if each.name != "self"
    ]
    return str(inspect.Signature(bare)).replace("=Ellipsis", "=")


def classes_in(hint):
    origin = typing.get_origin(hint) or hint
    if isinstance(origin, type) and is_ours(origin):
        yield origin
    for part in hint if isinstance(hint, list) else typing.get_args(hint):
        yield from classes_in(part)


def returned_by(function):
    return typing.get_type_hints(function).get("return")


def attributes(cls):
    """By name: the parameters of a method, and the type of what the attribute gives."""
    found = {}
    for base in filter(is_ours, reversed(cls.__mro__)):
        for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(base)))):
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                found |= {node.attr: ("", None)} if ast.unparse(node.value) == "self" else {}
        for name, member in vars(base).items():
            if name.startswith("_") and name != "__call__":
                continue
            if inspect.isfunction(member):
                found[name] = parameters(member), returned_by(member)
            else:
                found[name] = "", returned_by(member.fget) if isinstance(member, property) else None
    if issubclass(cls, pydantic.BaseModel):
        found = {name: each for name, each in found.items() if not name.startswith("model_")}
        found |= {name: ("", field.annotation) for name, field in cls.model_fields.items()}
    else:
        found |= {name: ("", hint) for name, hint in typing.get_type_hints(cls).items()}
    return {name: each for name, each in sorted(found.items()) if name[0] != "_" or name == "__call__"}


def heading(name, cls):
    if issubclass(cls, BaseException):
        name += f" < {', '.join(base.__name__ for base in cls.__bases__)}"
    own = issubclass(cls, msgspec.Struct) or inspect.isfunction(cls.__init__)
    if own and cls.__name__ not in HANDED_OUT and not issubclass(cls, enum.Enum | pydantic.BaseModel):
        name += f" {parameters(cls)}"
    return name


def surface():
    exported = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in (planbus, planbus.testing, planbus.evals)
        for name in module.__all__
    }
    lines, waiting = [], list(exported.items())
    seen = set(exported.values())
    for name, thing in waiting:
        hints = []
        if isinstance(thing, type):
            members = attributes(thing)
            lines.append(heading(name, thing) if name in exported else name)
            lines += [f"    {member}{takes}" for member, (takes, _) in members.items()]
            hints = [hint for _, hint in members.values()]
        elif inspect.isfunction(thing):
            lines.append(name + parameters(thing))
            hints = [returned_by(thing)]
        else:
            lines.append(f"{name} = {' | '.join(each.__name__ for each in typing.get_args(thing))}")
        for cls in classes_in(hints):
            if cls not in seen:
                seen.add(cls)
                waiting.append((f"(not exported) {cls.__name__}", cls))
    return lines


def test_the_public_surface_is_as_pinned():
    assert surface() == Path(__file__).with_name("public.txt").read_text().splitlines()


if __name__ == "__main__":
    print("\n".join(surface()))
