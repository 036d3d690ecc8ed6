"""Routes. Requests are validated, and the OpenAPI description is generated, from their annotations."""

import inspect
import re
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypeVar

import msgspec

from planbus.common.text import preview, suggest
from planbus.console.access import Access
from planbus.gateways.callers import Unauthorized
from planbus.plans.secrets import Mask
from planbus_schemas.errors import BadInput, NotGranted, Overloaded, PlanbusError, StaleWrite, Unreachable

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

#: Routes under STABLE keep their meaning in all releases. Those under PAGE change with the page.
STABLE, PAGE = "/api/v1", "/api/page"
#: A parameter with one of these names receives that header.
HEADERS = {
    "last_event_id": "Last-Event-ID",
    "if_match": "If-Match",
    "if_none_match": "If-None-Match",
    "idempotency_key": "Idempotency-Key",
}

#: The bounds that every list shares.
Limit = Annotated[int, msgspec.Meta(ge=1, le=500)]
Position = Annotated[int, msgspec.Meta(ge=0, le=2**53)]


ErrorCode = Literal[
    "bad_input",
    "unauthorized",
    "forbidden",
    "not_found",
    "method_not_allowed",
    "conflict",
    "precondition_failed",
    "too_large",
    "overloaded",
    "internal",
    "unavailable",
]
STATUSES: dict[ErrorCode, int] = dict(
    zip(typing.get_args(ErrorCode), (400, 401, 403, 404, 405, 409, 412, 413, 429, 500, 503), strict=True)
)


class NotFound(PlanbusError):
    pass


class Conflict(PlanbusError):
    """The request is valid, but conflicts with something that happened first."""


class PreconditionFailed(PlanbusError):
    """`version` is the current one, or None if there is none."""

    def __init__(self, message: str, version: int | None) -> None:
        super().__init__(message)
        self.version = version


class TooLarge(PlanbusError):
    pass


class ApiError(msgspec.Struct):
    code: ErrorCode
    message: str


class Refusal(msgspec.Struct):
    """The body of every response whose status is 400 or more."""

    error: ApiError


_CODES: dict[type[PlanbusError], ErrorCode] = {
    BadInput: "bad_input",
    Unauthorized: "unauthorized",
    NotGranted: "forbidden",
    NotFound: "not_found",
    Conflict: "conflict",
    StaleWrite: "conflict",
    PreconditionFailed: "precondition_failed",
    TooLarge: "too_large",
    Overloaded: "overloaded",
    Unreachable: "unavailable",
}


def code_of(error: PlanbusError) -> ErrorCode:
    return next((code for kind, code in _CODES.items() if isinstance(error, kind)), "internal")


class Sent(NamedTuple, Generic[T]):
    """One server-sent event."""

    data: T
    id: int | None = None


class Versioned(NamedTuple, Generic[T]):
    """A response whose `ETag` is a version."""

    document: T
    version: int


def masked(mask: Mask, document: T) -> T:
    """A masked copy as plain data, which later records cannot change. It is a `T` only for encoding."""
    return typing.cast(T, mask.document(msgspec.to_builtins(document)))


class Parameter(NamedTuple):
    name: str
    place: Literal["path", "query", "header"]
    type: Any
    required: bool
    default: Any


@dataclass(frozen=True)
class Route:
    """The function takes the backend, and then its parameters by name.

    One named `body` is the JSON body, and one named `headers` has every header, by its name in lower case.
    One named `run` or `thread` is the id that the caller means, and that run is within the caller's reach.
    """

    method: str
    path: str
    access: Access
    status: int
    function: Callable[..., Any]
    operation_id: str

    @cached_property
    def _hints(self) -> dict[str, Any]:
        return typing.get_type_hints(self.function, include_extras=True)

    @property
    def body(self) -> Any:
        return self._hints.get("body")

    @property
    def streams(self) -> bool:
        return inspect.isasyncgenfunction(self.function)

    @property
    def versioned(self) -> bool:
        return typing.get_origin(self._hints["return"]) is Versioned

    @property
    def result(self) -> Any:
        """The type of the response or, for a stream, of one event's data."""
        result = self._hints["return"]
        if self.streams:
            sent = typing.get_args(typing.get_args(result)[0])[0]
            return typing.get_args(sent)[0]
        if self.versioned:
            return typing.get_args(result)[0]
        return None if result is type(None) else result

    @cached_property
    def parameters(self) -> list[Parameter]:
        in_path = re.findall(r"{(\w+)}", self.path)
        return [
            Parameter(
                name,
                "path" if name in in_path else "header" if name in HEADERS else "query",
                self._hints[name],
                given.default is given.empty,
                given.default,
            )
            for name, given in list(inspect.signature(self.function).parameters.items())[1:]
            if name not in ("body", "headers")
        ]

    def arguments(self, texts: Mapping[str, Mapping[str, str]], body: bytes) -> dict[str, Any]:
        """`texts` are by place, and then by name."""
        known = [each.name for each in self.parameters if each.place == "query"]
        for name in texts["query"].keys() - known:
            hint = suggest(name, known) or f" It takes: {', '.join(known) or 'none'}."
            raise BadInput(f"This route has no parameter {preview(name)}.{hint}")
        arguments: dict[str, Any] = {"headers": texts["header"]} if "headers" in self._hints else {}
        for each in self.parameters:
            name = HEADERS[each.name].lower() if each.place == "header" else each.name
            if (text := texts[each.place].get(name)) is not None:
                arguments[each.name] = _converted(each, text)
            elif each.required:
                raise BadInput(f"Add the parameter `{each.name}` to the query.")
        if self.body:
            arguments["body"] = _decoded(body, self.body)
        return arguments


def _decoded(body: bytes, kind: Any) -> Any:
    if kind is Any:
        fix = 'Send the value as JSON, such as {"paid": true}, 17 or "text" with its quotes.'
        if not body.strip():
            raise BadInput(f"The body is empty. {fix}")
    else:
        fix = f"Send a JSON object. Its fields: {', '.join(kind.__struct_fields__)}."
    try:
        return msgspec.json.decode(body.strip() or b"{}", type=kind)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise BadInput(f"Cannot read the body: {error!s:.300}. {fix}") from None


def _converted(parameter: Parameter, text: str) -> Any:
    try:
        # Lax conversion would read the text "null" as no value.
        if parameter.type in (str, str | None):
            return text
        return msgspec.convert(text, parameter.type, strict=False)
    except msgspec.ValidationError as error:
        raise BadInput(
            f"`{parameter.name}` cannot be {preview(text)}: {error!s:.200}. See {STABLE}/openapi.json."
        ) from None


class Routes(list[Route]):
    def get(self, path: str, access: Access) -> Callable[[F], F]:
        return self._adding("GET", path, access, 200)

    def post(
        self, path: str, access: Access, status: int, operation_id: str | None = None
    ) -> Callable[[F], F]:
        """A function that serves two routes needs an `operation_id` for one of them."""
        return self._adding("POST", path, access, status, operation_id)

    def put(self, path: str, access: Access) -> Callable[[F], F]:
        return self._adding("PUT", path, access, 200)

    def delete(self, path: str, access: Access) -> Callable[[F], F]:
        return self._adding("DELETE", path, access, 204)

    def _adding(
        self, method: str, path: str, access: Access, status: int, name: str | None = None
    ) -> Callable[[F], F]:
        def add(function: F) -> F:
            self.append(Route(method, path, access, status, function, name or function.__name__))
            return function

        return add
