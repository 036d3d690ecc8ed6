"""The one redactor: replaces known secrets in text, however they are escaped, encoded or cut. Pure.

Escapes can be mixed and nested in more ways than can be listed, so the text is unescaped and then searched.
Encodings that replace every character, such as base64, are computed from the secret instead.
"""

import base64
import heapq
import html
import json
import re
import string
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple
from urllib.parse import quote_plus

from planbus.common.json_values import is_scalar
from planbus.common.jsonschema.keywords import SCHEMAS_BY_NAME
from planbus.common.text import MASK

_KEY_VARIABLE = re.compile(r"[A-Z0-9_]*(KEY|TOKEN|SECRET|PASSWORD)")

#: Anything shorter is in too many other words to be hidden as part of one.
MIN_SECRET_LENGTH = 4
# A variable with a shorter value holds a placeholder such as "none".
_MIN_KEY_LENGTH = 8
# This much of a secret's start identifies it, even with no ellipsis to show that the rest was cut.
_PREFIX_LENGTH = 12
_MAX_TAIL_LENGTH = 64
# A text may have this many candidate matches, and one more for each so many of its characters.
# Past that, all the rest of the text is hidden without being searched.
_MAX_CANDIDATES, _CHARACTERS_PER_CANDIDATE = 200_000, 32
# Up to here, one `str.find` for each prefix is quicker than one look-up for each character.
_FEW_PREFIXES = 64
_MAX_LAYERS = 6

_BYTE = r"(?:%|\\++x)"
_ESCAPE = re.compile(
    rf"""(?=[%\\&\r\n])(?:
      (?P<utf8>{_BYTE}(?i:[c-f][0-9a-f])(?:{_BYTE}(?i:[89ab][0-9a-f])){{1,3}})
    | (?P<utf16>\\++u(?i:d[89ab][0-9a-f]{{2}})\\++u(?i:d[c-f][0-9a-f]{{2}}))
    | (?P<code>{_BYTE}(?i:[0-9a-f]{{2}})|\\++u(?i:[0-9a-f]{{4}})|\\++U00(?i:(?:0[0-9a-f]|10)[0-9a-f]{{4}}))
    | (?P<cut>(?:%\w?|&\#?\w{{0,8}}|\\++[uUx]\w{{0,7}})(?=…|\.\.\.))
    | (?P<letter>\\++[nrtbf]?)
    | (?P<entity>&(?:\#[0-9]{{1,7}}|\#[xX](?i:[0-9a-f]{{1,6}})|[A-Za-z]{{2,8}});)
    | (?P<wrap>(?<=[A-Za-z0-9+/]{{60}})\r?\n)
    )""",
    re.VERBOSE,
)
_IN_ESCAPES = string.ascii_letters + string.digits + "%\\&#;\r"
_ESCAPE_START = re.compile(r"[%\\&\r]")
_LETTERS = {"n": "\n", "r": "\r", "t": "\t", "b": "\b", "f": "\f"}
_ELLIPSIS = re.compile(r"…|\.\.\.\.*")
# A cut may go through an escape, and leave its first characters.
_MARKED_CUT = re.compile(
    r"""([%&\\uUx\x80-\xff\ud800-\udbff][%&\\#\w\x80-\xff\ud800-\udbff]{0,10}?)?["']? ?\[?(?:…|\.\.\.)"""
)
_UNMARKED_CUT = re.compile(r"""[\s"'`)\]}>]|\Z""")
_BASE64_END = re.compile(r"[\w+/-]?={0,2}", re.ASCII)
_URL_SAFE = str.maketrans("+/", "-_")
# A secret number, however short, is hidden where it is the value of a field.
_FIELD = re.compile(r'(?<=": )-?[0-9][0-9.]*')
# The keywords of JSON Schema that hold text which bears on validation.
_ASSERTIONS = frozenset((
    "type", "enum", "const", "required", "dependentRequired", "pattern", "format", "contentEncoding",
    "contentMediaType", "$schema", "$id", "id", "$ref", "$anchor", "$dynamicRef", "$dynamicAnchor",
    "$recursiveRef",
))  # fmt: skip


class _Match(NamedTuple):
    start: int
    end: int
    label: str


