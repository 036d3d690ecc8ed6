"""Flag groups: a command's parameter that is a dataclass stands for a flag for each of its fields."""

import inspect
from collections.abc import Callable
from dataclasses import is_dataclass
from functools import wraps
from typing import Annotated, Any, cast, get_args, get_origin

import typer
from typer.models import CommandFunctionType


class Without(tuple[str, ...]):
    """In `Annotated[Group, Without([...])]`, the fields that get no flag, and so keep their defaults."""


class Commands(typer.Typer):
    def __init__(self) -> None:
        super().__init__(rich_markup_mode=None)

    def command(self, *args: Any, **kwargs: Any) -> Callable[[CommandFunctionType], CommandFunctionType]:
        register = super().command(*args, **kwargs)
        return lambda function: register(_flattened(function))


def _flattened(function: CommandFunctionType) -> CommandFunctionType:
    flags: dict[str, inspect.Parameter] = {}
    call = _collect(function, flags, ())

    @wraps(function)
    def command(**values: Any) -> Any:
        return call(values)

    # Typer reads both of these.
    command.__dict__["__signature__"] = inspect.Signature(list(flags.values()))
    command.__annotations__ = {name: flag.annotation for name, flag in flags.items()}
    return cast(CommandFunctionType, command)


def _collect(
    target: Callable[..., Any], flags: dict[str, inspect.Parameter], without: tuple[str, ...]
) -> Callable[[dict[str, Any]], Any]:
    """Add the parameters of `target` to `flags`, and return a function that calls it with their values."""
    names, groups = [], {}
    for name, parameter in inspect.signature(target).parameters.items():
        hint = parameter.annotation
        kind, *notes = get_args(hint) if get_origin(hint) is Annotated else [hint]
        if isinstance(kind, type) and is_dataclass(kind):
            groups[name] = _collect(kind, flags, sum(notes, without))
        elif name not in without:
            names.append(name)
            flags[name] = parameter.replace(kind=parameter.KEYWORD_ONLY)
    return lambda values: target(
        **{name: values[name] for name in names}, **{name: build(values) for name, build in groups.items()}
    )
