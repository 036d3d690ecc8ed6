"""Estimates the cost of checking a value before jsonschema-rs is called, as a check cannot be interrupted.

The cost is counted in *steps*: one is a plain subschema on one value, which takes some 40 ns. Every
alternative is taken to be tried, unless a tag rules it out. The count depends only on the schema and
the value.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import chain
from math import inf
from typing import Any, NamedTuple

import msgspec

from planbus.common.json_values import KeyPath
from planbus.common.jsonschema.keywords import OF_NUMBERS
from planbus.common.jsonschema.patterns import Pattern, TooCostly
from planbus.common.jsonschema.subschemas import Graph, Subschema, copy_weight, tags_in, uniqueness_steps
from planbus.common.text import path_text

# The library remembers the verdicts of references, so recursion repeats only a little of their work.
# It does not remember their errors.
_MAX_REPEATS = 4
# The cost of each subschema that this module visits.
_PYTHON_STEPS = 20
# The cost of each set of values that have the same tags.
_GROUP_STEPS = 200
# To tell whether two numbers are equal, the library makes fractions of them unless both are small integers.
_FRACTION_STEPS = 50
_STEPS_PER_BYTE = 32
_DEPENDENCIES = ("dependentRequired", "dependencies")


class Budget:
    """Allows a check `base` steps, and more for each byte of the value: past `taper` steps, two a byte."""

    def __init__(self, base: float, taper: float = inf) -> None:
        self._base = base
        self._taper = taper

    def steps_for(self, value: Any) -> float:
        return self._steps(len(msgspec.json.encode(value)))

    def _steps(self, size: int) -> float:
        return self._base + min(_STEPS_PER_BYTE * size, self._taper + 2 * size)

    def covers(self, rate: float, value: Any) -> bool:
        """Whether the value can be checked at this many steps for each byte."""
        if rate <= (_STEPS_PER_BYTE if self._taper == inf else 2):
            return True
        return rate < inf and rate * (size := len(msgspec.json.encode(value))) <= self._steps(size)

    def spend(self, steps: float) -> None:
        """Does nothing, as each check gets a plain budget in full."""

    def steps_to_explain(self, value: Any) -> float:
        return self.steps_for(value)


class SharedBudget(Budget):
    """One budget for many checks of the same few values, none of which may change meanwhile."""

    def __init__(self, each: Budget, together: float) -> None:
        self._each = each
        self._left = self._left_to_explain = together
        self._steps_by_value: dict[int, tuple[Any, float]] = {}

    def steps_for(self, value: Any) -> float:
        if id(value) not in self._steps_by_value:
            self._steps_by_value[id(value)] = value, self._each.steps_for(value)
            self._left += self._steps_by_value[id(value)][1]
        return max(0, min(self._left, self._steps_by_value[id(value)][1]))

    def covers(self, rate: float, value: Any) -> bool:
        return False

    def spend(self, steps: float) -> None:
        self._left -= steps

    def steps_to_explain(self, value: Any) -> float:
        """Counted separately, so that explaining one verdict never changes another."""
        self.steps_for(value)
        max_steps = self._steps_by_value[id(value)][1] if self._left_to_explain > 0 else 0
        self._left_to_explain -= max_steps
        return max_steps


#: For the schemas of tools, rules, grants, declarations and questions.
DEFAULT_BUDGET = Budget(2_500_000)
#: For those of a plan, which anybody may send, and which a router checks for each of many steps.
PLAN_BUDGET = Budget(50_000, taper=5_000_000)


@dataclass(slots=True)
class CheckMeter:
    """Adds up the steps of many checks, each of which is within its own budget."""

    steps: float = 0


#: If a caller has set a meter here, every check adds its steps to it.
CHECK_METER: ContextVar[CheckMeter | None] = ContextVar("CHECK_METER", default=None)


class Estimate(NamedTuple):
    steps: float
    #: The path of a pattern on which the library will give up.
    unfinished: KeyPath | None


_Reached = dict[Subschema, int]
_TagValues = dict[str, str]
_Tags = dict[Subschema, tuple[str, str]]
#: The tags that an object has, by their names.
_Tagged = tuple[tuple[str, str], ...]
#: Values that are still to be visited, grouped by the subschemas that reach them.
_Pending = list[tuple[_Reached, list[Any]]]


@dataclass(eq=False, slots=True)
class _Position:
    """The subschemas that apply at one position in a value, and what they cost there."""

    errors: float = 0
    per_value: float = 0
    per_member: float = 0
    per_character: float = 0
    comparisons: float = 0
    #: The numbers in `const` and `enum`: small integers, and the rest.
    integers: float = 0
    fractions: float = 0
    unique: float = 0
    patterns: dict[Pattern, tuple[KeyPath, int]] = field(default_factory=dict)
    members: dict[str | int, _Reached] = field(default_factory=dict)
    fields: _Reached = field(default_factory=dict)
    items: _Reached = field(default_factory=dict)
    names: _Reached = field(default_factory=dict)
    tags: dict[str, set[str]] = field(default_factory=dict)

    def member(self, key: str | int) -> _Reached:
        reached = dict(self.items if isinstance(key, int) else self.fields)
        _add(reached, self.members[key].items())
        return reached

    def tags_of(self, fields: dict[str, Any]) -> _Tagged:
        """An object's tags. Unknown ones all count as "", or each would get a position of its own."""
        return tuple(
            (name, tag if tag in known else "")
            for name, known in self.tags.items()
            if isinstance(tag := fields.get(name), str)
        )

    def add_cost(self, node: Subschema, times: int) -> None:
        keywords = node.keywords
        listed = node.listed("enum")
        self.errors += times * (1 + len(node.listed("required")) + node.quoted)
        self.per_value += times * (1 + _keyword_steps(node))
        self.per_member += times * ("properties" in keywords) * 0.25
        self.per_character += times * (
            0.01 * bool(listed or "minLength" in keywords or "maxLength" in keywords)
            + bool("format" in keywords or "contentEncoding" in keywords or "contentMediaType" in keywords)
        )
        numbers = [each for each in (keywords.get("const"), *listed) if type(each) in (int, float)]
        integers = sum(type(each) is int and each.bit_length() < 64 for each in numbers)
        self.integers += times * integers
        self.fractions += times * (len(numbers) - integers)
        self.comparisons += times * (len(numbers) + sum(key in keywords for key in OF_NUMBERS))
        self.unique += times * (keywords.get("uniqueItems") is True)
        if node.pattern:
            path, count = self.patterns.get(node.pattern, (node.path, 0))
            self.patterns[node.pattern] = path, count + times

    @property
    def is_constant(self) -> bool:
        reads = self.per_character or self.patterns or self.comparisons or self.unique
        return not (reads or self.members or self.fields or self.items or self.names)

    def rate(self) -> float:
        """The most steps for each byte of a value here, whatever it is. The smallest value has two bytes."""
        if self.unique or any(pattern.backtracks for pattern in self.patterns):
            return inf
        reading = sum(pattern.steps_per_character * times for pattern, (_, times) in self.patterns.items())
        comparing = self.comparisons * 8 + self.fractions * _FRACTION_STEPS / 2
        return max(self.per_value / 2, self.per_character + reading, comparing) + self.per_member


