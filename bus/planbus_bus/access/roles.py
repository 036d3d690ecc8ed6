"""What each role needs of the bus, as subjects. Pure."""

import re
from dataclasses import dataclass, field
from typing import Literal, get_args
from urllib.parse import unquote

from planbus_bus.access.rights import covers
from planbus_bus.subjects import Subjects, token
from planbus_schemas.errors import BadInput, NotGranted
from planbus_schemas.tools import FILL

Role = Literal[
    "executor", "planner", "observer", "client", "approver", "publisher", "agent", "router", "admin"
]
WorldAccess = Literal["none", "read", "write"]

#: These create consumers, which can deliver to any subject of the account, so no permission contains them.
TRUSTED: set[Role] = {"agent", "router", "admin"}
#: Owns the blobs of large facts.
WORLD_OWNER = "@world"
#: With an app's name after it, the key of that app's run triggers in the registry.
TRIGGERS_KEY = "@triggers:"
_READ = ("log", "inbox", "call", "run", "question", "registry", "claim", "blob", "world", "aside", "request")
_WATCHED = ("events", "outcome", "progress", "question", "changed", "presence", "topic")


@dataclass(frozen=True)
class User:
    name: str
    roles: tuple[Role, ...]
    pools: tuple[str, ...] = ()
    #: The patterns of world keys that its app declares.
    declares: tuple[str, ...] = ()
    world: WorldAccess | None = None
    #: The app whose run triggers it declares.
    triggers: str | None = None
    #: The subjects of its own that it publishes on, for run triggers.
    subjects: tuple[str, ...] = ()

    @property
    def trusted(self) -> bool:
        return not TRUSTED.isdisjoint(self.roles)


@dataclass
class Needs:
    #: Published to the streams, the routers and the named agents, which may reply.
    requests: set[str] = field(default_factory=set)
    #: Published to every user that subscribes.
    broadcasts: set[str] = field(default_factory=set)
    subscriptions: set[str] = field(default_factory=set)
    #: Published and received only among the processes of this user.
    internal: set[str] = field(default_factory=set)


def needs_of(user: User, subjects: Subjects) -> Needs:
    root, roles = subjects.root, set(user.roles)
    needs = Needs({*user.subjects}, internal={"_INBOX.>"})
    if roles == {"publisher"}:
        return needs
    needs.requests.add("$JS.API.STREAM.NAMES")

    def under(*tails: str) -> set[str]:
        return {f"{root}.{tail}" for tail in tails}

    def use_api(apis: tuple[str, ...], *areas: str, tail: str = "") -> None:
        needs.requests |= {f"$JS.API.{api}.{subjects.stream(area)}{tail}" for api in apis for area in areas}

    def read(*areas: str) -> None:
        # These take their query in the body, so they read a whole stream or none of it.
        use_api(("STREAM.INFO", "STREAM.MSG.GET", "DIRECT.GET"), *areas)

    def read_write(area: str, tail: str) -> None:
        needs.requests |= under(f"{area}.{tail}")
        use_api(("DIRECT.GET",), area, tail=f".{root}.{area}.{tail}")

    read("registry")
    if roles - {"observer", "publisher"}:
        needs.requests |= under("aside.*")
    world = user.world or ("write" if roles & {"executor", "client", "agent"} else "read")
    if world != "none":
        read("world")
        needs.subscriptions |= under("changed.>")
        use_api(("DIRECT.GET",), "blob", tail=f".{root}.blob.*.{WORLD_OWNER}.*.*")
    if world == "write":
        needs.requests |= under("world.>", f"blob.*.{WORLD_OWNER}.*.*")
    for pool in user.pools:
        part, consumer = token(pool), f"{subjects.stream('call')}.{subjects.consumer(pool)}"
        # Both ack formats at full length: a shorter pattern would also match another consumer's acks.
        acks = f"$JS.ACK.{consumer}.*.*.*.*.*", f"$JS.ACK.*.*.{consumer}.*.*.*.*.>"
        needs.requests.update(acks, (f"$JS.API.CONSUMER.{api}.{consumer}" for api in ("MSG.NEXT", "INFO")))
        kind = "intent" if ":@" in pool else "result"
        needs.requests |= under(f"registry.{part}", f"inbox.{kind}.{part}.*")
        needs.requests |= under(f"claim.text.{part}.>")
        read_write("blob", f"*.{part}.*.*")
        if ":@" not in pool:
            needs.subscriptions |= under(f"offer.{part}.*")
            needs.requests |= under(f"taken.{part}.*.*")
            for kind in "call", "once":
                read_write("claim", f"{kind}.{part}.>")
        if ":@" not in pool or pool.endswith(FILL):
            read_write("claim", f"rate.{part}.>")
    needs.requests |= under(*(f"registry.{token(f'{WORLD_OWNER}:{pattern}')}" for pattern in user.declares))
    if user.triggers:
        needs.requests |= under(f"registry.{token(TRIGGERS_KEY + user.triggers)}")
        needs.internal |= under("rollcall.trigger.*")
    for role in roles & {"executor", "planner"}:
        needs.broadcasts |= under("presence.*", "progress.*")
        needs.subscriptions |= under("rollcall", f"rollcall.{role}")
        needs.internal |= under("presence.>", "rollcall")
    if "executor" in roles:
        needs.subscriptions |= under("interrupt.>")
        # One subscription takes all direct calls. Its account imports only those for its own pools.
        needs.internal |= under("holder.*", "offer.*.*")
    if "planner" in roles:
        read("log", "blob", "claim")
    if roles & {"observer", "client", "approver", "agent"}:
        read(*_READ, "timer", "trigger")
        use_api(("CONSUMER.LIST",), "call", "request", "log", "topic")
        use_api(("CONSUMER.INFO",), "world", tail=".*")
        needs.requests |= under("rollcall", "rollcall.>")
        needs.broadcasts |= under("rollcall", "rollcall.executor", "rollcall.planner")
        needs.subscriptions |= under(*(f"{area}.>" for area in _WATCHED))
    if roles & {"client", "agent"}:
        needs.requests |= under("inbox.submit.client.*", "inbox.cancel.client.*")
        needs.requests |= under("claim.run.*", "claim.retry.*", "claim.message.*.*", "request.*.*")
        needs.subscriptions |= under("reply.>")
    if roles & {"client", "agent", "approver"}:
        needs.requests |= under("inbox.answer.client.*", "blob.*.client.*.*")
    if "approver" in roles:
        needs.requests |= under("inbox.approval.client.*")
    if "agent" in roles:
        apis = "CONSUMER.CREATE", "CONSUMER.INFO", "CONSUMER.DELETE", "CONSUMER.MSG.NEXT"
        use_api(apis, "log", "topic", "request", tail=".*")
        needs.requests.update(("$JS.ACK.>", "_R_.>"))
        needs.requests |= under("reply.>", "presence.*", "topic.*.*")
        needs.subscriptions |= under("rollcall", "rollcall.>")
    if "router" in roles:
        # `_R_` is where the server takes replies for another account.
        needs.requests.update((f"{root}.>", "$JS.API.>", "$JS.ACK.>", "_R_.>"))
        needs.subscriptions |= under(">")
    if "admin" in roles:
        needs.requests.add(">")
        needs.subscriptions.add(">")
    return needs


