"""The `accounts` block of a nats-server's configuration. Pure.

The server answers on any reply subject with its own rights, so permissions hold nobody who shares an account
with the streams. Each user that is not trusted has an account of its own, and imports only what it needs.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from planbus_bus.access.rights import USER_INFO, covers
from planbus_bus.access.roles import Needs, User, needs_of
from planbus_bus.subjects import Subjects

_API = "$JS.API."
# The server itself answers the rest of the API in every account, to say that it has no JetStream there.
_LEFT_ALONE = (f"{_API}CONSUMER.MSG.NEXT.", f"{_API}DIRECT.GET.")


def hub_account(subjects: Subjects) -> str:
    """The account that has the streams."""
    return f"planbus_{subjects.namespace}"


def render(subjects: Subjects, users: Mapping[User, str], storage: int | None = None) -> str:
    """`users` gives the public key of each. `storage` is in bytes, and counts every replica."""
    needs = {user: needs_of(user, subjects) for user in users}
    names = {user: f"{hub_account(subjects)}__{user.name}" for user in users if not user.trusted}

    def told(user: User | None) -> list[dict[str, Any]]:
        """The server passes on nothing that it has imported, so each hearer imports from each teller."""
        return [
            {"stream": {"account": name, "subject": subject}}
            for teller, name in names.items()
            for subject in sorted(needs[teller].tells)
            if user != teller
            and (
                any(covers(pattern, subject) for pattern in needs[user].hears)
                if user
                else not any(covers(pattern, subject) for pattern in needs[teller].sends)
            )
        ]

    accounts: dict[str, Any] = {
        hub_account(subjects): {
            "jetstream": {"max_file": storage} if storage else "enabled",
            "users": [_login(users[user], needs[user], {}) for user in users if user.trusted],
            "exports": [each | {"accounts": [*names.values()]} for each in _exports(subjects) if names],
            "imports": told(None),
        }
    }
    for user, name in names.items():
        accounts[name] = _account(subjects, users[user], needs[user], told(user))
    listing = "".join(f"#   {key}  {user.name}: {', '.join(user.roles)}\n" for user, key in users.items())
    return (
        f"# Written by `planbus accounts`. It holds no secret: these are public keys.\n{listing}"
        f"accounts {json.dumps(accounts, indent=1)}\n"
    )


def _exports(subjects: Subjects) -> list[dict[str, Any]]:
    def many(subject: str, seconds: int) -> dict[str, Any]:
        # The server keeps the way back for this long after each request.
        return {"service": subject, "response_type": "stream", "response_threshold": f"{seconds}s"}

    single = ("STREAM.>", "CONSUMER.INFO.>", "CONSUMER.LIST.>", "DIRECT.GET.*.>")
    return [
        {"stream": f"{subjects.root}.>"},
        {"service": f"{subjects.root}.>"},
        {"service": "$JS.ACK.>"},
        *({"service": _API + tail} for tail in single),
        many(f"{_API}CONSUMER.MSG.NEXT.>", 10),
        many(f"{_API}DIRECT.GET.*", 35),
    ]


def _account(subjects: Subjects, key: str, needs: Needs, told: list[dict[str, Any]]) -> dict[str, Any]:
    sends, source = _widest(needs.sends), hub_account(subjects)
    detours = {
        subject: f"_HUB.{subject.removeprefix(_API)}"
        for subject in sends
        if subject.startswith(_API) and not subject.startswith(_LEFT_ALONE)
    }
    imports: list[dict[str, Any]] = [
        {"service": {"account": source, "subject": subject}}
        | ({"to": detours[subject]} if subject in detours else {})
        for subject in sends
    ]
    imports += [{"stream": {"account": source, "subject": subject}} for subject in _widest(needs.hears)]
    mappings = {subject: detour.replace("*", "{{wildcard(1)}}") for subject, detour in detours.items()}
    return {
        "users": [_login(key, needs, detours)],
        "mappings": mappings,
        "imports": imports + told,
        "exports": [{"stream": subject} for subject in sorted(needs.tells)],
    }


def _login(key: str, needs: Needs, detours: Mapping[str, str]) -> dict[str, Any]:
    publish = _widest({*needs.sends, *needs.tells, *needs.own, *detours.values(), USER_INFO})
    subscribe = _widest(needs.hears | needs.own)
    return {"nkey": key, "permissions": {"publish": {"allow": publish}, "subscribe": {"allow": subscribe}}}


def _widest(patterns: Iterable[str]) -> list[str]:
    """A message that two imports match would arrive twice."""
    ordered = sorted(patterns)
    wide = [each for each in ordered if each.endswith(">")]
    return [each for each in ordered if not any(other != each and covers(other, each) for other in wide)]
