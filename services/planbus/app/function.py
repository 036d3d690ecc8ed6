"""A tool's function: its parameters as a pydantic model, and which of them takes the context."""

import dataclasses
import inspect
import typing
from collections.abc import Callable, Mapping
from enum import Enum
from inspect import Parameter
from typing import Any

import msgspec
import pydantic
import pydantic_core
from pydantic.fields import FieldInfo

from planbus.app import annotations
from planbus.app.context import CallScope, Context, SyncContext
from planbus.common.jsonschema.marks import has_marks
from planbus.common.serialize import coreschema
from planbus.common.serialize.scalars import encode_bytes
from planbus.common.serialize.schema_generator import SchemaGenerator
from planbus.common.threads import with_awaited_result
from planbus_schemas.errors import BadInput

_NO_DEFAULT = Parameter.empty


class Function:
    """Raises BadInput, with a message that is written to follow the tool's name."""

    def __init__(self, fn: Callable[..., Any], name: str, names: dict[str, Any]) -> None:
        self.is_async = annotations.is_async(fn)
        self.context: str | None = None
        if inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
            raise BadInput("is a generator. Return a list in place of `yield`.")
        signature, fixed = inspect.signature(fn), annotations.fixed_keywords(fn)
        self.fn = _by_position(fn, signature) if annotations.wants_positions(fn) else fn
        if not self.is_async:
            self.fn = with_awaited_result(self.fn)
        self._defaults = {each.name: each.default for each in signature.parameters.values()}
        self._required = annotations.required_names(fn)
        self.returns = annotations.resolve(signature.return_annotation, fn, names)
        fields: dict[str, Any] = {}
        self._names: dict[str, str] = {}
        for parameter in signature.parameters.values():
            if parameter.name in fixed:
                continue
            _require_fillable(parameter, fn)
            annotation = annotations.resolve(parameter.annotation, fn, names)
            if kind := self._context_in(annotation, parameter.name, fn):
                if self.context:
                    raise BadInput(f'takes two contexts, "{self.context}" and "{parameter.name}". Keep one.')
                self.context, self._context_kind = parameter.name, kind
            else:
                # Aliases let a parameter have a name that pydantic reserves, such as `json` or `_id`.
                key = f"p{len(fields)}"
                self._names[key] = parameter.name
                fields[key] = _field(parameter, annotation)
        config = pydantic.ConfigDict(extra="forbid")
        self.model: type[pydantic.BaseModel] = pydantic.create_model(name, __config__=config, **fields)
        self.model.model_rebuild(_types_namespace=names)
        self.schema = self.model.model_json_schema(schema_generator=SchemaGenerator)
        self._has_secrets = has_marks(self.schema)
        self._validator = coreschema.validator(self.model.__pydantic_core_schema__)

    @property
    def arguments(self) -> list[str]:
        """The names that a plan gives the parameters: their aliases, where they have any."""
        return list(self.schema["properties"])

    def _context_in(self, annotation: Any, name: str, fn: Callable[..., Any]) -> type | None:
        options = (annotation, *typing.get_args(annotation))
        if not (kind := next((each for each in options if each is Context or each is SyncContext), None)):
            return None
        # A decorator may make an async function of a plain one, or the reverse.
        if (kind is Context) not in (self.is_async, inspect.iscoroutinefunction(annotations.innermost(fn))):
            raise BadInput(
                f"is {'async' if self.is_async else 'a plain function'}, so annotate "
                f'"{name}" as {"Context" if self.is_async else "SyncContext"}, not {kind.__name__}.'
            )
        return Context if kind is Context else SyncContext

    def _read(self, args: dict[str, Any]) -> pydantic.BaseModel:
        model: pydantic.BaseModel = self._validator.validate_json(msgspec.json.encode(args))
        return model

    def bind(self, args: dict[str, Any], scope: CallScope) -> dict[str, Any]:
        """Keyword arguments for the function. Raises pydantic's ValidationError."""
        model = self._read(args)
        if self._has_secrets and scope.work:
            # The call's message lacks the defaults and the validators' output, which may hold secrets too.
            scope.work.mask.learn(self.schema, plain(model))
        values, given = model.__dict__, model.model_fields_set
        # What the plan leaves out stays out, as in a direct call, so that a decorator may supply it.
        bound = {
            name: values[key]
            for key, name in self._names.items()
            if key in given or name in self._required or values[key] is not self._defaults[name]
        }
        if self.context:
            bound[self.context] = self._context_kind(scope)
        return bound

    def with_defaults(self, bound: dict[str, Any]) -> dict[str, Any]:
        return {name: self._defaults[name] for name in self._names.values()} | bound

    def validated_args(self, args: dict[str, Any]) -> dict[str, Any]:
        """What the function would be given, after defaults, aliases and validators, in the form of `args`."""
        data: dict[str, Any] = plain(self._read(args))
        return data


