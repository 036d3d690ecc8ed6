"""Estimates what a schema's regular expression costs to compile and to match, before either is done.

Compiling is counted in parts and matching in steps, as `subschemas` and `costs` define them.
"""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from itertools import filterfalse, repeat, takewhile
from math import inf
from operator import or_

import jsonschema_rs

# The library's own limit, under which the check itself runs.
_MAX_BACKTRACKS = 1_000_000
#: The size of each pattern's DFA cache, in bytes. The library's default is eight times as much.
DFA_CACHE = 256 << 10

_TOKEN = re.compile(
    r"""(?P<flags>\(\?[a-zA-Z-]++\))
    | (?P<open>\((?:\?(?:<?[=!]|P?<[^>()]{0,64}+>|[a-zA-Z-]*+:))?)
    | (?P<repeat>[*+?]|\{\s*+(?P<least>\d{1,9})\s*+(?P<comma>,\s*+(?P<most>\d{1,9})?\s*+)?\})\??
    | (?P<again>\\[1-9]\d*+|\\k<[^>()]{0,64}+>)
    | (?P<empty>[$^]|\\[bBAz<>])
    | \[\^?\]?(?:\[:\^?[a-z]++:\]|\\.|[^]])*+\]? | \\[pPux]\{[^}()]{0,64}+\}
    | \\(?:u\w{4}|x\w\w|[pPc]\w|.) | .""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_VERBOSE = re.compile(r"\(\?[a-zA-Z-]{0,8}x[a-zA-Z-]{0,8}[:)]")
_IGNORES_CASE = re.compile(r"\(\?[a-zA-Z]*i")
_BEYOND_ASCII = re.compile(r"[^\0-\x7f]|\\[pPu]|\\x[^0-7]")
_NEGATED = re.compile(r"^\.|^\[\^|\\[SWD]")
_SAMPLES = [*map(chr, range(128)), "é"]
_MAX_DEPTH = 50
_FIRST_LIMIT = 4
# The automaton of a pattern with this many positions always fits in the cache.
_MAX_SMALL_POSITIONS = 10
_CLAMP = 16
_DFA_STEPS, _NFA_STEPS = 0.1, 0.75
# The engine gives up on an automaton that takes longer than this to build.
_MAX_DFA_PARTS = 4_000


class TooCostly(Exception):
    """The message names the cause and the remedy, and quotes no value."""


@dataclass
class _Term:
    """A class of characters or a group of alternatives, repeated from `low` to `high` times."""

    atom: str = ""
    branches: list[list["_Term"]] = field(default_factory=list)
    is_lookaround: bool = False
    is_negative: bool = False
    low: int = 1
    high: float = 1


def _parse(source: str) -> tuple[_Term, bool]:
    """The pattern's tree, and whether it needs backtracking. The library refuses what is malformed."""
    if verbose := _VERBOSE.search(source):
        if verbose.start() or verbose[0].endswith(":") or "-" in verbose[0] or _VERBOSE.search(source, 1):
            raise TooCostly("a pattern sets the flag x for a part of itself. Put (?x) at its start")
        source = re.sub(r"(\\.)|#.*|\s", r"\1", source)
    groups, backtracks = [_Term(branches=[[]])], False
    for token in _TOKEN.finditer(source):
        text, terms = token[0], groups[-1].branches[-1]
        if token["open"]:
            groups.append(_Term(branches=[[]], is_lookaround=text[-1] in "=!", is_negative=text[-1] == "!"))
            terms.append(groups[-1])
            backtracks |= groups[-1].is_lookaround
        elif text == ")" and len(groups) > 1:
            groups.pop()
        elif text == "|":
            groups[-1].branches.append([])
        elif token["repeat"] and terms:
            low = int(token["least"] or text[0] == "+")
            high = 1 if text[0] == "?" else int(token["most"] or low) if text[0] == "{" else inf
            high = inf if token["comma"] and not token["most"] else max(low, high)
            if (terms[-1].low, terms[-1].high) != (1, 1):
                terms[-1] = _Term(branches=[[terms[-1]]])
            terms[-1].low, terms[-1].high = low, high
        elif token["again"]:
            anything = _Term(".", low=0, high=inf)
            terms += _Term("", [[replace(anything)]], is_lookaround=True), anything
            backtracks = True
        elif token["empty"]:
            terms.append(_Term("^" if text in ("^", r"\A") else ""))
        elif not token["flags"]:
            terms.append(_Term(text))
    return groups[0], backtracks


def _terms(term: _Term, copies: float = 1, depth: int = 0) -> Iterator[tuple[_Term, float]]:
    """Each term, with how many copies of it the engine compiles."""
    if depth > _MAX_DEPTH:
        raise TooCostly(f"a pattern has groups more than {_MAX_DEPTH} deep. Simplify it")
    copies = min(copies * max(term.low if term.high == inf else term.high, 1), 1e9)
    yield term, copies
    for branch in term.branches:
        for each in branch:
            yield from _terms(each, copies, depth + 1)


def _longest(term: _Term) -> float:
    once = max((sum(map(_longest, branch)) for branch in term.branches), default=1)
    return once and term.high and once * term.high


def _degree(term: _Term) -> int:
    """The largest n such that look-arounds may read len(text) ** n characters between two backtracks."""
    inner = max((_degree(each) for branch in term.branches for each in branch), default=0)
    if term.is_lookaround and _longest(term) > 256:
        inner = max(inner, 1)
    return inner + (inner > 0 and term.high > _CLAMP)


def _has_long_tail(branch: list[_Term]) -> bool:
    """Whether much text may follow the last look-around. The DFA reads that part with no count kept."""
    tail = takewhile(lambda term: not (term.is_lookaround or _is_stepwise(term)), reversed(branch))
    return any(_longest(term) > 256 for term in tail)


def _is_stepwise(term: _Term) -> bool:
    """Whether it is like `((?!word).)*`, where each character costs a backtrack and so is counted."""
    if term.high != inf or len(term.branches) != 1 or len(term.branches[0]) != 2:
        return False
    guard, step = term.branches[0]
    return guard.is_negative and guard.low == guard.high == 1 and bool(step.atom) and step.high == 1


class Pattern:
    def __init__(self, source: str) -> None:
        self.source = source
        self._tree, self.backtracks = _parse(source)
        self._terms = list(_terms(self._tree))
        self._size = sum(copies for term, copies in self._terms if term.atom not in ("", "^"))
        self.is_large = self._size > _MAX_SMALL_POSITIONS
        self._anchored = not re.search(r"\(\?[a-zA-Z]*m", source) and all(
            branch and branch[0].atom == "^" and branch[0].low for branch in self._tree.branches
        )
        self._folds_case = bool(_IGNORES_CASE.search(source))
        self._validators: dict[int, jsonschema_rs.Validator] = {}
        once = sum(self._parts_of(term) for term, _ in self._terms)
        built = sum(copies * self._parts_of(term) for term, copies in self._terms)
        self._search_parts = 20 + len(source) if self.is_large else len(source) / 8
        # One that backtracks is compiled again under each limit that it is tried with.
        compiled = built * 5 if self.backtracks else min(built, once + _MAX_DFA_PARTS)
        self.parts = 4 + self._search_parts + compiled

    def _parts_of(self, term: _Term) -> float:
        if term.is_lookaround:
            return 4
        classes = term.atom.lower().count("\\p")
        if self._folds_case and term.atom[:1] in ("[", "\\") and _BEYOND_ASCII.search(term.atom):
            return 70 * max(1, classes)
        if classes:
            return 17 * classes
        return 0.6 if _NEGATED.search(term.atom) else 0.02 * len(term.atom)

    @cached_property
    def reach(self) -> float:
        """The most characters of a text that one match reads."""
        return _longest(self._tree) if self._anchored else inf

    @cached_property
    def steps_per_character(self) -> float:
        """The engine runs a DFA while its states fit in a cache, and otherwise follows every position."""
        flags = "(?is)" if self._folds_case else "(?s)"
        if self.is_large and not _Automaton(flags, 100 * self._search_parts).is_small(
            self._tree, self._anchored
        ):
            return _NFA_STEPS * self._size
        return _DFA_STEPS

    @cached_property
    def _rereads(self) -> tuple[int, float]:
        """The degree and the factor of what the backtracking engine reads without counting it."""
        lookarounds = sum(copies for term, copies in self._terms if term.is_lookaround)
        return max(_degree(self._tree), any(map(_has_long_tail, self._tree.branches))), lookarounds + 1

    def initial_steps(self, texts: Collection[str]) -> float:
        """What the backtracking engine may take on these texts under its first limit."""
        degree, factor = self._rereads
        read = sum(map(pow, map(len, texts), repeat(min(degree, 8)))) * self.steps_per_character
        return (len(texts) * (1.5 + factor * 0.3 + self._size * 0.05) + factor * read) * _FIRST_LIMIT / 2

    def undecided(self, texts: Iterable[str]) -> Iterator[str]:
        """The texts that do not match under the first backtrack limit."""
        return filterfalse(self._validator(_FIRST_LIMIT).is_valid, texts)

    def trial_match(self, text: str, max_steps: float) -> tuple[float, bool]:
        """Matches under a rising backtrack limit. Returns the further steps taken, and whether it ended.

        The steps are more than `max_steps` if it could not be tried to the end.
        """
        limit, steps, each = _FIRST_LIMIT, 0.0, self.initial_steps([text]) / _FIRST_LIMIT
        while steps <= max_steps:
            if _finishes(self._validator(limit), text):
                return steps, True
            if limit == _MAX_BACKTRACKS:
                break
            limit = min(limit * 4, _MAX_BACKTRACKS)
            steps += each * limit
        return steps, False

    def _validator(self, limit: int) -> jsonschema_rs.Validator:
        if limit not in self._validators:
            options = jsonschema_rs.FancyRegexOptions(backtrack_limit=limit, dfa_size_limit=DFA_CACHE)
            schema = {"pattern": self.source}
            self._validators[limit] = jsonschema_rs.validator_for(schema, pattern_options=options, mask="")
        return self._validators[limit]


def _finishes(validator: jsonschema_rs.Validator, text: str) -> bool:
    try:
        validator.validate(text)
    except jsonschema_rs.ValidationError as error:
        return not isinstance(error.kind, jsonschema_rs.ValidationErrorKind.BacktrackLimitExceeded)
    return True


class _Automaton:
    """Glushkov's construction, and then the subset construction. A set of positions is an integer's bits."""

    def __init__(self, flags: str, max_steps: float) -> None:
        self._flags = flags
        self._steps_left = max_steps
        self._follow = [0]
        self._positions: dict[str, int] = {}
        self._exact = True

    def _spend(self, work: int) -> None:
        self._steps_left -= work
        if self._steps_left < 0:
            raise TooCostly

    def is_small(self, tree: _Term, anchored: bool) -> bool:
        try:
            self._add(tree, 1)
            symbols = self._symbols()
            seen, todo = {1}, [1]
            while todo:
                state = todo.pop()
                # Where this automaton only approximates the real one, a wide state may stand for very many.
                if not self._exact and state.bit_count() > _CLAMP - 4:
                    return False
                self._spend(len(symbols))
                ahead = reduce(or_, (self._follow[position] for position in self._each(state)), 0)
                found = {ahead & symbol | (not anchored) for symbol in symbols} - seen
                seen |= found
                todo += sorted(found)
        except (TooCostly, ValueError):
            return False
        return True

    def _each(self, positions: int) -> Iterator[int]:
        self._spend(positions.bit_count())
        while positions:
            yield (position := positions.bit_length() - 1)
            positions ^= 1 << position

    def _link(self, ends: int, starts: int) -> None:
        for position in self._each(ends):
            self._follow[position] |= starts

    def _add(self, term: _Term, before: int) -> int:
        """Adds a term after the positions `before`, and returns those at which it may end."""
        optional = 1 if term.high == inf else int(min(term.high - term.low, _CLAMP))
        self._exact &= term.high == inf or optional == term.high - term.low
        for _ in range(term.low):
            before = self._add_once(term, before)
        ends = before
        for _ in range(optional):
            entry = len(self._follow)
            # A position that matches nothing gathers those at which this copy may start.
            self._follow.append(0)
            before = self._add_once(term, before | 1 << entry) & ~(1 << entry)
            if term.high == inf:
                self._link(before, self._follow[entry])
            ends |= before
        return ends

    def _add_once(self, term: _Term, before: int) -> int:
        self._spend(2)
        if term.atom not in ("", "^"):
            position = 1 << len(self._follow)
            self._follow.append(0)
            self._positions[term.atom] = self._positions.get(term.atom, 0) | position
            self._link(before, position)
            return position
        ends = [reduce(lambda at, each: self._add(each, at), branch, before) for branch in term.branches]
        return before if term.is_lookaround or not ends else reduce(or_, ends)

    def _symbols(self) -> set[int]:
        """For each character, the positions that match it. The last sample stands for all beyond ASCII."""
        symbols = [0] * len(_SAMPLES)
        for atom, positions in self._positions.items():
            if len(atom) == 1 and atom.isascii() and atom != ".":
                matched = {ord(atom), ord(atom.swapcase() if "i" in self._flags else atom)}
            else:
                self._spend(200)
                matches = jsonschema_rs.validator_for({"pattern": f"{self._flags}^{atom}$"}).is_valid
                matched = {index for index, sample in enumerate(_SAMPLES) if matches(sample)}
            if _BEYOND_ASCII.search(atom):
                matched.add(len(_SAMPLES) - 1)
                self._exact = False
            for index in matched:
                symbols[index] |= positions
        return set(symbols)