class _Ordered(NamedTuple):
    forms: list[str]
    #: The end of each form, reversed.
    tails: list[str]


class Redactor:
    """The secrets that are known so far. It is false while there are none.

    One thread may add to it while another redacts, so readers iterate over copies.
    """

    def __init__(self) -> None:
        self._values: dict[str | int | float, str] = {}
        self._numbers: set[str] = set()
        self._short: set[str] = set()
        # Each way in which a secret may be written, with the text that replaces it.
        self._forms: dict[str, str] = {}
        self._base64: set[str] = set()
        # The lengths of the forms, by their first characters.
        self._prefixes: dict[str, set[int]] = {}
        self._sizes: set[int] = set()
        self._longest = 0
        self._ordered = _Ordered([], [])

    def __bool__(self) -> bool:
        return bool(self._values)

    def include(self, secret: str | int | float, label: str = MASK) -> None:
        """From now on, `label` is shown in place of the secret."""
        if secret in ("", MASK) or secret in self._values:
            return
        self._values[secret] = label
        text = str(secret)
        if not isinstance(secret, str):
            self._numbers.add(text)
        if len(text) < MIN_SECRET_LENGTH:
            self._short.add(text)
            forms = {f'"{text}"', f"'{text}'"} if isinstance(secret, str) else set()
        else:
            encoded = _base64_forms(text)
            self._base64 |= encoded
            forms = _text_forms(text) | encoded
        for form in forms.difference(self._forms):
            self._forms[form] = label
            self._prefixes.setdefault(form[:_PREFIX_LENGTH], set()).add(len(form))
            self._longest = max(self._longest, len(form))
            self._sizes.add(min(len(form), _PREFIX_LENGTH))

    def holds(self, value: Any) -> bool:
        return is_scalar(value) and value in self._values

    def text(self, text: str, limit: int | None = None) -> str:
        """With `limit`, a longer text is cut there and ends in "…", and the rest of it is never read."""
        if limit is not None and len(text) > limit:
            # Redacted with a margin, so that a cut through a secret's first characters shows none of them.
            shown = self.text(text[: limit + 256] + "…" * (len(text) > limit + 256))
            return shown if len(shown) <= limit else shown[:limit] + "…"
        if self._numbers:
            text = _FIELD.sub(lambda found: MASK if found[0] in self._numbers else found[0], text)
        return _replaced(text, self._find(text), 0, len(text)) if self._forms else text

    def settled(self, text: str, start: int = 0, *, last: bool = False) -> tuple[str, int]:
        """The redacted text from `start` as far as no more text can alter it, and where that ends."""
        if not self._forms:
            return text[start:], len(text)
        matches, end = self._find(text), len(text) if last else self._open_from(text)
        for match in () if last else sorted(matches, reverse=True):
            if match.start < end < match.end or match.end == end == len(text):
                end = match.start
        end = max(end, start)
        within = [
            it._replace(start=max(it.start, start))
            for it in matches
            if max(it.start, start) < min(it.end, end)
        ]
        return _replaced(text, within, start, end), end

    def _open_from(self, text: str) -> int:
        """Where the text's end may be the start of a secret, or of an escape."""
        escape = _ESCAPE_START.search(text, len(text.rstrip(_IN_ESCAPES)))
        starts, forms = [escape.start() if escape else len(text)], self._ordered.forms
        layers = _layers(text[: starts[0]])
        for layer, outer in (text, []), (layers[0], []), (layers[-1], layers[:-1]):
            for at in range(max(len(layer) - self._longest, 0), len(layer)):
                if _starts_any(forms, layer[at : at + _PREFIX_LENGTH]) and _starts_any(forms, layer[at:]):
                    found = [_Match(at, len(layer), MASK)]
                    for each in reversed(outer):
                        found = _before_unescaping(each, found)
                    starts.append(found[0].start)
                    break
        return min(starts)

    def _find(self, text: str) -> list[_Match]:
        if len((known := self._ordered).forms) < len(self._forms):
            new = list(islice(self._forms, len(known.forms), None))
            tails = [form[-_MAX_TAIL_LENGTH:][::-1] for form in new]
            self._ordered = _Ordered(sorted(known.forms + new), sorted(known.tails + tails))
        matches = list(self._matches(text))
        if len(layers := _layers(text)) > 1 and (escaped := list(self._matches(layers[-1]))):
            for layer in reversed(layers[:-1]):
                escaped = _before_unescaping(layer, escaped)
            matches += escaped
        return matches

    def message(self, text: str) -> str:
        """As `text`, for a message about a call's arguments, where even a short secret is hidden."""
        text = self.text(text)
        for short in list(self._short):
            text = re.sub(rf"(?<![\w\[]){re.escape(short)}(?!\w)", MASK, text)
        return text

    def value(self, value: Any) -> Any:
        """A copy of a JSON value, of the same shape."""
        if not self._values:
            return value
        text = lru_cache(maxsize=4096)(self.text) if isinstance(value, dict | list | tuple) else self.text

        def redacted(value: Any) -> Any:
            if isinstance(value, dict):
                return {text(str(key)): redacted(member) for key, member in value.items()}
            if isinstance(value, list | tuple):
                return [redacted(member) for member in value]
            if self.holds(value):
                return self._values[value]
            return text(value) if isinstance(value, str) else value

        return redacted(value)

    def _matches(self, text: str) -> Iterator[_Match]:
        budget = _MAX_CANDIDATES + len(text) // _CHARACTERS_PER_CANDIDATE
        for start, is_ellipsis in heapq.merge(*self._candidates(text)):
            if budget < 0:
                yield _Match(max(start - 2 * _PREFIX_LENGTH, 0), len(text), MASK)
                return
            if is_ellipsis:
                budget -= 2
                yield from self._around_ellipsis(text, start)
            else:
                form, size = self._nearest(text, start)
                budget -= 1 + size // 256
                yield from self._match_at(text, start, form, size)

    def _candidates(self, text: str) -> list[Iterator[tuple[int, bool]]]:
        """Where a form may start, and where each ellipsis does. Each iterator is in order."""
        found: list[Iterator[tuple[int, bool]]]
        if len(self._prefixes) <= _FEW_PREFIXES:
            found = [_occurrences(text, prefix) for prefix in list(self._prefixes) if prefix in text]
        else:
            found = [self._windows(text, size) for size in sorted(self._sizes)]
        if "…" in text or "..." in text:
            found.append((ellipsis.start(), True) for ellipsis in _ELLIPSIS.finditer(text))
        return found

    def _windows(self, text: str, size: int) -> Iterator[tuple[int, bool]]:
        prefixes = self._prefixes
        return ((at, False) for at in range(len(text) - size + 1) if text[at : at + size] in prefixes)

    def _nearest(self, text: str, start: int) -> tuple[str, int]:
        """The form that has the longest common prefix with the text from `start`, and that length."""
        length = 64
        while True:
            form, size = _longest_common_prefix(self._ordered.forms, text[start : start + length])
            if size < length:
                return form, size
            length *= 4

    def _match_at(self, text: str, start: int, form: str, size: int) -> Iterator[_Match]:
        end = start + size
        if size < len(form) and size >= MIN_SECRET_LENGTH:
            if cut := _MARKED_CUT.match(text, end):
                yield _Match(start, max(end, cut.end(1)), self._forms[form])
            elif size >= _PREFIX_LENGTH and _UNMARKED_CUT.match(text, end):
                yield _Match(start, end, self._forms[form])
        keys = {text[start : start + length] for length in list(self._sizes)}
        lengths = {length for key in keys for length in list(self._prefixes.get(key, ())) if length <= size}
        for length in sorted(lengths, reverse=True):
            if (candidate := text[start : (end := start + length)]) not in self._forms:
                continue
            if candidate in self._base64:
                # The characters on either side hold some of the secret's bits.
                after = _BASE64_END.match(text, end)
                before = text[start - 1 : start].isalnum() or text[start - 1 : start] in ("+", "/", "-", "_")
                yield _Match(start - before, after.end() if after else end, self._forms[candidate])
            # A number is not hidden within a longer one.
            elif candidate.isdigit() and (text[start - 1 : start].isdigit() or text[end : end + 1].isdigit()):
                continue
            else:
                yield _Match(start, end, self._forms[candidate])
            return

    def _around_ellipsis(self, text: str, at: int) -> Iterator[_Match]:
        """A preview keeps a value's start, and pydantic's keeps its end too."""
        label, left = MASK, None
        for start in range(max(at - 2 * _PREFIX_LENGTH, 0), at - MIN_SECRET_LENGTH + 1):
            if _starts_any(self._ordered.forms, text[start : start + MIN_SECRET_LENGTH]):
                for match in self._match_at(text, start, *self._nearest(text, start)):
                    yield match
                    label, left = match.label, match.start if match.end >= at else left
        ellipsis = _ELLIPSIS.match(text, at)
        after = ellipsis.end() if ellipsis else at
        backwards = text[after : after + _MAX_TAIL_LENGTH][::-1]
        for skipped in range(len(backwards) - MIN_SECRET_LENGTH + 1):
            if _starts_any(self._ordered.tails, backwards[skipped:]):
                yield _Match(after if left is None else left, after + len(backwards) - skipped, label)
                return


