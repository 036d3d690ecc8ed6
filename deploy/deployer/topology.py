"""Which processes an app's folder describes. Every target runs these same ones."""

import contextlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import pydantic
import typer

from planbus.admin.accounts import Description, Member, read_users
from planbus.cli.commands import cli
from planbus.common.config import StrictModel, parse_strict
from planbus.common.documents import read_document
from planbus.common.threads import run_loop
from planbus.policy.files import load_policy
from planbus_bus.access.roles import User
from planbus_bus.subjects import Subjects
from planbus_schemas.errors import BadInput

SUBJECTS = Subjects("default")
#: The user of this name serves the web console.
CONSOLE = "console"
_SERVICE_ROLES = {"router", "planner", "executor"}
_RESERVED_NAMES = re.compile(r"jaeger|nats(-.*)?|.*-|[0-9].*")
# These would take a process away from what its key, its probes or its scaler expect.
_RESERVED_FLAGS = (
    "--app",
    "--mcp",
    "--grant",
    "--to",
    "--concurrency",
    "--nats",
    "--namespace",
    "--health",
    "--listen",
)
Count = Annotated[int, pydantic.Field(ge=1, le=100_000)]


class Settings(StrictModel):
    flags: list[str] = pydantic.Field(default_factory=list)
    replicas: Annotated[int, pydantic.Field(ge=0, le=1000)] | None = None
    max_replicas: Count = 8
    concurrency: Count = 32
    cooldown: Count = 300
    # Past a tool's default timeout.
    grace: Count = 310


class _Services(StrictModel):
    services: dict[str, Settings]


@dataclass(frozen=True)
class Service:
    name: str
    #: For `planbus`, in the app's folder.
    args: list[str]
    replicas: int
    settings: Settings
    #: The pools whose backlog scales it.
    pools: tuple[str, ...]

    def command(self, console_at: str = "0.0.0.0:8420") -> list[str]:
        return [*self.args, "--listen", console_at] if self.name == CONSOLE else self.args


@dataclass(frozen=True)
class Topology:
    folder: Path
    users: list[User]
    services: list[Service]
    warnings: list[str]


def read_topology(folder: Path) -> Topology:
    folder = folder.expanduser().resolve()
    path, extra = folder / "users.yaml", folder / "services.yaml"
    members = parse_strict(Description, read_document(path, "description of users"), str(path)).users
    chosen = {}
    if extra.exists():
        chosen = parse_strict(_Services, read_document(extra, "description of services"), str(extra)).services
    if unknown := sorted(chosen.keys() - members.keys()):
        raise BadInput(f"{extra}: {path.name} has no user {unknown[0]!r:.100}. It has: {', '.join(members)}.")
    with contextlib.chdir(folder):
        users, services = run_loop(read_users(path)), []
    for user in users:
        member = members[user.name]
        if "router" in user.roles or member.app or member.mcp or user.name in (CONSOLE, *chosen):
            try:
                services.append(_service(folder, user, member, chosen.get(user.name, Settings())))
            except BadInput as error:
                raise BadInput(f'{folder}, user "{user.name}": {error}') from None
    if not (routers := [each for each in services if each.args[0] == "router"]):
        raise BadInput(f"{path} has no router. Add `router: {{role: router}}`.")
    return Topology(folder, users, services, _warnings(folder, routers[0], services))


def _service(folder: Path, user: User, member: Member, settings: Settings) -> Service:
    roles = {role for role in _SERVICE_ROLES if role in user.roles} | ({CONSOLE} & {user.name})
    if len(roles) != 1:
        raise BadInput("a service is one router, planner, executor or console. Give each its own user.")
    if _RESERVED_NAMES.fullmatch(user.name):
        raise BadInput("that cannot name a service. Start and end with a letter, and avoid nats and jaeger.")
    if member.tools:
        raise BadInput("an executor serves all that its grant covers. Replace `tools` with a `grant`.")
    if reserved := [flag for flag in settings.flags if flag.partition("=")[0] in _RESERVED_FLAGS]:
        raise BadInput(f"{reserved[0]:.100} follows from the other settings. Leave it out of `flags`.")
    [role] = roles
    if role != "executor" and (unused := settings.model_fields_set & {"max_replicas", "cooldown"}):
        raise BadInput(f"only executors scale by themselves. Leave out `{min(unused)}`, and set `replicas`.")
    args = [role]
    for flag, file in (
        ("--app", member.app),
        *(("--mcp", each) for each in member.mcp),
        ("--grant", member.grant),
    ):
        args += [flag, _inside(folder, file)] if file else []
    args += ["--to", member.to] if member.to else []
    if role == "executor" or "concurrency" in settings.model_fields_set:
        args += ["--concurrency", str(settings.concurrency)]
    flags_of(args := args + settings.flags)
    replicas = settings.replicas
    if replicas is None:
        replicas = {"router": 2, "executor": 0}.get(role, 1)
    if role == CONSOLE and replicas > 1:
        raise BadInput("the console has one port, and so one process. Leave out `replicas`.")
    if role == "executor" and replicas > settings.max_replicas:
        raise BadInput(f"`replicas` is above `max_replicas`, which is {settings.max_replicas}. Raise that.")
    return Service(user.name, args, replicas, settings, user.pools if role == "executor" else ())


def _inside(folder: Path, name: str) -> str:
    if Path(name).is_absolute() or not (folder / name).resolve().is_relative_to(folder):
        raise BadInput(f"only this folder goes into the image. Put {name} in it, and give a relative path.")
    return name


def flags_of(args: list[str]) -> dict[str, Any]:
    """As `planbus` itself reads them, so that a mistake shows before anything is deployed."""
    commands: Any = typer.main.get_command(cli)
    try:
        return dict(commands.commands[args[0]].make_context(args[0], args[1:]).params)
    except typer.TyperException as error:
        raise BadInput(f"{error.format_message()} See `planbus {args[0]} --help`.") from None


def _warnings(folder: Path, router: Service, services: list[Service]) -> list[str]:
    file = flags_of(router.args)["policy"]
    policy = load_policy(folder / _inside(folder, file) if file else {})
    sets_timeout = any(each.unavailable_after for each in (policy, *policy.rules))
    if sets_timeout or not any(each.pools and not each.replicas for each in services):
        return []
    return [
        "A call fails if its pool takes over 30 s to start from zero. "
        "Set `unavailable_after` in the router's policy, or give each executor `replicas: 1`."
    ]
