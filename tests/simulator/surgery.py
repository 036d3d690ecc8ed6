"""Takes a rule out of the running product, by an edit of its source that never reaches the disk."""

import builtins
import dis
import importlib
import inspect
import types
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

_FIX = "Say in tests/simulator/mutants/ how its rule is removed from the code as it is now."


class Stale(Exception):
    pass


class Edit(NamedTuple):
    """`old` must occur once in the module, within one line."""

    module: str
    old: str
    new: str | None = None
    #: Lines to put above that line, at its indentation.
    before: tuple[str, ...] = ()

    def made(self, source):
        if (count := source.count(self.old)) != 1:
            raise Stale(f"{self.module} has {self.old!r} {count} times, not once. {_FIX}")
        start = source.rfind("\n", 0, source.index(self.old)) + 1
        rest = source[start:]
        indent = rest[: len(rest) - len(rest.lstrip(" "))]
        rest = rest if self.new is None else rest.replace(self.old, self.new)
        return source[:start] + "".join(f"{indent}{line}\n" for line in self.before) + rest


class Mutant(NamedTuple):
    rule: str
    edits: list
    #: Any change of the product changes what each seed does, so this theme's seeds are tried in turn.
    theme: str
    #: The checks that are to catch it.
    breaks: tuple = ()
    #: Why the removal breaks nothing, where another rule covers this one.
    covered: str = ""


def instead(module, old, new):
    return Edit(module, old, new)


def before(module, old, *lines):
    return Edit(module, old, before=lines)


def _codes(code):
    for each in code.co_consts:
        if isinstance(each, types.CodeType):
            yield each
            yield from _codes(each)


def _functions(holder, path):
    for value in list(vars(holder).values()):
        if isinstance(value, type) and value.__qualname__ == value.__name__ and holder is not value:
            if inspect.ismodule(holder):
                yield from _functions(value, path)
        elif callable(value := getattr(value, "fget", value)):
            function = inspect.unwrap(value)
            if isinstance(function, types.FunctionType) and function.__code__.co_filename == path:
                yield function


def _by_name(source, module):
    try:
        return {code.co_qualname: code for code in _codes(compile(source, module.__file__, "exec"))}
    except SyntaxError as error:
        raise Stale(f"With its edit, {module.__name__} no longer compiles: {error}. {_FIX}") from None


def _check_names(code, module):
    """A mutant that merely crashes would say nothing about its rule."""
    for each in (code, *_codes(code)):
        used = {step.argval for step in dis.get_instructions(each) if step.opname == "LOAD_GLOBAL"}
        if unknown := used - vars(module).keys() - vars(builtins).keys():
            raise Stale(f"The edit of {module.__name__} uses {sorted(unknown)}, which it lacks. {_FIX}")


def compiled(edits):
    """Each live function that the edits change, with its new code."""
    changed = []
    for name in dict.fromkeys(edit.module for edit in edits):
        module = importlib.import_module(name)
        source = original = inspect.getsource(module)
        for edit in edits:
            source = edit.made(source) if edit.module == name else source
        old, new = _by_name(original, module), _by_name(source, module)
        count = len(changed)
        for function in _functions(module, module.__file__):
            if (code := new[function.__code__.co_qualname]) != old[code.co_qualname]:
                _check_names(code, module)
                changed.append((function, code))
        if len(changed) == count:
            raise Stale(f"The edit of {name} changes none of its functions. {_FIX}")
    return changed


@contextmanager
def edited(edits):
    """Functions keep their identity, so the edit reaches whoever has already imported one."""
    with ExitStack() as stack:
        for function, code in compiled(edits):
            stack.callback(setattr, function, "__code__", function.__code__)
            function.__code__ = code
        yield
