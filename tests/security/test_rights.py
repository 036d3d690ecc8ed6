import itertools

from planbus_bus.access.rights import Permission, covers


def test_a_permission_allows_what_its_patterns_cover():
    subjects = [".".join(words) for size in (1, 2, 3) for words in itertools.product("ab*", repeat=size)]
    patterns = [">", *(f"{each}{tail}" for each in subjects[:6] for tail in ("", ".>"))]
    for pair, subject in itertools.product(itertools.combinations(patterns, 2), subjects):
        covered = any(covers(pattern, subject) for pattern in pair)
        assert Permission(allow=pair).allows(subject) == covered != Permission(deny=pair).allows(subject)