def _keyword_steps(node: Subschema) -> float:
    keywords = node.keywords
    steps = len(node.listed("required")) / 2 + len(node.listed("properties")) / 16
    steps += sum(len(msgspec.json.encode(keywords[key])) / 8 for key in _DEPENDENCIES if key in keywords)
    kinds = set(map(type, listed := node.listed("enum")))
    if kinds - {type(None)} == {int}:
        steps += len(listed) / 50
    elif not kinds <= {str, type(None)}:
        steps += len(msgspec.json.encode(listed)) / 4
    if isinstance(constant := keywords.get("const"), dict | list):
        steps += len(msgspec.json.encode(constant)) / 4
    steps += _FRACTION_STEPS * sum(
        _numbers_in(each) for each in (constant, *listed) if isinstance(each, dict | list)
    )
    for key in OF_NUMBERS:
        if isinstance(bound := keywords.get(key), int | float):
            steps += _digits(bound) * 6 + (60 if key == "multipleOf" and type(bound) is float else 0)
    return steps


def _numbers_in(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_numbers_in, value.values() if isinstance(value, dict) else value))
    return type(value) in (int, float)


def _digits(number: float) -> float:
    """The digits of a number that exceeds a machine word, and so is compared as a fraction. Else 0."""
    if type(number) is int:
        return number.bit_length() * 0.3 if number.bit_length() > 64 else 0
    return 100 if number and not 1e-18 < abs(number) < 1e18 else 0


def _add(reached: _Reached, more: Iterable[tuple[Subschema, int]]) -> None:
    for node, times in more:
        reached[node] = reached.get(node, 0) + times


