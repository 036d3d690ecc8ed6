"""The permissions of a login, as the server reports them. Only the server enforces them."""

from collections.abc import Iterable, Sequence
from functools import cached_property

import msgspec

USER_INFO = "$SYS.REQ.USER.INFO"


def covers(pattern: str, subject: str) -> bool:
    wanted, tokens = pattern.split("."), subject.split(".")
    if wanted[-1] == ">" and len(tokens) >= len(wanted):
        wanted, tokens = wanted[:-1], tokens[: len(wanted) - 1]
    return len(wanted) == len(tokens) and all(a in ("*", b) for a, b in zip(wanted, tokens, strict=True))


def includes(wide: str, narrow: str) -> bool:
    """Whether `wide` matches every subject that `narrow` does. Both may have wildcards."""
    return covers(wide, narrow) and (wide.endswith(">") or narrow.rpartition(".")[2] != ">")


def overlaps(first: str, second: str) -> bool:
    """Whether any subject matches both."""
    ours, theirs = first.split("."), second.split(".")
    for a, b in zip(ours, theirs, strict=False):
        if ">" in (a, b):
            return True
        if a != b and "*" not in (a, b):
            return False
    return len(ours) == len(theirs)


class _Patterns:
    """A trie of tokens, since an executor's rights have a dozen patterns for each of its tools."""

    def __init__(self, patterns: Iterable[str] = ()) -> None:
        self._next: dict[str, _Patterns] = {}
        self._ends = False
        for pattern in patterns:
            node = self
            for token in pattern.split("."):
                node = node._next.setdefault(token, _Patterns())
            node._ends = True

    def match(self, tokens: list[str]) -> bool:
        if not tokens:
            return self._ends
        if (rest := self._next.get(">")) and rest._ends:
            return True
        return any(self._next[token].match(tokens[1:]) for token in {tokens[0], "*"} if token in self._next)


class Permission(msgspec.Struct, frozen=True, dict=True):
    allow: Sequence[str] | None = None
    deny: Sequence[str] | None = None

    @cached_property
    def _patterns(self) -> tuple[_Patterns, _Patterns]:
        # A rule for a subscription may name a queue group after its subject.
        return _Patterns(each.split(" ")[0] for each in self.allow or ()), _Patterns(self.deny or ())

    def allows(self, subject: str) -> bool:
        (allowed, denied), tokens = self._patterns, subject.split(".")
        return (self.allow is None or allowed.match(tokens)) and not denied.match(tokens)


class Rights(msgspec.Struct, frozen=True):
    publish: Permission | None = None
    subscribe: Permission | None = None

    @property
    def restricted(self) -> bool:
        """Whether the login has permissions, which means that the users do not trust each other."""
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
