"""Reads JSON or YAML 1.2, such as a plan or a policy, as plain JSON data, and writes such data as YAML."""

import io
import json
import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from planbus.common.files import MAX_FILE_BYTES, decode_text, file_name, read_text, unreadable
from planbus.common.json_values import check_json, json_copy
from planbus.common.text import preview, printable
from planbus_schemas.errors import BadInput

_MAX_DEPTH = 200
_MAX_ALIASED_VALUES = 1_000_000

_JSON_TOKEN = re.compile(r'("(?:[^"\\]|\\.)*+")(\s*:)?|[\[\]{}]|NaN|-?Infinity|-?[0-9][0-9.eE+-]*')

# YAML 1.2's core schema, but digits with a leading zero stay text: as a number, 007 would lose them.
_INTEGER = re.compile(r"[-+]?(?:0|[1-9][0-9]*)|0o[0-7]+|0x[0-9a-fA-F]+")
_FLOAT = re.compile(r"[-+]?(?:\.[0-9]+|(?:0|[1-9][0-9]*)(?:\.[0-9]*)?)(?:[eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN)")
_CONSTANTS = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL")),
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
}
_ODD_SPACE = re.compile(r"(?:^ *-?|:)\xa0", re.MULTILINE)
_STANDARD = "tag:yaml.org,2002:"
_TAGS: dict[str, tuple[type, ...]] = {
    "null": (type(None),),
    "bool": (bool,),
    "int": (int,),
    "float": (float, int),
    "map": (dict,),
    "seq": (list,),
}
# Text that no version of YAML takes for a number, a date, a boolean or null, and so needs no quotes.
_UNAMBIGUOUS = re.compile(r"(?!(?i:null|true|false|yes|no|on|off|y|n)$)(?:[^\W\d]|[$/]|\.\.?/)")


class _Fault(Exception):
    def __init__(self, message: str, line: int | None = None) -> None:
        self.message = message
        self.line = line


def read_document(path: Path, what: str) -> Any:
    """The data in a file. `what` names it in messages: "plan", "policy" or "grant"."""
    text, name = read_text(path, what), file_name(path, what)
    if (data := _parse_named(text, name, only_json=path.suffix.lower() == ".json")) is None:
        raise unreadable(name, f"the file is empty. Write the {what} in it, as YAML or JSON.")
    return data


def parse_document(text: str, what: str) -> Any:
    """The data in YAML or JSON that came as text, and not in a file."""
    text = re.sub(r"\r\n?", "\n", decode_text(text.encode(), name := f"the {what}"))
    if (data := _parse_named(text, name, only_json=False)) is None:
        raise unreadable(name, "it is empty. Write it as YAML or JSON.")
    return data


def _parse_named(text: str, name: str, *, only_json: bool) -> Any:
    try:
        return _parse(text, only_json=only_json) if text.strip() else None
    except _Fault as fault:
        raise unreadable(name, fault.message, fault.line) from None


def _parse(text: str, *, only_json: bool) -> Any:
    start = text.lstrip()[:3]
    if start == "```":
        raise _Fault("it starts with a Markdown fence. Remove the lines of backticks.")
    if only_json or start[0] in "{[":
        try:
            return _parse_json(text)
        except json.JSONDecodeError as error:
            if only_json:
                cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
                fix = "JSON has double quotes, no comments and no trailing commas. Name a YAML file .yaml."
                raise _Fault(f"this is not valid JSON: {cause}. {fix}", error.lineno) from None
    return _parse_yaml(text)


