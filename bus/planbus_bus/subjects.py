"""Every subject and stream name of one namespace."""

import hashlib
import re
from functools import lru_cache
from urllib.parse import unquote

from planbus_schemas.errors import BadInput
from planbus_schemas.names import checked

#: The fewest partitions of an inbox. Routers share their maintenance out by these.
PARTITIONS = 8
#: An area is the token after the namespace. Each stored area has a stream, which is named after it.
AREAS = (
    *("inbox", "call", "log", "timer", "world", "claim", "blob", "registry"),
    *("run", "question", "aside", "topic", "request"),
)
#: Where an account allows few streams, these share the claims' stream, which has the same readers.
MERGED_AREAS = ("run", "question", "aside")
MAX_SUBJECT_LENGTH = 200

_UNSAFE = re.compile(r"[^A-Za-z0-9_:@-]")


def _hashed(text: str) -> str:
    return f"%%{hashlib.sha256(text.encode()).hexdigest()}"


@lru_cache(maxsize=4096)
def token(text: str) -> str:
    """Any text as one literal token of a subject, percent-encoded. Different texts never collide."""
    if len(text) > 200:
        return _hashed(text)
    return _UNSAFE.sub(lambda m: "".join(f"%{byte:02X}" for byte in m.group().encode()), text) or "%"


def text_of(word: str) -> str | None:
    """The text that a token stands for. None if it is a hash, or not what `token` makes."""
    text = "" if word == "%" else unquote(word)
    return text if token(text) == word else None


def queue_name_of(subject: str) -> str | None:
    """The reverse of `Subjects.queue`."""
    parts = [text_of(word) or "" for word in subject.split(".")[3:]]
    return "#".join(parts) if len(parts) in (1, 2) and all(parts) and "#" not in "".join(parts) else None


def checked_subject(subject: str) -> str:
    """A subject of the user's own, which may have wildcards. Raises BadInput, with a clause as its text."""
    words, shown = subject.split("."), f"{subject!r:.100}"
    if (
        not (0 < len(subject) <= MAX_SUBJECT_LENGTH and subject.isprintable() and all(words))
        or " " in subject
    ):
        raise BadInput(
            f'{shown} is not a subject. Use words between dots, with no spaces, as in "docs.new", '
            f"of up to {MAX_SUBJECT_LENGTH} characters in all."
        )
    if ">" in words[:-1] or any(len(word) > 1 and {"*", ">"} & set(word) for word in words):
        raise BadInput(f'{shown} is not a subject. "*" stands for one whole word, and ">" for the rest.')
    if words[0] in ("*", ">"):
        raise BadInput(
            f"{shown} would also match the subjects of planbus and of the server. "
            'Begin it with a word of your own, as in "docs.>".'
        )
    if words[0] == "planbus" or words[0][0] in "$_":
        raise BadInput(
            f'{shown} is reserved: subjects that begin with "planbus.", "$" or "_" belong to planbus, '
            "the server or replies. Use a subject of your own."
        )
    return subject


class Subjects:
    def __init__(self, namespace: str) -> None:
        self.namespace = checked("namespace", namespace)
        self.root = f"planbus.{namespace}"
        #: Whether the `MERGED_AREAS` share the claims' stream. It is set when the namespace is opened.
        self.merged = False

    def areas(self) -> list[str]:
        """The areas that have a stream of their own."""
        return [area for area in AREAS if not (self.merged and area in MERGED_AREAS)]

    def stream(self, area: str) -> str:
        return f"planbus_{self.namespace}_{'CLAIM' if self.merged and area in MERGED_AREAS else area.upper()}"

    def of(self, area: str, *parts: str) -> str:
        """A literal subject. `area` is used as it is, and `parts` may be any text."""
        if len(parts) == 1:
            return f"{self.root}.{area}.{token(parts[0])}"
        return ".".join((self.root, area, *map(token, parts)))

    def queue(self, name: str) -> str:
        """The subject of a queue of calls: `call.POOL`, or `call.POOL.HOST` for a command's private queue."""
        return self.of("call", *name.split("#"))

    def under(self, area: str) -> str:
        return f"{self.root}.{area}.>"

    def consumer(self, pool: str) -> str:
        # A consumer's name is also a folder's, and some file systems ignore case or refuse a colon.
        name = re.sub(r"%[0-9A-F]{2}|([A-Z])", lambda m: f"%{ord(m[1]):02X}" if m[1] else m[0], token(pool))
        return name.replace(":", "~") if len(name) <= 200 else _hashed(pool)
