"""Any text is a key, and patterns match keys."""

import unicodedata

import pytest

import planbus
from planbus.common.key_patterns import matches
from planbus.world.keys import checked_key, declarations_for
from planbus_schemas.errors import BadInput
from planbus_schemas.facts import MAX_KEY_LENGTH, Declaration

KEYS = [
    *("a b", "a  b", " a", "a ", " ", "a.b", "a..b", ".", "a_b", "a%20b", "a/b", "/", "A", "a", "%", "_"),
    *("*", ">", "a.*", "a.>", "a/*", "a\nb", "a\r\nb", "a\tb", "a\0b", "\r\nPUB x 0\r\n", '"', "\\"),
    *("ключ", "鍵/値", "مفتاح", "कुंजी", "🔑", "\u202e"),
    *(unicodedata.normalize(form, "café") for form in ("NFC", "NFD")),
    *("k" * 1000, "k" * 999 + "j", "鍵" * 1000, "/" * 1000, "🔑" * MAX_KEY_LENGTH, "\0" * MAX_KEY_LENGTH),
]


@pytest.mark.slow
async def test_awkward_keys_work_and_never_collide(nats):
    async with planbus.connect() as client:
        world = client.world
        written = [await world.put(key, n, expect_version=0) for n, key in enumerate(KEYS)]
        for key, fact in zip(KEYS, written, strict=True):
            assert [await world.get(key)] == await world.history(key) == [fact]
            assert [f.key for f in await world.list(key)] == sorted(k for k in KEYS if k.startswith(key))
            assert await anext(world.watch(key, after=fact.revision - 1)) == fact
        await world.put_many(dict.fromkeys(KEYS, "again"), expect_versions=dict.fromkeys(KEYS, 1))
        assert list((await world.get_many(KEYS, at=len(KEYS))).values()) == written


@pytest.mark.parametrize("key", ["", None, 7, b"k", "\ud800", pytest.param("k" * 4097, id="long")])
def test_what_is_no_key_is_refused(key):
    with pytest.raises(BadInput, match="cannot be a key"):
        checked_key(key)


@pytest.mark.parametrize(
    ("pattern", "key", "expected"),
    [
        ("a", "a", True),
        ("a", "ab", False),
        ("a", "a\n", False),
        ("a/*", "a/b/c\nd", True),
        ("a/*", "a/", True),
        ("a.b", "axb", False),
        ("[a]?", "[a]?", True),
        ("*/x/*", "a/x/x/b", True),
        ("a*a", "a", False),
        ("*ab*b", "abab", True),
        ("*ab*b", "ab", False),
        pytest.param("*a" * 40 + "b", "a" * 4000, False, id="no backtracking"),
    ],
)
def test_only_a_star_is_special_in_a_pattern(pattern, key, expected):
    assert matches(pattern, key) is expected


def test_the_most_specific_pattern_comes_first():
    declared = [Declaration(pattern=pattern) for pattern in ("*", "a/b*", "b/*", "a/*", "a/b")]
    assert [each.pattern for each in declarations_for(declared, "a/b")] == ["a/b", "a/b*", "a/*", "*"]
