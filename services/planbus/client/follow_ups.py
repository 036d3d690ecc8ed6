"""What a follow-up inherits from the run that it follows: the conversation and the side effects."""

from collections.abc import Iterator, Mapping
from contextlib import aclosing
from typing import Any

import msgspec
from msgspec.structs import replace

from planbus.common.json_values import same
from planbus.history.reader import History
from planbus.history.related_forks import other_forks
from planbus.history.secrets import SecretCollector
from planbus.plans.secrets import Mask
from planbus.runs.side_effects import own_effects, side_effect
from planbus.runs.state import Run
from planbus.runs.views import quotes_an_error, reply_of
from planbus_bus.bus import Bus
from planbus_schemas.codes import RunStatus, StepStatus
from planbus_schemas.errors import BadInput
from planbus_schemas.intents import Message
from planbus_schemas.outcomes import SideEffect

MAX_MESSAGE_LENGTH = 8_000
MAX_CONVERSATION_LENGTH = 32_000
MAX_MESSAGES = 100
#: Of the effects older than the latest this many, only those that need `again` are kept, without arguments.
MAX_DESCRIBED_EFFECTS = 1000


def conversation_after(earlier: Run, principal: Mapping[str, Any], mask: Mask) -> list[Message]:
    """The run's conversation and how it ended. If that is too long, the oldest messages are dropped."""
    if not same(earlier.submission.principal, dict(principal)):
        raise BadInput(f'Run "{earlier.id}" was for another principal. A follow-up must be for the same one.')
    if earlier.end is None:
        raise BadInput(f'Run "{earlier.id}" is {earlier.status}. Wait for it to end before following it up.')
    if earlier.history_lost:
        raise BadInput(
            f'What run "{earlier.id}" did is not known, so a follow-up could repeat it. Start a new run.'
        )
    # Masked here, since the follow-up's log will not record which of these values were secret.
    messages = [Message(each.role, mask.results.text(each.content)) for each in earlier.planning.conversation]
    if not earlier.submission.goal and earlier.plan_goal:
        messages.insert(len(earlier.submission.messages), Message("user", earlier.plan_goal))
    kept: list[Message] = []
    remaining = MAX_CONVERSATION_LENGTH
    for message in reversed(
        [*messages, Message("assistant", mask.text(_final_reply(earlier, mask)))][-MAX_MESSAGES:]
    ):
        content = _truncated(message.content)
        if (remaining := remaining - len(content)) < 0:
            break
        kept.append(Message(message.role, content))
    return kept[::-1]


def _final_reply(run: Run, mask: Mask) -> str:
    """A planner reads this as its own reply to the user, so it must hold no error or approver's note."""
    assert run.end
    if run.end.error:
        cancelled = run.status is RunStatus.CANCELLED
        return reply_of(run) or ("That was cancelled." if cancelled else "That did not succeed.")
    if quotes_an_error(run, _as_text(run.end.answer)):
        return reply_of(run) or "That has ended."
    # Masked before encoding: a short secret is recognised as a whole value, but not inside a text.
    return _as_text(mask.value(run.end.answer))


def _as_text(answer: Any) -> str:
    return answer if isinstance(answer, str) else msgspec.json.encode(answer).decode()


def _truncated(text: str) -> str:
    if len(text) <= MAX_MESSAGE_LENGTH:
        return text
    suffix = f"… (cut short: it had {len(text)} characters)"
    return text[: MAX_MESSAGE_LENGTH - len(suffix)] + suffix


async def effects_after(bus: Bus, earlier: Run, collector: SecretCollector) -> list[SideEffect]:
    """Oldest first. A failed run's effects need `again` in every later follow-up of the chain."""
    effects = [effect for effect in earlier.submission.effects if effect.needs_again]
    guarded, unvisited = earlier.status is not RunStatus.SUCCEEDED, [earlier]
    while unvisited:
        run = unvisited.pop()
        if own := list(_effects(run, guarded=guarded)):
            await collector.collect(run.id)
            effects += [_masked(effect, collector.mask) for effect in own]
        for child in run.children.values():
            if child.reported.effects != "none" and child.task.status is not StepStatus.UNDONE:
                unvisited.append((await History.load(bus.log, child.id)).run)
    effects += await _effects_of_forks(bus, earlier) if guarded else []
    older = [
        replace(each, args="", within=()) for each in effects[:-MAX_DESCRIBED_EFFECTS] if each.needs_again
    ]
    return older + effects[-MAX_DESCRIBED_EFFECTS:]


def _effects(run: Run, *, guarded: bool) -> Iterator[SideEffect]:
    for effect in run.fork.event.effects if run.fork.event else ():
        # Runs from the first release have no fingerprints. The digest equals the fingerprint unless the
        # arguments contain a float.
        fingerprints = effect.fingerprints or (effect.digest,)
        yield replace(effect, needs_again=guarded and effect.fate != "undone", fingerprints=fingerprints)
    done = [task for task in run.effects.undos if task.took_effect]
    undos = [side_effect(run, task, run.pool(task), "took_effect") for task in done]
    for effect in *own_effects(run), *undos:
        yield replace(effect, needs_again=guarded and bool(effect.fingerprints))


async def _effects_of_forks(bus: Bus, earlier: Run) -> list[SideEffect]:
    """The effects of the run's forks, which may have continued from where it failed."""
    async with aclosing(bus.log.read(earlier.id)) as records:
        first = await anext((record async for _, record in records if record), None)
    effects = (await other_forks(bus, [first] if first else [])).effects
    return [
        replace(effect, args="", within=(), needs_again=True)
        for effect in reversed(effects)
        if effect.fingerprints and effect.run_id != earlier.id
    ]


def _masked(effect: SideEffect, mask: Mask) -> SideEffect:
    return replace(effect, args=mask.text(effect.args), within=tuple(map(mask.text, effect.within)))