def _replaced(text: str, matches: list[_Match], copied: int, stop: int) -> str:
    pieces = []
    for start, end, label in sorted(matches, key=lambda match: (match.start, -match.end)):
        # Secrets that overlap are hidden as one.
        pieces += [text[copied:start], label] if start >= copied else []
        copied = max(copied, end)
    return "".join([*pieces, text[copied:stop]])


class StreamRedactor:
    """Redacts a text that comes in pieces. What may be the start of a secret is held back."""

    def __init__(self, redactor: Redactor) -> None:
        self._redactor = redactor
        # The end of what has been given out, which says where base64 was wrapped, and then what is held.
        self._text, self._start = "", 0

    def feed(self, text: str, *, last: bool) -> str:
        text = self._text + text
        shown, end = self._redactor.settled(text, self._start, last=last)
        self._start = min(end, _MAX_TAIL_LENGTH)
        self._text = text[end - self._start :]
        return shown


def redact_schema(schema: Any, secrets: Redactor) -> Any:
    """A JSON Schema that requires and allows just what it did, with no secret in its annotations."""
    if isinstance(schema, list):
        return [redact_schema(each, secrets) for each in schema]
    if not isinstance(schema, dict):
        return secrets.text(schema) if isinstance(schema, str) else schema
    redacted = {}
    for keyword, value in schema.items():
        if keyword in SCHEMAS_BY_NAME and isinstance(value, dict):
            # Draft 7's `dependencies` has lists of required names among its schemas.
            value = {k: v if isinstance(v, list) else redact_schema(v, secrets) for k, v in value.items()}
        elif keyword in ("default", "examples"):
            # One of the listed values gives nothing away, and a placeholder would not be among them.
            value = value if schema.keys() & {"enum", "const"} else secrets.value(value)
        elif keyword not in _ASSERTIONS:
            value = redact_schema(value, secrets)
        redacted[keyword] = value
    return redacted