class _Positions:
    """Builds each position once, and counts that work among the steps."""

    def __init__(self, max_steps: float, repeats: float, known: dict[Any, _Position], tags: _Tags) -> None:
        self.steps = 0.0
        self.built: dict[Any, _Position] = {}
        self.capped = False
        self._max_steps = max_steps
        self._repeats = repeats
        self._known = known
        self._tags = tags

    def spend(self, steps: float, path: KeyPath) -> None:
        self.steps += steps
        if self.steps > self._max_steps:
            where = f" at {path_text(path)}" if path else ""
            raise TooCostly(
                f"the schema{where} takes more than {self._max_steps:,.0f} steps on this value. "
                "Use a smaller value, or fewer alternatives and simpler patterns"
            )

    def position(self, start: _Reached, tagged: _Tagged = ()) -> _Position:
        key, given = (frozenset(start.items()), tagged), dict(tagged)
        if position := self._known.get(key) or self.built.get(key):
            return position
        self.built[key] = position = _Position()
        levels: defaultdict[int, _Reached] = defaultdict(dict)
        for node, times in start.items():
            levels[node.height][node] = times
        while levels:
            for node, times in levels.pop(max(levels)).items():
                below = len(node.same) + len(node.targets) + len(node.members) + len(node.fields)
                self.spend(_PYTHON_STEPS * (1 + below / 4 + len(node.listed("enum")) / 64), node.path)
                position.add_cost(node, times)
                self._propagate(node, times * node.repeats, position, levels, given)
        return position

    def _propagate(
        self, node: Subschema, times: int, position: _Position, levels: dict[int, _Reached], given: _TagValues
    ) -> None:
        for each in node.same:
            if each in self._tags:
                name, tag = self._tags[each]
                position.tags.setdefault(name, set()).add(tag)
                if given.get(name, tag) != tag:
                    position.per_value += times / 2
                    continue
            _add(levels[each.height], [(each, times)])
        for each in node.targets:
            self.capped |= times > self._repeats
            _add(levels[each.height], [(each, int(min(times, self._repeats)))])
        for key, each in node.members:
            _add(position.members.setdefault(key, {}), [(each, times)])
        for reached, nodes in (
            (position.fields, node.fields),
            (position.items, node.items),
            (position.names, node.names),
        ):
            _add(reached, ((each, times) for each in nodes))


class Costs:
    """The costs of a schema that the library has compiled, and so is well-formed."""

    def __init__(self, graph: Graph) -> None:
        self._tags = tags_in(graph)
        positions = _Positions(_PYTHON_STEPS * (100 + 8 * len(graph.nodes)), _MAX_REPEATS, {}, self._tags)
        #: The most steps for each byte of any value. For most schemas, no value need be walked.
        self.rate = inf
        try:
            self.rate = self._worst_rate(positions, graph.root)
        except TooCostly:
            positions.built.clear()
        #: Whether finding the first error costs no more than the verdict, but for the errors of alternatives.
        self.is_plain = self.rate <= _STEPS_PER_BYTE and not positions.capped
        self._known = positions.built

    def _worst_rate(self, positions: _Positions, root: Subschema) -> float:
        todo = [positions.position({root: 1})]
        seen = set(todo)
        for position in todo:
            for reached in chain(
                (position.fields, position.items, position.names), map(position.member, position.members)
            ):
                positions.spend(len(reached) * _PYTHON_STEPS / 4, ())
                if reached and (below := positions.position(reached)) not in seen:
                    seen.add(below)
                    todo.append(below)
        return max(position.rate() for position in todo)

    def estimate(self, node: Subschema, value: Any, max_steps: float, *, max_errors: float = inf) -> Estimate:
        """The cost of the verdict or, with `max_errors`, of the errors. Raises TooCostly past a bound."""
        if max_errors < inf:
            walk = _Walk(max_steps, inf, {}, {}, max_errors)
        else:
            walk = _Walk(max_steps, _MAX_REPEATS, self._known, self._tags, inf)
        todo: _Pending = [({node: 1}, [value])]
        while todo:
            # All the values at one position are taken together, so that a long list costs little here.
            todo += walk.visit(*todo.pop())
        # The library checks the whole value again for each outcome of each match that it gives up on.
        if walk.unfinished and walk.steps * 2 ** min(len(walk.unfinished), 6) > 2 * max_steps:
            raise TooCostly(backtracking_message(walk.unfinished[0]))
        return Estimate(walk.steps, next(iter(walk.unfinished), None))


