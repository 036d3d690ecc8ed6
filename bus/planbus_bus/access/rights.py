"""The permissions of a login, as the server reports them. They choose routes: only the server enforces."""

from collections.abc import Sequence

import msgspec

WHO_AM_I = "$SYS.REQ.USER.INFO"


def covers(pattern: str, subject: str) -> bool:
    wanted, words = pattern.split("."), subject.split(".")
    if wanted[-1] == ">" and len(words) >= len(wanted):
        wanted, words = wanted[:-1], words[: len(wanted) - 1]
    return len(wanted) == len(words) and all(a in ("*", b) for a, b in zip(wanted, words, strict=True))


class Permission(msgspec.Struct, frozen=True):
    allow: Sequence[str] | None = None
    deny: Sequence[str] | None = None

    def lets(self, subject: str) -> bool:
        # A rule for a subscription may name a queue group after its subject.
        allowed = self.allow is None or any(covers(each.split(" ")[0], subject) for each in self.allow)
        return allowed and not any(covers(each, subject) for each in self.deny or ())


class Rights(msgspec.Struct, frozen=True):
    publish: Permission | None = None
    subscribe: Permission | None = None

    @property
    def listed(self) -> bool:
        """Whether this is a deployment whose users are not to be trusted with each other's subjects."""
        return self.publish is not None

    def may(self, subject: str) -> bool:
        return self.publish is None or self.publish.lets(subject)

    def may_hear(self, subject: str) -> bool:
        return self.subscribe is None or self.subscribe.lets(subject)


class _User(msgspec.Struct):
    permissions: Rights | None = None


class _Reply(msgspec.Struct):
    data: _User


def rights_in(reply: bytes) -> Rights:
    try:
        return msgspec.json.decode(reply, type=_Reply).data.permissions or Rights()
    except (msgspec.MsgspecError, UnicodeError):
        return Rights()
