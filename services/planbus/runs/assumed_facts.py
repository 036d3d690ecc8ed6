"""The facts that a task assumes, as it last read them."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from planbus_schemas.facts import Fact, Relied


@dataclass(slots=True, eq=False)
class AssumedFacts:
    #: By key. None until the key is read, and for a key that has no fact.
    facts: dict[str, Fact | None] = field(default_factory=dict)
    has_read: bool = False

    def add(self, keys: list[str]) -> None:
        self.facts = dict.fromkeys(keys) | self.facts

    def on_read(self, facts: Mapping[str, Fact | None]) -> None:
        self.facts, self.has_read = {key: facts[key] for key in self.facts}, True

    def versions(self) -> list[Relied]:
        if not self.facts:
            return []
        return [
            Relied(key, fact.version, fact.revision, fact.scope) if fact else Relied(key)
            for key, fact in self.facts.items()
        ]
