"""What each role needs of the bus, as subjects. Pure."""

import re
from dataclasses import dataclass, field
from typing import Literal, get_args
from urllib.parse import unquote

from planbus_bus.access.rights import covers
from planbus_bus.subjects import Subjects, token
from planbus_schemas.errors import BadInput, NotGranted

Role = Literal["executor", "planner", "observer", "client", "approver", "agent", "router", "admin"]
WorldAccess = Literal["none", "read", "write"]

#: These make consumers, and a consumer can be aimed at any subject of its account. No permission holds them.
TRUSTED: set[Role] = {"agent", "router", "admin"}
#: Owns the blobs of large facts.
WORLD_OWNER = "@world"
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

    @property
    def trusted(self) -> bool:
        return not TRUSTED.isdisjoint(self.roles)


@dataclass
class Needs:
    #: To the streams, the routers and the named agents, which may answer.
    sends: set[str] = field(default_factory=set)
    #: To every user that hears it.
    tells: set[str] = field(default_factory=set)
    hears: set[str] = field(default_factory=set)
    #: Between the processes of this one user.
    own: set[str] = field(default_factory=set)


def needs_of(user: User, subjects: Subjects) -> Needs:
    root, roles = subjects.root, set(user.roles)
    needs = Needs({"$JS.API.STREAM.NAMES"}, own={"_INBOX.>"})

    def send(*tails: str) -> None:
        needs.sends.update(f"{root}.{tail}" for tail in tails)

    def tell(*tails: str) -> None:
        needs.tells.update(f"{root}.{tail}" for tail in tails)

    def hear(*tails: str) -> None:
        needs.hears.update(f"{root}.{tail}" for tail in tails)

    def call(apis: tuple[str, ...], *areas: str, tail: str = "") -> None:
        needs.sends.update(f"$JS.API.{api}.{subjects.stream(area)}{tail}" for api in apis for area in areas)

    def read(*areas: str) -> None:
        # These take their query in the body, so they read a whole stream or none of it.
        call(("STREAM.INFO", "STREAM.MSG.GET", "DIRECT.GET"), *areas)

    def keep(area: str, tail: str) -> None:
        send(f"{area}.{tail}")
        call(("DIRECT.GET",), area, tail=f".{root}.{area}.{tail}")

    read("registry")
    if roles != {"observer"}:
        send("aside.*")
    world = user.world or ("write" if roles & {"executor", "client", "agent"} else "read")
    if world != "none":
        read("world")
        hear("changed.>")
        call(("DIRECT.GET",), "blob", tail=f".{root}.blob.*.{WORLD_OWNER}.*.*")
    if world == "write":
        send("world.>", f"blob.*.{WORLD_OWNER}.*.*")
    for pool in user.pools:
        word, consumer = token(pool), f"{subjects.stream('call')}.{subjects.consumer(pool)}"
        # Each form of an ack by its length: a shorter pattern would also match another consumer's acks.
        acks = f"$JS.ACK.{consumer}.*.*.*.*.*", f"$JS.ACK.*.*.{consumer}.*.*.*.*.>"
        needs.sends.update(acks, (f"$JS.API.CONSUMER.{api}.{consumer}" for api in ("MSG.NEXT", "INFO")))
        send(f"registry.{word}", f"inbox.{'intent' if ':@' in pool else 'result'}.{word}.*")
        keep("blob", f"*.{word}.*.*")
        if ":@" not in pool:
            hear(f"offer.{word}.*")
            send(f"taken.{word}.*.*")
        for kind in () if ":@" in pool else ("call", "once", "rate"):
            keep("claim", f"{kind}.{word}.>")
    send(*(f"registry.{token(f'{WORLD_OWNER}:{pattern}')}" for pattern in user.declares))
    for role in roles & {"executor", "planner"}:
        tell("presence.*")
        hear("rollcall", f"rollcall.{role}")
        needs.own.update(f"{root}.{tail}" for tail in ("presence.>", "rollcall"))
    if "executor" in roles:
        tell("progress.*")
        hear("interrupt.>")
        # One subscription is for all of its offers. Only those of its pools come into its account.
        needs.own.update((f"{root}.holder.*", f"{root}.offer.*.*"))
    if "planner" in roles:
        read("log", "blob")
    if roles & {"observer", "client", "approver", "agent"}:
        read(*_READ, "timer")
        call(("CONSUMER.LIST",), "call", "request", "log", "topic")
        call(("CONSUMER.INFO",), "world", tail=".*")
        send("rollcall", "rollcall.>")
        tell("rollcall", "rollcall.executor", "rollcall.planner")
        hear(*(f"{area}.>" for area in _WATCHED))
    if roles & {"client", "agent"}:
        send("inbox.submit.client.*", "inbox.cancel.client.*", "claim.run.*", "request.*.*")
        hear("reply.>")
    if roles & {"client", "agent", "approver"}:
        send("inbox.answer.client.*", "blob.*.client.*.*")
    if "approver" in roles:
        send("inbox.approval.client.*")
    if "agent" in roles:
        apis = "CONSUMER.CREATE", "CONSUMER.INFO", "CONSUMER.DELETE", "CONSUMER.MSG.NEXT"
        call(apis, "log", "topic", "request", tail=".*")
        needs.sends.update(("$JS.ACK.>", "_R_.>"))
        send("reply.>", "presence.*", "topic.*.*")
        hear("rollcall", "rollcall.>")
    if "router" in roles:
        # `_R_` is where the server takes replies for another account.
        needs.sends.update((f"{root}.>", "$JS.API.>", "$JS.ACK.>", "_R_.>"))
        hear(">")
    if "admin" in roles:
        needs.sends.add(">")
        needs.hears.add(">")
    return needs


def denial(subject: str, *, subscribe: bool = False) -> NotGranted:
    """Names the subject, and who may use it."""
    what = f"NATS does not let this user {'subscribe' if subscribe else 'publish'} to {subject:.300}"
    found = re.search(r"planbus\.([^.]+)\.|planbus_([^.]+)_[A-Z]+\b", subject)
    try:
        subjects = Subjects(found[1] or found[2] if found else "default")
    except BadInput:
        subjects = Subjects("default")
    words = [unquote(word.replace("~", ":")) for word in subject.split(".")]
    if declared := next((word for word in words if word.startswith(f"{WORLD_OWNER}:")), None):
        return NotGranted(
            f"{what}. That is for the admin role, or a planner or an executor whose `app` declares "
            f"{declared.partition(':')[2]!r}. Change the description and run `planbus accounts` again."
        )

    def may(role: Role, *pools: str) -> bool:
        needs = needs_of(User("", (role,), pools), subjects)
        return any(
            covers(pattern, subject) for pattern in (needs.hears if subscribe else needs.sends | needs.tells)
        )

    pool = next((word for word in words if ":" in word and not word.startswith("@")), "")
    server: Role = "planner" if ":@" in pool else "executor"
    if pool and may(server, pool) and not may(server):
        return NotGranted(
            f'{what}. That is for the {server} role with the pool "{pool:.200}". Use that user\'s key, '
            + ("leave the tool out with --grant, " if server == "executor" else "")
            + "or give this user the pool with `planbus accounts` and reload the server."
        )
    able = [role for role in get_args(Role) if may(role)]
    fitting = [role for role in able if role not in TRUSTED] or able[:1]
    names = " or ".join(fitting).replace("router", "router or admin")
    return NotGranted(
        f'{what}. That is for the {names} role, in the namespace "{subjects.namespace}". '
        "Use such a user's key, or widen this user's rights with `planbus accounts`."
    )
