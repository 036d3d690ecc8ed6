"""The OpenAPI description, made from the routes' own annotations."""

import inspect
from functools import cache
from importlib.metadata import version
from typing import Any

import msgspec

from planbus.console.access import READER
from planbus.console.api import (
    agents,
    bulk,
    chat,
    forks,
    operations,
    policies,
    questions,
    responses,
    runs,
    steering,
    steps,
    submissions,
    threads,
    timeline,
    triggers,
    usage,
    world,
    writes,
)
from planbus.console.backend import Backend
from planbus.console.routing import HEADERS, PAGE, STABLE, Parameter, Refusal, Route, Routes

ROUTES = Routes(
    route
    for module in (
        runs,
        steering,
        forks,
        threads,
        questions,
        responses,
        bulk,
        world,
        writes,
        operations,
        triggers,
        usage,
        agents,
        chat,
        policies,
        steps,
        submissions,
        timeline,
    )
    for route in module.routes
)
_ETAG = {
    "ETag": {"description": "The fact's version in quotes, if it has one.", "schema": {"type": "string"}}
}


@ROUTES.get(f"{STABLE}/openapi.json", READER)
async def get_openapi(_: Backend) -> dict[str, Any]:
    """This description."""
    return description()


@cache
def description() -> dict[str, Any]:
    types = [Refusal]
    for route in ROUTES:
        types += filter(None, [route.body, route.result, *(each.type for each in route.parameters)])
    made, components = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    schemas = dict(zip(types, made, strict=True))
    paths: dict[str, dict[str, Any]] = {}
    for route in ROUTES:
        paths.setdefault(route.path, {})[route.method.lower()] = _operation(route, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "planbus", "version": version("planbus")},
        "tags": [
            {"name": "v1", "description": "Stable. Responses may gain fields."},
            {"name": "page", "description": "What the console's page draws. Any release may change these."},
        ],
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
            "schemas": components,
        },
    }


def _operation(route: Route, schemas: dict[Any, Any]) -> dict[str, Any]:
    def content(kind: Any, media: str = "application/json") -> dict[str, Any]:
        return {"content": {media: {"schema": schemas[kind]}}}

    summary, _, rest = (inspect.getdoc(route.function) or "").partition("\n\n")
    success: dict[str, Any] = {"description": "Done."}
    if route.streams:
        success = {"description": "Server-sent events. The schema is of each one's `data`."}
        success |= content(route.result, "text/event-stream")
    elif route.result:
        success |= content(route.result)
    if route.versioned:
        success["headers"] = _ETAG
    answers = {str(route.status): success, "default": {"description": "Refused.", **content(Refusal)}}
    if any(each.name == "if_match" for each in route.parameters):
        answers["412"] = {"description": "The condition is false.", "headers": _ETAG, **content(Refusal)}
    operation = {
        "operationId": route.operation_id,
        "tags": ["page" if route.path.startswith(PAGE) else "v1"],
        "summary": summary,
        "description": rest,
        "security": [{"token": [role]} for role in route.access.roles],
        "parameters": [_parameter(each, schemas[each.type]) for each in route.parameters],
        "requestBody": route.body and content(route.body) | ({"required": True} if route.body is Any else {}),
        "responses": answers,
    }
    return {name: value for name, value in operation.items() if value}


def _parameter(parameter: Parameter, schema: dict[str, Any]) -> dict[str, Any]:
    # A parameter is left out, never null.
    if options := [each for each in schema.get("anyOf", ()) if each != {"type": "null"}]:
        schema = options[0]
    if not parameter.required and parameter.default is not None:
        schema = {**schema, "default": parameter.default}
    name = HEADERS[parameter.name] if parameter.place == "header" else parameter.name
    return {"name": name, "in": parameter.place, "required": parameter.required, "schema": schema}
