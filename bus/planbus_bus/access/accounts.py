"""The `accounts` block of a nats-server's configuration. Pure.

The server replies on any subject with its own rights, so permissions cannot contain a user in the account of
the streams. Each untrusted user therefore has an account of its own, which imports only what it needs.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from planbus_bus.access.rights import USER_INFO, covers
from planbus_bus.access.roles import Needs, User, needs_of
from planbus_bus.subjects import Subjects

_API = "$JS.API."
# In an account without JetStream the server itself answers all other API subjects, so those are remapped.
_NOT_REMAPPED = (f"{_API}CONSUMER.MSG.NEXT.", f"{_API}DIRECT.GET.")


def hub_account(subjects: Subjects) -> str:
    """The account that has the streams."""
    return f"planbus_{subjects.namespace}"


def render(subjects: Subjects, users: Mapping[User, str], storage: int | None = None) -> str:
    """`users` gives the public key of each. `storage` is in bytes, and counts every replica."""
    needs = {user: needs_of(user, subjects) for user in users}
    names = {user: f"{hub_account(subjects)}__{user.name}" for user in users if not user.trusted}

    def stream_imports(user: User | None) -> list[dict[str, Any]]:
        """An account cannot export what it imports, so each subscriber imports from each broadcaster."""
        return [
            {"stream": {"account": name, "subject": subject}}
            for sender, name in names.items()
            for subject in sorted(needs[sender].broadcasts)
            if user != sender
            and (
                any(covers(pattern, subject) for pattern in needs[user].subscriptions)
                if user
                else not any(covers(pattern, subject) for pattern in needs[sender].requests)
            )
        ]

    published = _widest({subject for user in names for subject in user.subjects})
    exports = [*_exports(subjects), *({"service": subject} for subject in published)]
    accounts: dict[str, Any] = {
        hub_account(subjects): {
            "jetstream": {"max_file": storage} if storage else "enabled",
            "users": [_login(users[user], needs[user], {}) for user in users if user.trusted],
            "exports": [each | {"accounts": [*names.values()]} for each in exports if names],
            "imports": stream_imports(None),
        }
    }
    for user, name in names.items():
        accounts[name] = _account(subjects, users[user], needs[user], stream_imports(user))
    listing = "".join(f"#   {key}  {user.name}: {', '.join(user.roles)}\n" for user, key in users.items())
    return (
        f"# Written by `planbus accounts`. It holds no secret: these are public keys.\n{listing}"
        f"accounts {json.dumps(accounts, indent=1)}\n"
    )


def _exports(subjects: Subjects) -> list[dict[str, Any]]:
    def streamed(subject: str, seconds: int) -> dict[str, Any]:
        # The server keeps the reply route for this long after each request.
        return {"service": subject, "response_type": "stream", "response_threshold": f"{seconds}s"}

    single = ("STREAM.>", "CONSUMER.INFO.>", "CONSUMER.LIST.>", "DIRECT.GET.*.>")
    return [
        {"stream": f"{subjects.root}.>"},
        {"service": f"{subjects.root}.>"},
        {"service": "$JS.ACK.>"},
        *({"service": _API + tail} for tail in single),
        streamed(f"{_API}CONSUMER.MSG.NEXT.>", 10),
        streamed(f"{_API}DIRECT.GET.*", 35),
    ]


def _account(subjects: Subjects, key: str, needs: Needs, streams: list[dict[str, Any]]) -> dict[str, Any]:
    requests, source = _widest(needs.requests), hub_account(subjects)
    remapped = {
        subject: f"_HUB.{subject.removeprefix(_API)}"
        for subject in requests
        if subject.startswith(_API) and not subject.startswith(_NOT_REMAPPED)
    }
    imports: list[dict[str, Any]] = [
        {"service": {"account": source, "subject": subject}}
        | ({"to": remapped[subject]} if subject in remapped else {})
        for subject in requests
    ]
    imports += [
        {"stream": {"account": source, "subject": subject}} for subject in _widest(needs.subscriptions)
    ]
    mappings = {subject: target.replace("*", "{{wildcard(1)}}") for subject, target in remapped.items()}
    return {
        "users": [_login(key, needs, remapped)],
        "mappings": mappings,
        "imports": imports + streams,
        "exports": [{"stream": subject} for subject in sorted(needs.broadcasts)],
    }


def _login(key: str, needs: Needs, remapped: Mapping[str, str]) -> dict[str, Any]:
    publish = _widest({*needs.requests, *needs.broadcasts, *needs.internal, *remapped.values(), USER_INFO})
    subscribe = _widest(needs.subscriptions | needs.internal)
    return {"nkey": key, "permissions": {"publish": {"allow": publish}, "subscribe": {"allow": subscribe}}}


def _widest(patterns: Iterable[str]) -> list[str]:
    """Drop each pattern that another covers, since a message that matches two imports arrives twice."""
    ordered = sorted(patterns)
    wide = [each for each in ordered if each.endswith(">")]
    return [each for each in ordered if not any(other != each and covers(other, each) for other in wide)]
