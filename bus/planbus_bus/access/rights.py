"""The permissions of a login, as the server reports them. They choose routes: only the server enforces."""

from collections.abc import Iterable, Sequence
from functools import cached_property

import msgspec

USER_INFO = "$SYS.REQ.USER.INFO"


def covers(pattern: str, subject: str) -> bool:
    wanted, words = pattern.split("."), subject.split(".")
    if wanted[-1] == ">" and len(words) >= len(wanted):
        wanted, words = wanted[:-1], words[: len(wanted) - 1]
    return len(wanted) == len(words) and all(a in ("*", b) for a, b in zip(wanted, words, strict=True))


class _Patterns:
    """A tree by token, since an executor's rights have a dozen patterns for each of its tools."""

    def __init__(self, patterns: Iterable[str] = ()) -> None:
        self._next: dict[str, _Patterns] = {}
        self._ends = False
        for pattern in patterns:
            node = self
            for word in pattern.split("."):
                node = node._next.setdefault(word, _Patterns())
            node._ends = True

    def cover(self, words: list[str]) -> bool:
        if not words:
            return self._ends
        if (rest := self._next.get(">")) and rest._ends:
            return True
        return any(self._next[word].cover(words[1:]) for word in {words[0], "*"} if word in self._next)


class Permission(msgspec.Struct, frozen=True, dict=True):
    allow: Sequence[str] | None = None
    deny: Sequence[str] | None = None

    @cached_property
    def _patterns(self) -> tuple[_Patterns, _Patterns]:
        # A rule for a subscription may name a queue group after its subject.
        return _Patterns(each.split(" ")[0] for each in self.allow or ()), _Patterns(self.deny or ())

    def allows(self, subject: str) -> bool:
        (allowed, denied), words = self._patterns, subject.split(".")
        return (self.allow is None or allowed.cover(words)) and not denied.cover(words)


class Rights(msgspec.Struct, frozen=True):
    publish: Permission | None = None
    subscribe: Permission | None = None

    @property
    def restricted(self) -> bool:
        """Whether this is a deployment whose users are not to be trusted with each other's subjects."""
        return self.publish is not None

    def may_publish(self, subject: str) -> bool:
        return self.publish is None or self.publish.allows(subject)

    def may_subscribe(self, subject: str) -> bool:
        return self.subscribe is None or self.subscribe.allows(subject)


class _User(msgspec.Struct):
    permissions: Rights | None = None


class _Reply(msgspec.Struct):
    data: _User


def parse_rights(reply: bytes) -> Rights:
    try:
        return msgspec.json.decode(reply, type=_Reply).data.permissions or Rights()
    except (msgspec.MsgspecError, UnicodeError):
        return Rights()
