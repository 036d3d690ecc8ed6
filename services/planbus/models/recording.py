"""Records a model's replies in a file, and replays them with no key and no network."""

import asyncio
import hashlib
import json
import os
import threading
from collections import Counter
from itertools import zip_longest
from pathlib import Path

import msgspec

from planbus.common.documents import read_document
from planbus.common.files import file_name
from planbus.common.text import preview, printable
from planbus.models.chat import Chat, FunctionCall, ModelError, Prompt, Reply
from planbus.models.faults import without_keys
from planbus.models.text_calls import as_messages, definition_text
from planbus_schemas.errors import BadInput
from planbus_schemas.outcomes import Cost

_VERSION = 1
_WRITING = threading.Lock()


class _Reply(msgspec.Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    model: str
    text: str
    calls: tuple[FunctionCall, ...] = ()
    cut: bool = False
    tokens: int = 0
    usd: float = 0.0


class _Entry(msgspec.Struct, forbid_unknown_fields=True):
    #: A digest of the whole prompt, with its schema or functions.
    key: str
    #: The prompt's lines, for people to read and for telling what has changed.
    prompt: list[str]
    replies: list[_Reply]


class _File(msgspec.Struct, forbid_unknown_fields=True):
    planbus_recording: int
    prompts: list[_Entry]


class Recorder:
    """Asks a model, and writes each reply to a file. What the file holds for other prompts is kept."""

    def __init__(self, model: Chat, path: str | os.PathLike[str]) -> None:
        self._model = model
        self._path = Path(path)
        self._recorded: dict[str, _Entry] = {}
        # Fail before a reply is paid for, if the file is no recording or cannot be written.
        self._save()

    async def ask(self, prompt: Prompt) -> Reply:
        reply = await self._model.ask(prompt)
        try:
            await asyncio.to_thread(self._record, prompt, reply)
        except BadInput as error:
            raise ModelError(str(error), final=True, cost=reply.cost) from None
        return reply

    def _record(self, prompt: Prompt, reply: Reply) -> None:
        text, cost, key = without_keys(reply.text), reply.cost, _key(prompt)
        calls = tuple(FunctionCall(call.name, without_keys(call.arguments)) for call in reply.calls)
        with _WRITING:
            entry = self._recorded.setdefault(key, _Entry(key, _lines(prompt), []))
            entry.replies.append(
                _Reply(
                    model=reply.model, text=text, calls=calls, cut=reply.cut, tokens=cost.tokens, usd=cost.usd
                )
            )
        self._save()

    def _save(self) -> None:
        with _WRITING:
            try:
                path = self._path.resolve()
                is_new = not path.exists() or (path.is_file() and not path.stat().st_size)
                entries = ({} if is_new else _read(self._path)) | self._recorded
                # Sorted, so that the order in which replies came makes no difference to the file.
                file = _File(_VERSION, sorted(entries.values(), key=lambda entry: (entry.prompt, entry.key)))
                path.parent.mkdir(parents=True, exist_ok=True)
                draft = path.with_name(f".{path.name}.{os.getpid()}")
                draft.write_bytes(msgspec.json.format(msgspec.json.encode(file), indent=1) + b"\n")
                draft.replace(path)
            except OSError as error:
                where = f"Cannot write {file_name(self._path, 'recording')}"
                raise BadInput(f"{where}: {error.strerror}. Check the path and its permissions.") from None


class Replayer:
    """Stands in for a model. A prompt gets its recorded replies in order, and then the last one again."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path)
        self._entries = _read(self._path)
        self._asked: Counter[str] = Counter()

    async def ask(self, prompt: Prompt) -> Reply:
        entry = self._entries.get(_key(prompt))
        if entry is None:
            change = _describe_difference(_lines(prompt), [entry.prompt for entry in self._entries.values()])
            missed = f"The recording {printable(str(self._path), 500)} has no reply to this prompt."
            raise ModelError(f"{missed} {change} Record it again, with a model.", final=True)
        reply = entry.replies[min(self._asked[entry.key], len(entry.replies) - 1)]
        self._asked[entry.key] += 1
        return Reply(reply.text, reply.cut, Cost(reply.usd, reply.tokens), reply.model, reply.calls)


def _key(prompt: Prompt) -> str:
    whole = [_parts(prompt), prompt.schema]
    return hashlib.sha256(json.dumps(whole, sort_keys=True).encode()).hexdigest()[:32]


def _parts(prompt: Prompt) -> list[tuple[str, str]]:
    functions = [("functions", "\n".join(map(definition_text, prompt.functions)))] * bool(prompt.functions)
    return [
        ("system", prompt.system),
        *functions,
        *((it.role, it.content) for it in as_messages(prompt.turns)),
    ]


def _lines(prompt: Prompt) -> list[str]:
    return without_keys("\n".join(f"[{role}]\n{text}" for role, text in _parts(prompt))).split("\n")


def _describe_difference(lines: list[str], recorded: list[list[str]]) -> str:
    """How a prompt differs from the recorded one that is most like it."""
    if not recorded:
        return "It holds no replies at all."
    own = set(lines)
    nearest = min(recorded, key=lambda other: len(own.symmetric_difference(other)))
    for now, then in zip_longest(lines, nearest):
        if now != then:
            same = next((at for at, (a, b) in enumerate(zip_longest(now or "", then or "")) if a != b), 0)
            start = max(same - 30, 0)
            now, then = ("nothing" if line is None else preview(line[start:]) for line in (now, then))
            return f"The nearest has {then} where this one has {now}."
    return "The nearest has the same text but another schema, so a tool's arguments may have changed."


def _read(path: Path) -> dict[str, _Entry]:
    data = read_document(path, "recording")
    where = f"Cannot read {file_name(path, 'recording')}"
    version = data.get("planbus_recording") if isinstance(data, dict) else None
    if version is None:
        raise BadInput(f"{where}: it is some other kind of file. Check the path.")
    if version != _VERSION:
        raise BadInput(
            f"{where}: it is version {preview(version, 20)}, not {_VERSION}. Upgrade planbus, or delete it."
        )
    try:
        entries = msgspec.convert(data, _File).prompts
    except msgspec.ValidationError as error:
        raise BadInput(f"{where}: {printable(str(error), 200)}. Fix it, or record to a new file.") from None
    return {entry.key: entry for entry in entries if entry.replies}
