"""A description of a deployment's users, and the files that `planbus accounts` makes of it."""

import copy
import itertools
import os
import re
from pathlib import Path
from typing import Annotated, Any

import pydantic

from planbus.common.config import StrictModel, parse_strict
from planbus.common.documents import read_document
from planbus.hosting.app import App, definition_of
from planbus.hosting.loading import load_app, specs_of
from planbus.policy.files import load_grant
from planbus_bus.access.accounts import render
from planbus_bus.access.login import Key
from planbus_bus.access.rights import overlaps
from planbus_bus.access.roles import TRUSTED, Role, User, WorldAccess
from planbus_bus.subjects import Subjects, checked_subject
from planbus_schemas.errors import BadInput
from planbus_schemas.names import checked
from planbus_schemas.tools import CHECK, FILL, PLANNER, RULE, pool_of

CONFIGURATION = "accounts.conf"
_NAME = re.compile(r"[a-z0-9][a-z0-9-]{0,47}")
_SERVING: set[Role] = {"executor", "planner"}
_ROLES_BY_KEY: dict[str, set[Role]] = {
    **dict.fromkeys(("app", "to"), _SERVING),
    **{key: {"executor"} for key in ("mcp", "grant", "tools")},
    "triggers": {"planner"},
    "subjects": {"publisher"},
}


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


_OneOrMore = pydantic.BeforeValidator(_as_list)


class Member(StrictModel):
    role: Annotated[list[Role], _OneOrMore, pydantic.Field(min_length=1)]
    app: str | None = None
    to: str | None = None
    mcp: Annotated[list[str], _OneOrMore] = pydantic.Field(default_factory=list)
    grant: str | None = None
    tools: Annotated[list[str], _OneOrMore] = pydantic.Field(default_factory=list)
    world: WorldAccess | None = None
    triggers: bool | None = None
    subjects: Annotated[list[str], _OneOrMore] = pydantic.Field(default_factory=list)


class Description(StrictModel):
    users: Annotated[dict[str, Member], pydantic.Field(min_length=1)]


async def read_users(path: Path) -> list[User]:
    """Imports each app, and starts each MCP server to ask for its tools."""
    described = parse_strict(Description, read_document(path, "description of users"), str(path))
    users, apps = [], {}
    for name, member in described.users.items():
        try:
            user, apps[name] = await _user(name, member, path.parent)
        except BadInput as error:
            raise BadInput(f"{path}, user {name!r:.100}: {error}") from None
        users.append(user)
    served: dict[str, str] = {}
    for user in users:
        for pool in user.pools:
            # Executors of one pool ask each other about their calls, which they can do only in one account.
            if ":@" not in pool and served.setdefault(pool, user.name) != user.name:
                raise BadInput(
                    f'{path}: both "{served[pool]}" and "{user.name}" serve {pool}. Give it to one of them: '
                    "any number of processes may share a user."
                )
    pools = {pool for user in users for pool in user.pools}
    for name, app in apps.items():
        if app and definition_of(app).checks and f"{app.name}:{CHECK}" not in pools:
            raise BadInput(
                f'{path}: the app of "{name}" has checks, which read whole runs, as no executor may. '
                "Add a user with the role planner and that app."
            )
    _check_triggers(path, users, apps)
    return users


def _check_triggers(path: Path, users: list[User], apps: dict[str, App | None]) -> None:
    declaring: dict[str, str] = {}
    for user in users:
        # Services tell each other which declarations are alive, which they can do only in one account.
        if user.triggers and declaring.setdefault(user.triggers, user.name) != user.name:
            raise BadInput(
                f'{path}: both "{declaring[user.triggers]}" and "{user.name}" declare the triggers of '
                f'"{user.triggers}". Give one of them `triggers: false`, or let them share a user.'
            )
    for name, app in apps.items():
        if app and definition_of(app).triggers and app.name not in declaring:
            raise BadInput(
                f'{path}: the app of "{name}" has triggers, which start runs, as no executor may. '
                "Add a user with the role planner and that app."
            )


def _subjects(member: Member) -> tuple[str, ...]:
    subjects = sorted({checked_subject(each) for each in member.subjects})
    if "publisher" in member.role and not subjects:
        raise BadInput("a publisher needs `subjects`: those of the triggers that it may fire.")
    for first, second in itertools.combinations(subjects, 2):
        if overlaps(first, second):
            raise BadInput(f'the subjects "{first}" and "{second}" overlap. Keep one that includes both.')
    return tuple(subjects)


