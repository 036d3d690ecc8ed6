"""Routes that write to the world. The body is the value, so a webhook's sender needs only a URL."""

import contextlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from planbus.common.json_values import compact, same
from planbus.common.text import MASK, preview
from planbus.console.access import CLIENT, FACT_WRITER
from planbus.console.api.steering import Name, masking_errors
from planbus.console.api.world import masked_facts
from planbus.console.backend import Backend
from planbus.console.routing import STABLE, Conflict, PreconditionFailed, Routes, Versioned
from planbus.world.keys import checked_key, enforce, storable
from planbus.world.world import annotator
from planbus.world.writer import Author, Draft, write
from planbus_bus.trace import new_trace
from planbus_schemas.errors import BadInput, NotGranted, StaleWrite
from planbus_schemas.facts import Fact

routes = Routes()

_MAX_IDEMPOTENCY_KEY_LENGTH = 255
_CREDENTIALS = ("authorization", "proxy-authorization", "cookie")
# A proxy that compresses responses makes their tags weak, but they still name one version.
_ETAG = re.compile(r'(?:W/)?("?)([1-9][0-9]{0,17})\1')

#: A version, 0 for an absent key, "*" for any version, or None for no condition.
_Condition = int | Literal["*"] | None


class Written(Struct):
    """The version that holds the value. The value is left out, since senders log what they are answered."""

    key: str
    scope: str | None
    version: int
    revision: int


@dataclass(frozen=True)
class _Request:
    key: str
    scope: str | None
    by: str
    condition: _Condition
    idempotency_key: str | None
    value: Any = None
    ttl: float | None = None
    deletes: bool = False


@routes.post(f"{STABLE}/world/fact", FACT_WRITER, 200, "post_fact")
@routes.put(f"{STABLE}/world/fact", FACT_WRITER)
async def put_fact(
    backend: Backend,
    headers: Mapping[str, str],
    body: Any,
    key: str,
    run: str | None = None,
    by: Name | None = None,
    ttl: Annotated[float, Meta(gt=0)] | None = None,
    idempotency_header: str | None = None,
    idempotency_key: str | None = None,
    if_match: str | None = None,
    if_none_match: str | None = None,
) -> Versioned[Written]:
    """Write the body as the value of a shared key, or with `run` of that run's own.

    `If-Match` takes the `ETag` of a read, or `*` if the key must exist. With `If-None-Match: *` it must not.
    A repeat with the same `Idempotency-Key` writes nothing, and gets the first answer. `idempotency_header`
    names a header to use in its place. Only the operator's token may state a `by`.
    """
    if (idempotency_header or "").lower() in _CREDENTIALS:
        raise BadInput("`idempotency_header` is stored with the fact, so it cannot name a credential.")
    if (
        idempotency_header is not None
        and (idempotency_key := headers.get(idempotency_header.lower())) is None
    ):
        raise BadInput(f"`idempotency_header` names {preview(idempotency_header)}, which was not sent.")
    condition, value = _condition(if_match, if_none_match), storable(checked_key(key), "value", body)
    [fact] = await _apply(
        backend,
        _Request(key, run, backend.caller.signer(by), condition, _checked(idempotency_key), value, ttl),
    )
    return Versioned(Written(key, run, fact.version, fact.revision), fact.version)


@routes.delete(f"{STABLE}/world/fact", CLIENT)
async def delete_fact(
    backend: Backend,
    key: str,
    run: str | None = None,
    by: Name | None = None,
    idempotency_key: str | None = None,
    if_match: str | None = None,
    if_none_match: str | None = None,
) -> None:
    """Delete a fact.

    Its history stays, and an absent key is no error. The headers are those of a write.
    """
    condition = _condition(if_match, if_none_match)
    await _apply(
        backend,
        _Request(
            checked_key(key),
            run,
            backend.caller.signer(by),
            condition,
            _checked(idempotency_key),
            deletes=True,
        ),
    )


def _condition(if_match: str | None, if_none_match: str | None) -> _Condition:
    """A condition that cannot be read is refused, since ignoring it would overwrite another's write."""
    if if_none_match is not None:
        if if_none_match != "*" or if_match is not None:
            raise BadInput(
                "`If-None-Match` takes only `*`, for a key that must be absent, and no `If-Match`."
            )
        return 0
    if if_match is None:
        return None
    if if_match == "*":
        return "*"
    if not (found := _ETAG.fullmatch(if_match)):
        raise BadInput(
            f'`If-Match` cannot be {preview(if_match)}. Send the one `ETag` that you read, such as "3", '
            "or `If-None-Match: *` to create the key."
        )
    return int(found[2])