def keys_in(environ: Mapping[str, str]) -> Redactor:
    """A redactor that replaces each API key with its variable's name. It is shared, so add nothing to it."""
    return _keys(
        tuple((name, environ.get(name, "")) for name in list(environ) if _KEY_VARIABLE.fullmatch(name))
    )


@lru_cache(maxsize=1)
def _keys(variables: tuple[tuple[str, str], ...]) -> Redactor:
    redactor = Redactor()
    for name, value in variables:
        if len(key := value.strip()) >= _MIN_KEY_LENGTH:
            redactor.include(key, f"<{name}>")
    return redactor


def _text_forms(secret: str) -> set[str]:
    forms = {secret, secret.strip(), " ".join(secret.split()), secret.replace(" ", "+")}
    # As a plan, a shell, SQL and CSV quote it.
    quoting = [("${", "$${"), ("'", "'\"'\"'"), ("'", "'\\''"), ("'", "''"), ('"', '""')]
    forms |= {secret.replace(plain, quoted) for plain, quoted in quoting}
    forms |= {line for line in map(str.strip, secret.splitlines()) if len(line) >= _PREFIX_LENGTH}
    forms |= {_layers(form)[-1] for form in forms}
    if len(data := secret.encode(errors="replace")) >= _PREFIX_LENGTH // 2:
        forms |= {data.hex(), data.hex().upper()}
    return {form for form in forms if len(form) >= MIN_SECRET_LENGTH}


