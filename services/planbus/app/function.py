"""A function's parameters as a pydantic model, and the place of its context."""

import dataclasses
import inspect
import typing
from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any

import msgspec
import pydantic
import pydantic_core
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from planbus.app.annotations import fixed_keywords, innermost, is_async, resolve
from planbus.app.context import Context, Scope, SyncContext
from planbus.plans.values import check_json
from planbus_schemas.errors import BadInput

_NO_DEFAULT = inspect.Parameter.empty


class _Schemas(GenerateJsonSchema):
    """A default that JSON cannot hold, such as a sentinel or infinity, is left out of the schema."""

    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def encode_default(self, dft: Any) -> Any:
        encoded = super().encode_default(dft)
        if check_json(encoded, nesting=64) or (encoded is None and isinstance(dft, float)):
            raise pydantic_core.PydanticSerializationError("the default is not JSON")
        return encoded


class Function:
    """Raises BadInput with a message that goes on from the tool's name."""

    def __init__(self, fn: Callable[..., Any], name: str, names: dict[str, Any]) -> None:
        self.fn = fn
        self.is_async = is_async(fn)
        self.context: str | None = None
        if inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
            raise BadInput("is a generator. Return a list in place of `yield`.")
        signature, fixed = inspect.signature(fn), fixed_keywords(fn)
        self.returns = resolve(signature.return_annotation, fn, names)
        fields: dict[str, Any] = {}
        self._names: dict[str, str] = {}
        for parameter in signature.parameters.values():
            if parameter.name in fixed:
                continue
            _require_fillable(parameter, fn)
            annotation = resolve(parameter.annotation, fn, names)
            if self._is_context(annotation, parameter.name):
                if self.context:
                    raise BadInput(f'takes two contexts, "{self.context}" and "{parameter.name}". Keep one.')
                self.context = parameter.name
            else:
                # Aliases let a parameter have a name that pydantic reserves, such as `json` or `_id`.
                key = f"p{len(fields)}"
                self._names[key] = parameter.name
                fields[key] = _field(parameter, annotation)
        self.model: type[pydantic.BaseModel] = pydantic.create_model(
            name, __config__=pydantic.ConfigDict(extra="forbid"), **fields
        )
        self.model.model_rebuild(_types_namespace=names)
        self.schema = self.model.model_json_schema(schema_generator=_Schemas)

    @property
    def arguments(self) -> list[str]:
        """The names that a plan gives the parameters: their aliases, where they have any."""
        return list(self.schema["properties"])

    def _is_context(self, annotation: Any, name: str) -> bool:
        options = (annotation, *typing.get_args(annotation))
        wanted, other = (Context, SyncContext) if self.is_async else (SyncContext, Context)
        if any(option is other for option in options):
            raise BadInput(
                f"is {'async' if self.is_async else 'a plain function'}, "
                f'so annotate "{name}" as {wanted.__name__}, not {other.__name__}.'
            )
        return any(option is wanted for option in options)

    def _read(self, args: dict[str, Any]) -> pydantic.BaseModel:
        return self.model.model_validate_json(msgspec.json.encode(args))

    def bind(self, args: dict[str, Any], scope: Scope) -> dict[str, Any]:
        """Keyword arguments for the function. Raises pydantic's ValidationError."""
        values = self._read(args).__dict__
        bound = {name: values[key] for key, name in self._names.items()}
        if self.context:
            bound[self.context] = Context(scope) if self.is_async else SyncContext(scope)
        return bound

    def received(self, args: dict[str, Any]) -> dict[str, Any]:
        """What the function would be given, after defaults, aliases and validators, in the form of `args`."""
        plain: dict[str, Any] = _plain(self._read(args))
        return plain


def _require_fillable(parameter: inspect.Parameter, fn: Callable[..., Any]) -> None:
    name = parameter.name
    if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
        raise BadInput(
            f'has the {parameter.kind.description} parameter "{name}", and a plan passes arguments by name. '
            "Use plain named parameters, and functools.wraps in any decorator."
        )
    if parameter.annotation is not _NO_DEFAULT:
        return
    if name == "ctx":
        wanted = "Context" if is_async(fn) else "SyncContext"
        raise BadInput(f'has a parameter "ctx" with no annotation. For the context, write `ctx: {wanted}`.')
    owner = getattr(innermost(fn), "__qualname__", "").rpartition(".")[0]
    if name == "self" and owner and not owner.endswith("<locals>"):
        raise BadInput("is a method with no instance. Register a bound one: app.tool(instance.method).")


def _field(parameter: inspect.Parameter, annotation: Any) -> tuple[Any, Any]:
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


def _plain(value: Any) -> Any:
    """Not pydantic's own dump: that masks secrets, leaves fields out, and runs serialisers."""
    if isinstance(value, pydantic.RootModel):
        return _plain(value.root)
    if isinstance(value, pydantic.BaseModel):
        fields = type(value).model_fields.items()
        own = {_alias(name, field): value.__dict__.get(name) for name, field in fields}
        return _plain({**(value.model_extra or {}), **own})
    if dataclasses.is_dataclass(value):
        known = getattr(value, "__pydantic_fields__", {})
        names = [field.name for field in dataclasses.fields(value)]
        return {_alias(name, known.get(name)): _plain(getattr(value, name, None)) for name in names}
    if isinstance(value, Mapping):
        return {str(_plain(key)): _plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_plain(part) for part in value]
    if isinstance(value, Enum):
        return _plain(value.value)
    if hasattr(value, "get_secret_value"):
        return _plain(value.get_secret_value())
    return pydantic_core.to_jsonable_python(value, fallback=str, inf_nan_mode="strings")