def _by_position(fn: Callable[..., Any], signature: inspect.Signature) -> Callable[..., Any]:
    def call(**arguments: Any) -> Any:
        bound = signature.bind(**arguments)
        if any(signature.parameters[key].kind is not Parameter.KEYWORD_ONLY for key in bound.kwargs):
            # These follow an omitted parameter, and positional arguments cannot skip one.
            bound.apply_defaults()
        return fn(*bound.args, **bound.kwargs)

    return call


def _require_fillable(parameter: Parameter, fn: Callable[..., Any]) -> None:
    name = parameter.name
    if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
        raise BadInput(
            f'has the {parameter.kind.description} parameter "{name}", and a plan passes arguments by name. '
            "Use plain named parameters, and functools.wraps in any decorator."
        )
    if parameter.annotation is not _NO_DEFAULT:
        return
    if name == "ctx":
        wanted = "Context" if annotations.is_async(fn) else "SyncContext"
        raise BadInput(f'has a parameter "ctx" with no annotation. For the context, write `ctx: {wanted}`.')
    owner = getattr(annotations.innermost(fn), "__qualname__", "").rpartition(".")[0]
    if name == "self" and owner and not owner.endswith("<locals>"):
        raise BadInput("is a method with no instance. Register a bound one: app.tool(instance.method).")


def _field(parameter: Parameter, annotation: Any) -> tuple[Any, Any]:
    default = parameter.default
    if isinstance(default, FieldInfo):
        annotation, default = typing.Annotated[annotation, default], _NO_DEFAULT
    alias = _alias(parameter.name, FieldInfo.from_annotation(annotation))
    if default is _NO_DEFAULT:
        return annotation, pydantic.Field(alias=alias)
    return annotation, pydantic.Field(default, alias=alias)


def _alias(name: str, field: FieldInfo | None) -> str:
    """The name under which the argument schema lists a field."""
    alias = field.validation_alias if field else None
    choices = alias.choices if isinstance(alias, pydantic.AliasChoices) else [alias]
    return next((choice for choice in choices if isinstance(choice, str)), name)


def plain(value: Any) -> Any:
    """Not pydantic's own dump: that masks secrets, leaves fields out, and runs serialisers."""
    if isinstance(value, pydantic.RootModel):
        return plain(value.root)
    if isinstance(value, pydantic.BaseModel):
        fields = type(value).model_fields.items()
        own = {_alias(name, field): value.__dict__.get(name) for name, field in fields}
        return plain({**(value.model_extra or {}), **own})
    if dataclasses.is_dataclass(value):
        known = getattr(value, "__pydantic_fields__", {})
        names = [field.name for field in dataclasses.fields(value)]
        return {_alias(name, known.get(name)): plain(getattr(value, name, None)) for name in names}
    if isinstance(value, Mapping):
        return {str(plain(key)): plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [plain(part) for part in value]
    if isinstance(value, Enum):
        return plain(value.value)
    if isinstance(value, bytes):
        return encode_bytes(value)
    if hasattr(value, "get_secret_value"):
        return plain(value.get_secret_value())
    return pydantic_core.to_jsonable_python(value, fallback=str, inf_nan_mode="strings")