def _parse_json(text: str) -> Any:
    try:
        data = json.loads(text, object_pairs_hook=unique_keys)
        if check_json(data, nesting=_MAX_DEPTH) is None:
            return data
    except json.JSONDecodeError:
        raise
    except (BadInput, ValueError, RecursionError):
        pass
    raise _locate_in_json(text)


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook` that refuses a repeated key, of which `json` would keep the last."""
    members = dict(pairs)
    if len(members) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise BadInput(f"the field {preview(key)} is repeated. Keep one of them.")
    return members


def _locate_in_json(text: str) -> _Fault:
    """The first fault of well-formed JSON. The decoder gives no line for these."""
    keys: list[dict[str, int]] = []
    line, counted = 1, 0
    for token in _JSON_TOKEN.finditer(text):
        line += text.count("\n", counted, token.start())
        counted = token.start()
        if token[0] in ("[", "{"):
            keys.append({})
            if len(keys) > _MAX_DEPTH:
                return _too_deep(line)
        elif token[0] in ("]", "}"):
            keys.pop()
        elif token[1]:
            string = _join_surrogates(json.loads(token[1]), line)
            if token[2] and string in keys[-1]:
                return _repeated(string, keys[-1][string], line)
            if token[2]:
                keys[-1][string] = line
        elif token[0].endswith(("NaN", "Infinity")):
            return _not_a_number(token[0], line)
        else:
            _plain_scalar(token[0], line)
    return _Fault("it holds a value that JSON cannot carry. Use text, finite numbers, lists and objects.")


def _too_deep(line: int) -> _Fault:
    return _Fault(f"values are nested more than {_MAX_DEPTH} levels deep. Flatten them.", line)


def _repeated(key: str, first: int, line: int) -> _Fault:
    return _Fault(f"the key {preview(key)} is repeated (first on line {first}). Keep one of them.", line)


def _not_a_number(text: str, line: int) -> _Fault:
    return _Fault(f"{printable(text, 40)} is not a number that JSON can hold. Quote it if it is text.", line)


def _join_surrogates(text: str, line: int) -> str:
    """Join the surrogate pairs that escapes such as `\\ud83d\\ude00` leave."""
    try:
        return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16")
    except UnicodeDecodeError:
        raise _Fault(f"{preview(text, 40)} holds half of a surrogate pair. Remove it.", line) from None


def _plain_scalar(text: str, line: int) -> Any:
    if text in _CONSTANTS:
        return _CONSTANTS[text]
    if text[0] not in "0123456789+-.":
        return text
    if _INTEGER.fullmatch(text):
        if len(text) > 3_000:
            raise _not_a_number(text, line)
        return int(text, 0)
    if _FLOAT.fullmatch(text) and math.isfinite(number := float(text)):
        return number
    if _FLOAT.fullmatch(text) or _NOT_FINITE.fullmatch(text):
        raise _not_a_number(text, line)
    return text


def _parse_yaml(text: str) -> Any:
    from ruamel.yaml import YAML
    from ruamel.yaml.error import YAMLError

    # The C parser, where it is installed, is many times faster but refuses some of YAML 1.2, such as
    # `{tool: team:search}`. Only its events are used, so what a scalar means is the same with both.
    readers = [YAML(typ="safe"), YAML(typ="safe", pure=True)]
    if readers[0].Parser is readers[1].Parser:
        del readers[0]
    for reader in readers:
        try:
            return _Builder().build(reader.parse(text))
        except (YAMLError, AssertionError, ValueError, OverflowError) as error:
            failure = error
    raise _syntax_fault(failure, text)


def _syntax_fault(error: Exception, text: str) -> _Fault:
    if isinstance(position := getattr(error, "position", None), int):
        character = preview(text[position : position + 1])
        message = f"the control character {character} is not allowed in YAML. Remove it."
        return _Fault(message, text.count("\n", 0, position) + 1)
    mark = getattr(error, "problem_mark", None)
    if mark is None:
        return _Fault(f"this is not valid YAML: {printable(str(error))}. Check its escapes and directives.")
    problem = printable(str(getattr(error, "problem", "")), 200)
    line = mark.line + 1
    if text[mark.index : mark.index + 1] == "\t":
        return _Fault("YAML does not allow a tab here. Use spaces.", line)
    if reference := re.match(r"\$\{[^}\n]*\}?", text[max(0, mark.index - 1) : mark.index + 100]):
        fix = f"Put the whole value in quotes, as in {preview(reference[0])}."
        return _Fault(f"inside {{…}} or […], YAML cannot read an unquoted reference. {fix}", line)
    if odd := _ODD_SPACE.search(text, 0, mark.index + 200):
        odd_line = text.count("\n", 0, odd.start()) + 1
        fix = f"Replace the no-break space on line {odd_line} with a plain one."
    elif "mapping values" in problem:
        fix = 'Put text that holds ": " in quotes, and check the indentation.'
    elif "escape" in problem:
        fix = "Put text that holds backslashes in single quotes."
    elif "cannot start any token" in problem:
        fix = "Put the value in quotes."
    else:
        opened = getattr(error, "context_mark", None)
        since = f" from line {opened.line + 1} on" if opened and opened.line + 1 < line else ""
        fix = f"Check the indentation, quotes and brackets{since}."
    return _Fault(f"this is not valid YAML: {problem} (column {mark.column + 1}). {fix}", line)


@dataclass(slots=True)
class _Node:
    """A value, with the size that it has once its aliases are written out."""

    value: Any
    line: int
    source: str | None = None
    plain: bool = False
    count: int = 1
    length: int = 0
    height: int = 0


@dataclass(slots=True)
class _OpenCollection:
    """A list or a mapping that has not ended yet."""

    node: _Node
    key: _Node | None = None
    lines: dict[str, int] = field(default_factory=dict)


class _Builder:
    """Builds JSON data from the parser's events, with no recursion.

    The library's composer recurses: in C, deep nesting crashes the process, and in Python it is far slower.
    """

    def __init__(self) -> None:
        self._open: list[_OpenCollection] = []
        self._anchors: dict[str, _Node] = {}
        self._aliased_values = 0
        self._aliased_length = 0

    def build(self, events: Iterable[Any]) -> Any:
        data = None
        for event in events:
            node = self._finished_by(event)
            if node is None:
                continue
            if self._open:
                self._append(node, self._open[-1])
            elif data is None:
                data = _value(node)
            elif node.source != "":
                raise _Fault(
                    'a second document starts here. Keep one in a file, with no "---" inside.', node.line
                )
        # The copy gives each alias a value of its own.
        return json_copy(data) if self._aliased_values else data

    def _finished_by(self, event: Any) -> _Node | None:
        kind = type(event).__name__
        if kind in ("MappingEndEvent", "SequenceEndEvent"):
            return self._open.pop().node
        if kind not in ("ScalarEvent", "AliasEvent", "MappingStartEvent", "SequenceStartEvent"):
            return None
        line = event.start_mark.line + 1
        if kind == "AliasEvent":
            return self._alias(event.anchor, line)
        if kind == "ScalarEvent":
            text = _join_surrogates(event.value, line)
            node = _Node(text, line, text, plain=not event.style, length=len(text))
        else:
            node = _Node({} if kind == "MappingStartEvent" else [], line, height=1)
            self._open.append(_OpenCollection(node))
            if len(self._open) > _MAX_DEPTH:
                raise _too_deep(line)
        if event.tag:
            _apply_tag(node, str(event.tag))
        if event.anchor:
            self._anchors[event.anchor] = node
        return node if kind == "ScalarEvent" else None

    def _alias(self, name: str, line: int) -> _Node:
        node = self._anchors.get(name)
        alias = f"*{printable(name, 60)}"
        if node is None:
            raise _Fault(f"the alias {alias} has no anchor before it. If it is text, put it in quotes.", line)
        if any(node is outer.node for outer in self._open):
            raise _Fault(f"the alias {alias} is inside its own anchor, so it never ends. Remove it.", line)
        self._aliased_values += node.count
        self._aliased_length += node.length
        if self._aliased_values > _MAX_ALIASED_VALUES or self._aliased_length > MAX_FILE_BYTES:
            raise _Fault("aliases expand to over a million values or 64 MiB. Use fewer of them.", line)
        if len(self._open) + node.height > _MAX_DEPTH:
            raise _too_deep(line)
        return replace(node, line=line)

    def _append(self, node: _Node, outer: _OpenCollection) -> None:
        parent = outer.node
        parent.count += node.count
        parent.length += node.length
        parent.height = max(parent.height, node.height + 1)
        if isinstance(parent.value, list):
            parent.value.append(_value(node))
        elif outer.key is None:
            _check_key(node, outer.lines)
            outer.key = node
        else:
            key, outer.key = outer.key, None
            if key.plain and key.source == "<<":
                _merge(parent.value, node)
            else:
                parent.value[key.source] = _value(node)


def _value(node: _Node) -> Any:
    return _plain_scalar(node.value, node.line) if node.plain else node.value


def _check_key(key: _Node, lines: dict[str, int]) -> None:
    if key.source is None:
        raise _Fault("a key must be text, not a list or a mapping. Put {{…}} in quotes.", key.line)
    if key.plain and key.source[:1].isspace():
        raise _Fault("this line is indented with a no-break or other odd space. Use plain spaces.", key.line)
    if key.source in lines:
        raise _repeated(key.source, lines[key.source], key.line)
    lines[key.source] = key.line


def _merge(members: dict[str, Any], node: _Node) -> None:
    for merged in node.value if isinstance(node.value, list) else [node.value]:
        if not isinstance(merged, dict):
            raise _Fault('"<<" merges mappings only. Give it an alias of one, or a list of them.', node.line)
        for key, value in merged.items():
            members.setdefault(key, value)


def _apply_tag(node: _Node, tag: str) -> None:
    name = tag.removeprefix(_STANDARD)
    node.plain = node.source is not None and name not in ("!", "str")
    is_text = name == "str" and node.source is not None
    if name == "!" or is_text or type(_value(node)) in _TAGS.get(name, ()):
        return
    shown = printable(tag.replace(_STANDARD, "!!"), 60)
    raise _Fault(f"the tag {shown} is not supported here. Remove it, or quote the value.", node.line)


def yaml_text(value: Any) -> str:
    """JSON data as YAML that is easy to edit, safe on a terminal, and reads back as exactly the same data."""
    from ruamel.yaml import YAML
    from ruamel.yaml.representer import SafeRepresenter

    class Representer(SafeRepresenter):
        def represent_data(self, data: Any) -> Any:
            if isinstance(data, str):
                return self.represent_scalar(f"{_STANDARD}str", data, _style_of(data))
            return super().represent_data(data)

        def ignore_aliases(self, data: Any) -> bool:
            return True

    # The C emitter neither indents lists nor writes emoji as they are.
    yaml, out = YAML(typ="safe", pure=True), io.StringIO()
    yaml.Representer, yaml.default_flow_style, yaml.width = Representer, False, 1 << 30
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.indent(sequence=4, offset=2)
    yaml.dump(value, out)
    # The library leaves some invisible characters as they are. They are all within double quotes.
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in out.getvalue())


def _style_of(text: str) -> str | None:
    """A block for several lines, if an editor that trims white space would not change them."""
    lines = text.removesuffix("\n").split("\n")
    if len(lines) > 1 and lines[0][:1].strip() and lines[-1]:
        return "|" if all(line.isprintable() and not line.endswith(" ") for line in lines) else '"'
    return None if text.isprintable() and _UNAMBIGUOUS.match(text) else '"'