async def _user(name: str, member: Member, folder: Path) -> tuple[User, App | None]:
    roles = set(member.role)
    if not _NAME.fullmatch(name):
        raise BadInput("a name is 1 to 48 lower-case letters, digits or '-', since it also names a file.")
    for key, allowed in _ROLES_BY_KEY.items():
        if key in member.model_fields_set and not roles & allowed:
            raise BadInput(f"`{key}` is for the role {' or '.join(sorted(allowed))}. Leave it out.")
    if roles & _SERVING and roles - _SERVING and not roles & TRUSTED:
        raise BadInput("a planner or an executor must not submit, approve or watch runs. Make two users.")
    if member.world and roles & TRUSTED:
        raise BadInput("`world` cannot restrict a router, an agent or an admin. Leave it out.")
    if not roles & _SERVING:
        return User(name, tuple(sorted(roles)), world=member.world, subjects=_subjects(member)), None
    app = App(member.to or "default") if member.app is None else load_app(_resolve_app(folder, member.app))
    if member.to not in (None, app.name):
        raise BadInput(f'{member.app} names its app "{app.name}" itself. Leave out `to`.')
    pools = await _tools(app, member, folder) if "executor" in roles else set()
    if "planner" in roles:
        pools |= {f"{app.name}:{each}" for each in (PLANNER, CHECK, RULE, FILL)}
    declares = tuple(sorted(each.pattern for each in definition_of(app).declarations.values()))
    has_triggers = bool(definition_of(app).triggers) if member.triggers is None else member.triggers
    triggers = app.name if has_triggers and "planner" in roles else None
    pooled = tuple(sorted(pools))
    return User(name, tuple(sorted(roles)), pooled, declares, member.world, triggers, _subjects(member)), app


def _resolve_app(folder: Path, app: str) -> str:
    """Resolves a file against the description's folder. A module's name is left as it is."""
    return str(folder / app) if re.search(r"\.py(:\w+)?$|/", app) else app


async def _tools(app: App, member: Member, folder: Path) -> set[str]:
    grant = None if member.grant is None else load_grant(folder / member.grant)
    # Users may share an app, which is imported once, and add servers of their own.
    app = copy.copy(app)
    for file in member.mcp:
        app.mcp(folder / file)
    specs = await specs_of(definition_of(app))
    pools = {spec.pool for spec in specs if grant is None or grant.covers(spec)}
    if member.tools:
        named = {pool_of(app.name, each) for each in member.tools}
        for app_name, _, tool in (pool.partition(":") for pool in sorted(named)):
            checked("app name", app_name)
            checked("tool name", tool)
        if (member.app or member.mcp) and (unknown := sorted(named - pools)):
            raise BadInput(f"its files serve no {unknown[0]}. They serve: {', '.join(sorted(pools)):.500}.")
        return named
    if not pools:
        raise BadInput("it has no tool to serve. Give `app` or `mcp` with some, or name them in `tools`.")
    return pools


def parse_size(text: str) -> int:
    if not (match := re.fullmatch(r"([1-9][0-9]{0,5})([MGT])i", text)):
        raise BadInput(f"{text!r:.100} is not a size. Give a whole number of Mi, Gi or Ti, such as 20Gi.")
    return int(match[1]) << 10 * (2 + "MGT".index(match[2]))


def write_accounts(users: list[User], subjects: Subjects, out: Path, storage: int | None) -> set[str]:
    """Returns the names of the users whose keys are new. An existing key is never replaced."""
    try:
        out.mkdir(mode=0o700, parents=True, exist_ok=True)
        keys = {user: _read_key(key_file(out, user)) for user in users}
        fresh = {user.name for user, key in keys.items() if key is None}
        public = {user: (key or _new_key(key_file(out, user))).public for user, key in keys.items()}
        if len(set(public.values())) < len(public):
            raise BadInput(f"Two users in {out} have the same key. Delete the copy, to have a new one made.")
        # Replaced atomically, since a server may reload it at any moment.
        draft = out / f".{CONFIGURATION}.new"
        draft.write_text(render(subjects, public, storage), encoding="utf-8")
        draft.replace(out / CONFIGURATION)
    except OSError as error:
        raise BadInput(f"Cannot use {error.filename}: {error.strerror}. Choose another --out.") from None
    return fresh


def key_file(out: Path, user: User) -> Path:
    return out / f"{user.name}.nk"


def _read_key(path: Path) -> Key | None:
    if not path.exists():
        return None
    if not (key := Key.find_in(path.read_bytes())):
        raise BadInput(f"{path} holds no complete key. Restore it, or delete it to give that user a new one.")
    return key


def _new_key(path: Path) -> Key:
    key = Key.new()
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(key.seed + b"\n")
    return key