def _checked(idempotency_key: str | None) -> str | None:
    if idempotency_key is not None and not 0 < len(idempotency_key) <= _MAX_IDEMPOTENCY_KEY_LENGTH:
        raise BadInput(
            f"{preview(idempotency_key)} cannot be an idempotency key: "
            f"use text of 1 to {_MAX_IDEMPOTENCY_KEY_LENGTH} characters."
        )
    return idempotency_key


async def _apply(backend: Backend, request: _Request) -> list[Fact]:
    """The version that has the request's value or deletion. Empty if there was nothing to delete."""
    store, key, scope = backend.bus.facts, request.key, request.scope
    backend.caller.require_key(key, scope, writing=True)
    # Checked first, so that a read-only console also refuses a request that happens to change nothing.
    try:
        await store.require_write_access(scope, key)
    except NotGranted as error:
        raise NotGranted(f"This console may not write to the world. {error}") from None
    ended = scope is not None and await _has_ended(backend, scope)
    await _refuse_masked_value(backend, request)
    origin = {"via": "http", "idempotency_key": request.idempotency_key}
    annotate = annotator(key, {name: text for name, text in origin.items() if text}, None, request.ttl)
    unchanged: list[Fact] = []

    # The writer does not call this for a repeat, so that gets its first answer whatever has happened since.
    def edit(draft: Draft) -> bool:
        if _changes_nothing(request, draft):
            unchanged.extend(filter(None, [draft.current]))
            return False
        if ended:
            raise Conflict(f'Run "{scope}" has ended, and its keys stay as they are. Nothing was written.')
        _check_condition(request.condition, draft)
        draft.fact.value, draft.fact.deleted = request.value, request.deletes
        return annotate(draft.fact) and not (request.deletes and draft.current is None)

    author = Author(request.by, lambda: new_trace()[0])
    async with contextlib.nullcontext() if scope is None else masking_errors(backend, scope):
        facts = await write(
            store, author, scope, "http", [key], edit, idempotency_key=request.idempotency_key
        )
    # Compared afterwards, since two requests with one key may reach two replicas at the same moment.
    if request.idempotency_key is not None and not _is_result_of(request, facts):
        raise Conflict(
            f"The idempotency key {preview(request.idempotency_key)} was used for another write to "
            f"{preview(key)}. Nothing was written. Give each write a key of its own."
        )
    return facts or unchanged


async def _has_ended(backend: Backend, run_id: str) -> bool:
    """Raises NotFound if there is no such run, or it was deleted. One that is at work is not replayed."""
    client = await backend.find_run(run_id)
    head = (await backend.bus.log.heads([run_id])).get(run_id)
    if head is None or not (head.ended or head.deleted):
        return False
    async with backend.open_run(client):
        return True


async def _refuse_masked_value(backend: Backend, request: _Request) -> None:
    """Whoever reads a fact, edits it and writes it back would replace its secrets with their mask."""
    if not request.condition or MASK not in compact(request.value):
        return
    fact = await backend.bus.facts.get(request.scope, request.key)
    if fact and fact.version == request.condition:
        [shown] = await masked_facts(backend, [fact])
        if not same(msgspec.convert(shown, Fact).value, fact.value):
            raise BadInput(
                f"The value has {MASK}, and version {fact.version} has a secret that was shown so. "
                "Put the secret in its place, or use the client, which reads it."
            )


def _changes_nothing(request: _Request, draft: Draft) -> bool:
    """Without an idempotency key, a repeat can only be told by the fact that it left.

    Not so for a conditional write: of two that add 1 to the same version, the second must fail.
    """
    if request.idempotency_key is not None or request.condition is not None:
        return False
    if (current := draft.current) is None or request.deletes:
        return current is None and request.deletes
    enforce(draft.declared, request.key, request.value)
    # Writing an expiring fact again renews it, and writing a disputed one ends the dispute.
    expires = any(
        ttl is not None for ttl in (current.expires_at, request.ttl, *(d.ttl for d in draft.declared))
    )
    return (
        current.author == request.by
        and same(current.value, request.value)
        and not (expires or current.beliefs)
    )


def _check_condition(condition: _Condition, draft: Draft) -> None:
    if condition != "*":
        try:
            draft.expect(condition)
        except StaleWrite as error:
            raise PreconditionFailed(str(error), draft.current.version if draft.current else None) from None
    elif draft.current is None:
        key = preview(draft.fact.key)
        raise PreconditionFailed(f"Cannot write {key}: you expected it to exist, and it is absent.", None)


def _is_result_of(request: _Request, facts: list[Fact]) -> bool:
    if not facts or facts[0].deleted:
        return request.deletes
    return not request.deletes and same(facts[0].value, request.value)
