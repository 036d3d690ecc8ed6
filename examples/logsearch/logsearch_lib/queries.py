"""From a question to what is searched for."""

import re
import shlex
from typing import Literal

from typing_extensions import TypedDict

from .names import printable

MAX_WORDS = 12
_QUOTED = re.compile(
    r'"((?:\\"|[^"])*)"|\u201c([^\u201d]*)\u201d|`([^`]*)`'
    r"|(?<!\w)['\u2018](.+?)['\u2019](?!\w)"  # An apostrophe inside a word opens and closes nothing.
)
_WORD = re.compile(r"/?\w(?:[\w./:@=+'\u2019-]*\w)?")
_FILLER_WORDS = """
    a about after ago all an and any anything appear appeared appears are around as at be been before
    began begin being between by can contain containing contains could count did didn't do does doing
    during each end ended entries entry ever file files find first for from get getting give go got had
    happen happened happening happens has have how i if in into is it it's its last latest line lines list
    log logged logs look many me mention mentioned mentioning mentions message messages most much my occur
    occurred occurs of often on or our over please recent recently saw say says search see seeing seen
    show showing since so some start started starting stop stopped tell that the their them then there
    there's these they this those time times to today until up us was we went were what what's when where
    where's which who why with yesterday you
"""
_FILLER = frozenset(_FILLER_WORDS.split())
# In "the disk full errors", the last word says what kind of thing they are, not what the lines hold.
_KINDS = frozenset({"errors", "failures", "problems", "issues", "warnings", "events"})


class Query(TypedDict):
    """The lines that hold all, or any, of the terms, whatever their case."""

    terms: list[str]
    match: Literal["all", "any"]


def queries_for(question: str) -> list[Query]:
    """The searches to try in turn, each broader than the last. Empty if nothing is asked for."""
    question = re.sub(r"[\0\r\n]+", " ", question)
    quoted = ("".join(groups).replace('\\"', '"') for groups in _QUOTED.findall(question))
    phrases = [phrase for phrase in quoted if phrase.strip()]
    words = _words(" ".join(phrases) or question)
    stems = [_stem(word) for word in words]
    either = re.search(r"\bor\b", _QUOTED.sub(" ", question), re.IGNORECASE)
    match: Literal["all", "any"] = "any" if either else "all"
    ladder: list[tuple[list[str], Literal["all", "any"]]] = [
        (phrases, match),
        (phrases, "any"),
        (words, match),
        (stems, match),
        (stems, "any"),
    ]
    queries: dict[tuple[frozenset[str], str], Query] = {}
    for terms, match in ladder:
        if terms := list(dict.fromkeys(terms)):
            query = Query(terms=terms, match=match if len(terms) > 1 else "all")
            queries.setdefault((frozenset(term.lower() for term in terms), query["match"]), query)
    return list(queries.values())


def _words(text: str) -> list[str]:
    words = [re.sub(r"['\u2019]s$", "", word) for word in _WORD.findall(text)]
    words = [word for word in words if word.lower() not in _FILLER]
    if len(specific := [word for word in words if word.lower() not in _KINDS]) > 1:
        words = specific
    return [_singular(word) for word in words[:MAX_WORDS]]


def _singular(word: str) -> str:
    """Terms match inside words, so "timeout" finds "timeouts" too. Short words (dns, https) are kept."""
    plural = re.fullmatch(r"(\d{3})s|([a-z]+(?:sh|ch|x|ss))es|([a-z]{4,}[^sui\W])s", word, re.IGNORECASE)
    return "".join(plural.groups("")) if plural else word


def _stem(word: str) -> str:
    stem = re.fullmatch(r"([a-z]{4,}?)(?:ation|ion|ing|ure|ied|ie|ed|al|ly|e|y)", word, re.IGNORECASE)
    return stem[1] if stem else word


def describe(query: Query) -> str:
    joint = " and " if query["match"] == "all" else " or "
    return joint.join(f'"{printable(term)}"' for term in query["terms"])


def grep_command(query: Query) -> str:
    """A shell command that counts the same lines in one FILE."""
    patterns = [f"-e {shlex.quote(term)}" for term in query["terms"]]
    *filters, last = patterns if query["match"] == "all" else [" ".join(patterns)]
    commands = [*(f"grep -i -F -a {pattern}" for pattern in filters), f"grep -c -i -F -a {last}"]
    # Not zgrep: xz and bzip2 take the same flags as gzip, but bzgrep cannot take -F with -e.
    return " | ".join(["gzip -cdf FILE", *commands])