class _Walk(_Positions):
    def __init__(
        self, max_steps: float, repeats: float, known: dict[Any, _Position], tags: _Tags, max_errors: float
    ) -> None:
        super().__init__(max_steps, repeats, known, tags)
        self._errors_left = max_errors
        # An error also holds its path, which has at most the longest key of each position.
        self._keys = 0.0
        self.unfinished: list[KeyPath] = []

    def visit(self, reached: _Reached, values: list[Any]) -> _Pending:
        position, path = self.position(reached), next(iter(reached)).path
        if not position.tags:
            return self._visit(position, len(reached), values, path)
        self.spend(len(values) * len(position.tags) * _PYTHON_STEPS / 2, path)
        groups = defaultdict[_Tagged, list[Any]](list)
        for value in values:
            groups[position.tags_of(value) if isinstance(value, dict) else ()].append(value)
        return [
            below
            for tagged, group in groups.items()
            for below in self._visit(self.position(reached, tagged), len(reached) + _GROUP_STEPS, group, path)
        ]

    def _visit(self, position: _Position, own: int, values: list[Any], path: KeyPath) -> _Pending:
        if self._errors_left < inf:
            self._errors_left -= position.errors * (len(values) * (1 + self._keys) + copy_weight(values))
        self.spend(position.per_value * len(values) + own if self._errors_left >= 0 else inf, path)
        if position.is_constant:
            return []
        kinds = set(map(type, values))

        def of(*wanted: type) -> list[Any]:
            matching = {kind for kind in kinds if issubclass(kind, wanted)}
            if matching == kinds:
                return values
            return [v for v in values if type(v) in matching] if matching else []

        if (position.per_character or position.patterns) and (texts := of(str)):
            self._read(position, texts, path)
        if position.comparisons and (numbers := of(int, float)):
            floats = list(map(type, numbers)).count(float) if position.integers and float in kinds else 0
            self.spend(
                _FRACTION_STEPS * (position.fractions * len(numbers) + position.integers * floats), path
            )
            sizes = list(filter(None, map(abs, numbers)))
            is_extreme = sizes and (_digits(min(sizes)) or _digits(max(sizes)))
            self.spend(
                len(sizes) + (position.comparisons * 6 * sum(map(_digits, sizes)) if is_extreme else 0), path
            )
        below = self._items(position, of(list, tuple), path) + self._fields(position, of(dict), path)
        return [each for each in below if all(each)]

    def _count(self, members: int, steps: float, path: KeyPath) -> None:
        self.spend(members * steps if members <= self._errors_left else inf, path)

    def _read(self, position: _Position, texts: list[str], path: KeyPath) -> None:
        length = sum(map(len, texts))
        self.spend(position.per_character * length, path)
        for pattern, (at, times) in position.patterns.items():
            if not pattern.backtracks:
                read = min(length, pattern.reach * len(texts))
                self.spend(times * (len(texts) + read * pattern.steps_per_character), (*at, "pattern"))
                continue
            at = at if at[-1:] == ("patternProperties",) else (*at, "pattern")
            self.steps += times * pattern.initial_steps(texts)
            if self.steps > self._max_steps:
                raise TooCostly(backtracking_message(at))
            for text, count in Counter(pattern.undecided(texts)).items():
                steps, finishes = pattern.trial_match(text, (self._max_steps - self.steps) / times / count)
                self.steps += steps * times * count + _PYTHON_STEPS
                self.unfinished += [at] * (not finishes)
                if self.steps > self._max_steps:
                    raise TooCostly(backtracking_message(at))

    def _items(self, position: _Position, lists: list[Any], path: KeyPath) -> _Pending:
        if not lists:
            return []
        self._count(sum(map(len, lists)) if position.items or position.unique else 0, 0.5, path)
        for items in lists if position.unique else ():
            self.spend(position.unique * uniqueness_steps(items), (*path, "uniqueItems"))
        listed = min(sum(isinstance(key, int) for key in position.members), max(map(len, lists)))
        columns: list[list[Any]] = [[] for _ in range(listed)]
        for items in lists if listed else ():
            for column, item in zip(columns, items, strict=False):
                column.append(item)
        below = [(position.member(index), column) for index, column in enumerate(columns)]
        if position.items:
            below.append((position.items, list(chain.from_iterable(items[listed:] for items in lists))))
        return below

    def _fields(self, position: _Position, objects: list[Any], path: KeyPath) -> _Pending:
        if not (objects and (position.members or position.fields or position.names)):
            return []
        self._count(sum(map(len, objects)), 2 + position.per_member, path)
        if self._errors_left < inf:
            self._keys += max(map(len, chain.from_iterable(objects)), default=0) / 10_000
        columns: dict[str | int, list[Any]] = defaultdict(list)
        others: list[Any] = []
        for each in objects:
            for name, member in each.items():
                (columns[name] if name in position.members else others).append(member)
        self.spend(len(columns) * len(position.fields), path)
        below = [(position.member(name), column) for name, column in columns.items()]
        names = list(chain.from_iterable(objects)) if position.names else []
        return [*below, (position.fields, others), (position.names, names)]


def backtracking_message(path: KeyPath) -> str:
    return (
        f"the pattern at {path_text(path)} takes too many steps on this text. "
        "Shorten the text, or write the pattern with no look-around or back-reference"
    )
