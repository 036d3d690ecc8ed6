"""Which tools a model is shown, when there are too many to show them all."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import zip_longest

from planbus.common.jsonschema import keywords
from planbus.models.quoting import size
from planbus_schemas.tools import ToolSpec

# Scripts that put no space between words are taken a character at a time.
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+|[\u3040-\u9fff]|[^\W\d_a-zA-Z\u3040-\u9fff]+")
_NAME = re.compile(r"[\w.:/@-]+")
_ENDING = re.compile(r"(?<=...)(?:ies|ing|ed|es|(?<!s)s|e|y)$")
_STOP_WORD = re.compile("a|an|and|are|as|at|be|by|for|from|i|in|is|it|me|my|of|on|or|that|the|this|to|with")
_CLAUSE = re.compile(r"[.,;?!]\s|\n|\b(?:and|then)\b")
_CLAUSES = 12
_MAX_QUERY_LENGTH = 20_000
_NAME_WEIGHT = 4
_BEST_MATCHES = 5
# OpenAI takes 128 functions in a request, and the planner's own and the apps need some.
_MAX_SHOWN = 90
_MAX_ADDED = 20
# One part in this many of the budget is for the names of the tools that are not described.
_NAMES_DIVISOR = 5


@dataclass(frozen=True)
class Selection:
    shown: list[str]
    #: As many other tools as can be named.
    listed: list[str]
    hidden: int


def select(
    tools: Mapping[str, ToolSpec],
    topic: str,
    first: Sequence[str],
    added: Sequence[str],
    budget: int,
    bytes_of: Callable[[str], int],
) -> Selection:
    """All the tools if they fit. If not, the `first` and then those nearest to the topic.

    That choice holds for a whole run, so that the prompt's start stays cached. The `added` come on top of it.
    """
    if len(everything := _fitting(sorted(tools)[:_MAX_SHOWN], budget, bytes_of)) == len(tools):
        return Selection(everything, [], 0)

    def with_requirements(names: Iterable[str]) -> list[str]:
        wanted = (one for name in names if name in tools for one in (name, *tools[name].requires))
        return [name for name in dict.fromkeys(wanted) if name in tools]

    ranked, for_names = _ranked(tools, topic), budget // _NAMES_DIVISOR
    shown = _fitting(with_requirements([*first, *ranked])[:_MAX_SHOWN], budget - for_names, bytes_of)
    others = dict.fromkeys(name for name in ranked if name not in shown)
    listed = _fitting(others, budget - sum(map(bytes_of, shown)), lambda name: size(name) + 1)
    more = _fitting(
        [it for it in with_requirements(added[::-1]) if it in others][:_MAX_ADDED], budget, bytes_of
    )
    return Selection([*shown, *sorted(more)], listed, len(others))


def _fitting(names: Iterable[str], budget: int, bytes_of: Callable[[str], int]) -> list[str]:
    fitting: list[str] = []
    for name in names:
        budget -= bytes_of(name)
        if budget < 0 and fitting:
            break
        fitting.append(name)
    return fitting


def nearest(texts: Sequence[str], query: str) -> list[int]:
    """The positions of the texts, with those that share most words with the query first."""
    scores = _scores({str(at): _document("", text[:2_000], "") for at, text in enumerate(texts)}, query)
    return sorted(range(len(texts)), key=lambda at: -scores[str(at)])


def search(tools: Mapping[str, ToolSpec], query: str) -> list[str]:
    """The tools that a query names, and the few that match it best."""
    return list(dict.fromkeys(named(tools, query) + _matches(tools, query)[:_BEST_MATCHES]))


def _ranked(tools: Mapping[str, ToolSpec], topic: str) -> list[str]:
    """Interleaves the matches of each clause, or the longest clause would crowd out the others' tools."""
    clauses = _CLAUSE.split(topic[:_MAX_QUERY_LENGTH])[:_CLAUSES]
    overall = _matches(tools, topic)
    rankings = [overall[:_BEST_MATCHES], *(_matches(tools, clause)[:2] for clause in clauses)]
    turns = [name for names in zip_longest(*rankings) for name in names if name is not None]
    return list(dict.fromkeys([*turns, *overall, *sorted(tools)]))


def _matches(tools: Mapping[str, ToolSpec], query: str) -> list[str]:
    documents = {
        name: _document(name, tool.description[:2_000], _arguments(tool)) for name, tool in tools.items()
    }
    scores = _scores(documents, query)
    return sorted((name for name in tools if scores[name]), key=lambda name: (-scores[name], name))


def named(tools: Mapping[str, ToolSpec], text: str) -> list[str]:
    """The tools whose names occur in the text, with or without their server's or app's."""
    words = {word.strip(".:") for word in _NAME.findall(text[:_MAX_QUERY_LENGTH])}
    return [name for name in tools if name in words or _short_name(name) in words]


def _short_name(name: str) -> str | None:
    """A plain word such as "list" is no mention of a tool."""
    last = re.split(r"[.:]", name)[-1]
    return last if len(_WORD.findall(last)) > 1 else None


def _scores(documents: Mapping[str, Counter[str]], query: str) -> dict[str, float]:
    """BM25."""
    mean = sum(map(Counter.total, documents.values())) / max(len(documents), 1) or 1
    wanted = set(terms(query[:_MAX_QUERY_LENGTH]))
    frequency = Counter(term for document in documents.values() for term in document if term in wanted)
    weights = {term: math.log(1 + (len(documents) - n + 0.5) / (n + 0.5)) for term, n in frequency.items()}
    scores = {}
    for name, document in documents.items():
        damping = 1.2 * (0.25 + 0.75 * document.total() / mean)
        scores[name] = sum(
            weights[term] * n / (n + damping) for term, n in document.items() if term in wanted
        )
    return scores


def _arguments(tool: ToolSpec) -> str:
    """The names of its arguments, and their choices: a tool that does many things lists them there."""
    words = []
    for name, schema in keywords.named(tool.args, "properties").items():
        words += [name, *map(str, keywords.listed(schema, "enum")[:50])]
    return " ".join(words)[:2_000]


@lru_cache(maxsize=4_096)
def _document(name: str, description: str, arguments: str) -> Counter[str]:
    return Counter(terms(name) * _NAME_WEIGHT + terms(description) + terms(arguments))


def terms(text: str) -> list[str]:
    words = (word.casefold() for word in _WORD.findall(text))
    return [_ENDING.sub("", word) for word in words if not _STOP_WORD.fullmatch(word)]