def denial(subject: str, *, subscribe: bool = False) -> NotGranted:
    """The error for a refused subject, which names the roles that may use it."""
    what = f"NATS does not let this user {'subscribe' if subscribe else 'publish'} to {subject:.300}"
    found = re.search(r"planbus\.([^.]+)\.|planbus_([^.]+)_[A-Z]+\b", subject)
    try:
        subjects = Subjects(found[1] or found[2] if found else "default")
    except BadInput:
        subjects = Subjects("default")
    parts = [unquote(part.replace("~", ":")) for part in subject.split(".")]
    if declared := next((part for part in parts if part.startswith(f"{WORLD_OWNER}:")), None):
        return NotGranted(
            f"{what}. That is for the admin role, or a planner or an executor whose `app` declares "
            f"{declared.partition(':')[2]!r}. Change the description and run `planbus accounts` again."
        )
    if key := next((part for part in parts if part.startswith(TRIGGERS_KEY)), None):
        return NotGranted(
            f"{what}. That is for the admin role, or a planner of the app {key.partition(':')[2]!r} that has "
            "`triggers: true`. Change the description and run `planbus accounts` again."
        )

    def may(role: Role, *pools: str) -> bool:
        needs = needs_of(User("", (role,), pools), subjects)
        patterns = needs.subscriptions if subscribe else needs.requests | needs.broadcasts
        return any(covers(pattern, subject) for pattern in patterns)

    pool = next((part for part in parts if ":" in part and not part.startswith("@")), "")
    server: Role = "planner" if ":@" in pool else "executor"
    if pool and may(server, pool) and not may(server):
        return NotGranted(
            f'{what}. That is for the {server} role with the pool "{pool:.200}". Use that user\'s key, '
            + ("leave the tool out with --grant, " if server == "executor" else "")
            + "or give this user the pool with `planbus accounts` and reload the server."
        )
    allowed = [role for role in get_args(Role) if may(role)]
    least = [role for role in allowed if role not in TRUSTED] or allowed[:1]
    names = " or ".join(least).replace("router", "router or admin")
    return NotGranted(
        f'{what}. That is for the {names} role, in the namespace "{subjects.namespace}". '
        "Use such a user's key, or widen this user's rights with `planbus accounts`."
    )