def _base64_forms(secret: str) -> set[str]:
    """The characters that depend on the secret alone, at each of the three offsets that it may have."""
    # Basic auth has Latin-1 or form encoding inside its base64, and a JWT has JSON.
    texts = {secret, _layers(secret)[-1], quote_plus(secret, errors="replace"), json.dumps(secret)[1:-1]}
    forms = set()
    for data in {text.encode(errors="replace") for text in texts} | {secret.encode("latin-1", "ignore")}:
        for offset, skipped in enumerate((0, 2, 3)):
            form = base64.b64encode(bytes(offset) + data).decode()[skipped : (offset + len(data)) * 4 // 3]
            forms |= {form, form.translate(_URL_SAFE)}
    return {form for form in forms if len(form) >= MIN_SECRET_LENGTH}


def _layers(text: str) -> list[str]:
    """The text, and what each round of unescaping makes of it."""
    layers = [text]
    while len(layers) <= _MAX_LAYERS and any(char in text for char in "%\\&\n"):
        if (text := _ESCAPE.sub(_unescaped, text)) == layers[-1]:
            break
        layers.append(text)
    return layers


def _unescaped(escape: re.Match[str]) -> str:
    return _meaning(escape.lastgroup, escape[0][-64:])


@lru_cache(maxsize=4096)
def _meaning(kind: str | None, escape: str) -> str:
    """Any number of backslashes reads as one, which undoes every layer of JSON and `repr` at once."""
    if kind == "entity":
        return html.unescape(escape)
    if kind in ("cut", "wrap"):
        return ""
    if kind == "letter":
        return _LETTERS.get(escape[-1], "")
    digits = re.sub(r"[^0-9a-fA-F]", "", escape)
    if kind == "code":
        return chr(int(digits, 16))
    try:
        return bytes.fromhex(digits).decode("utf-8" if kind == "utf8" else "utf-16-be")
    except ValueError:
        return "".join(chr(byte) for byte in bytes.fromhex(digits[: len(digits) // 2 * 2]))


def _before_unescaping(text: str, matches: list[_Match]) -> list[_Match]:
    """Maps matches in the unescaped text back to positions in `text`."""
    # A match runs from the start of its first character's source to the end of its last one's.
    wanted = sorted({at for match in matches for at in (match.start, match.end - 1)}, reverse=True)
    sources: dict[int, tuple[int, int]] = {}
    shift, last = 0, wanted[0]
    for escape in _ESCAPE.finditer(text):
        start, size = escape.start() - shift, len(meaning := _unescaped(escape))
        while wanted and wanted[-1] < start + size:
            at = wanted.pop()
            sources[at] = (at + shift, at + shift + 1) if at < start else escape.span()
        if escape.lastgroup == "cut" and start - 1 in sources:
            sources[start - 1] = sources[start - 1][0], escape.end()
        if start > last:
            break
        shift += len(escape[0]) - len(meaning)
    sources |= {at: (at + shift, at + shift + 1) for at in wanted}
    return [_Match(sources[start][0], sources[end - 1][1], label) for start, end, label in matches]


def _occurrences(text: str, prefix: str) -> Iterator[tuple[int, bool]]:
    at = -1
    while (at := text.find(prefix, at + 1)) >= 0:
        yield at, False


def _starts_any(ordered: list[str], prefix: str) -> bool:
    at = bisect_left(ordered, prefix)
    return at < len(ordered) and ordered[at].startswith(prefix)


def _longest_common_prefix(ordered: list[str], text: str) -> tuple[str, int]:
    def common_length(form: str) -> int:
        sizes = range(1, min(len(form), len(text)) + 1)
        return bisect_left(sizes, True, key=lambda size: not text.startswith(form[:size]))

    at = bisect_left(ordered, text)
    return max(
        ((form, common_length(form)) for form in ordered[max(at - 1, 0) : at + 1]), key=lambda it: it[1]
    )
