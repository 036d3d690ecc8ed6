"""Which lines a query matches, as `grep -i -F -a` would have it."""

import re

from .names import printable
from .queries import Query

EXCERPT = 200
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


class Matcher:
    def __init__(self, query: Query) -> None:
        if not query["terms"] or not all(re.fullmatch(r"[^\0\n]+", term) for term in query["terms"]):
            raise OSError("a query needs one or more terms, each a piece of a line")
        self._all = query["match"] == "all"
        self._ascii = all(term.isascii() for term in query["terms"])
        self._terms = [self._fold(term.encode()) for term in query["terms"]]
        self._kept = 1024 + 4 * max(map(len, self._terms))

    def _fold(self, text: bytes) -> bytes:
        if self._ascii or text.isascii():
            return text.lower()
        # Sigma is the one letter whose lower case depends on its neighbours.
        lower = text.decode(errors="surrogateescape").lower().replace("\u03c2", "\u03c3")
        return lower.encode(errors="surrogateescape")

    def matching(self, chunk: bytes) -> list[int]:
        """The indexes of the chunk's matching lines, in order."""
        folded = self._fold(chunk)
        present = [term for term in self._terms if term in folded]
        if len(present) < (len(self._terms) if self._all else 1):
            return []
        lines = folded.split(b"\n")
        found = [{index for index, line in enumerate(lines) if term in line} for term in present]
        return sorted(set.intersection(*found) if self._all else set.union(*found))

    def shorten(self, line: bytes) -> bytes:
        """A short stand-in for the start of a huge line: its two ends, and the terms that it holds.

        It matches as the line would, even where a term runs on into the part not yet read.
        """
        if len(line) <= 2 * self._kept:
            return line
        folded = self._fold(line)
        held = [term for term in self._terms if term in folded]
        return b"\0".join([line[: self._kept], *held, line[-self._kept :]])

    def excerpt(self, line: bytes) -> str:
        """The part of a line around its first match, safe to print."""
        try:
            text = line.decode()
        except UnicodeDecodeError:
            text = line.decode("cp1252", errors="replace")
        text = re.sub(r"\0+", "…", _COLOUR.sub("", text)).replace("\t", " ").strip()
        lower = text.lower()
        at = min((at for term in self._terms if (at := lower.find(term.decode())) >= 0), default=0)
        start = max(0, min(at - EXCERPT * 2 // 3, len(text) - EXCERPT))
        end = start + EXCERPT
        return ("…" if start else "") + printable(text[start:end]) + ("…" if end < len(text) else "")
