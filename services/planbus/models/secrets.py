"""Hides a run's secrets and approvers' notes from a model, and handles placeholders in its reply."""

import dataclasses
import re
from typing import Any

from msgspec.structs import replace

from planbus.common.json_values import compact
from planbus.common.jsonschema.marks import Place
from planbus.common.text import MASK, preview
from planbus.models.blanks import Blanks
from planbus.models.chat import FunctionCall, InvalidReply
from planbus.models.functions import PLAN
from planbus.models.text_calls import calls_text
from planbus.plans.fields import MASKED_FIELDS
from planbus.plans.references import INPUT, ITEM, BadReference, Reference, resolve, scan
from planbus.runs.secrets import mask_of_state, takes_secrets
from planbus.telemetry.logs import current_mask
from planbus_schemas.facts import Fact
from planbus_schemas.intents import Propose, State, Unusable, WireIntent
from planbus_schemas.plans import Step

_PLACEHOLDER = f"{MASK} stands for a secret that you cannot see, and would be passed on as those characters."
# Matches the router's message for a denial, which a child run's failure quotes too.
_NOTE = re.compile(r"denied by [^:\n]*: .*", re.DOTALL)
_PRIVATE = "it did not work, and the reason is not for the user."
_HIDDEN = "(arguments withheld)"


class RedactedState:
    """A state as a model may see it. A secret that a plan can refer to is shown as its reference.

    What a person wrote in the goal or the conversation stays, since the model may have to repeat it.
    """

    def __init__(self, state: State) -> None:
        self._original = state
        self.mask = mask_of_state(state, current_mask())

    def state(self) -> State:
        state, mask, results = self._original, self.mask, self.mask.results
        if not mask:
            return state

        def step(it: Step) -> Step:
            return replace(
                it,
                **{name: results.value(getattr(it, name)) for name in MASKED_FIELDS},
                fallbacks=[replace(each, args=results.value(each.args)) for each in it.fallbacks],
                undo=it.undo and replace(it.undo, args=results.value(it.undo.args)),
            )

        def fact(it: Fact) -> Fact:
            beliefs = [
                replace(b, value=mask.value(b.value), evidence=mask.value(b.evidence)) for b in it.beliefs
            ]
            return replace(it, value=mask.value(it.value), evidence=mask.value(it.evidence), beliefs=beliefs)

        plan, triggers = state.plan, []
        for trigger in state.triggers:
            if change := trigger.change:
                before, after = (it and fact(it) for it in (change.before, change.after))
                change = replace(change, before=before, after=after)
            triggers.append(replace(trigger, message=mask.text(trigger.message), change=change))
        return replace(
            state,
            goal=results.text(state.goal),
            messages=[replace(it, content=results.text(it.content)) for it in state.messages],
            plan=plan and replace(plan, steps=list(map(step, plan.steps)), answer=results.value(plan.answer)),
            earlier=list(map(step, state.earlier)) if results else state.earlier,
            rejected=results.value(state.rejected),
            answers=results.value(state.answers),
            input=self._masked(state.input, Reference(INPUT)),
            results={key: self._masked(value, Reference(key)) for key, value in state.results.items()},
            corrections=mask.value(state.corrections),
            unexpected=mask.value(state.unexpected),
            failures={key: replace(it, message=mask.text(it.message)) for key, it in state.failures.items()},
            effects=[replace(it, args=mask.text(it.args)) for it in state.effects],
            facts={key: fact(it) for key, it in state.facts.items()},
            triggers=triggers,
        )

    def _masked(self, value: Any, at: Reference) -> Any:
        if isinstance(value, dict):
            return {
                self.mask.text(key): self._masked(each, at._replace(path=(*at.path, key)))
                for key, each in value.items()
            }
        if isinstance(value, list):
            return [self._masked(each, at._replace(path=(*at.path, i))) for i, each in enumerate(value)]
        # A reference would spell out a key that is itself a secret.
        can_refer = self.mask.holds(value) and "[" not in at.root and self.mask.text(str(at)) == str(at)
        return str(at) if can_refer else self.mask.value(value)

    def _copies_placeholder(self, written: Any) -> bool:
        """Whether the model's text has a placeholder, and the run has no such characters of its own."""
        if MASK not in compact(written):
            return False
        state = self._original
        # The answer of a run that this one follows was masked before it came here.
        asked, answered = ([it for it in state.messages if it.role == role] for role in ("user", "assistant"))
        shown = bool(self.mask) or MASK in compact(answered)
        return shown and MASK not in compact([state.goal, asked, state.input, state.results])

    def reject_placeholders(self, intent: WireIntent) -> WireIntent:
        if isinstance(intent, Propose):
            calls = [{**step, "why": ""} for step in intent.plan["steps"]]
            if self._copies_placeholder(calls):
                return Unusable(
                    calls_text([FunctionCall(PLAN, compact(intent.plan))]),
                    [f"{_PLACEHOLDER} Refer to the value that holds it."],
                )
        return intent


class RedactedBlanks(RedactedState):
    def __init__(self, blanks: Blanks) -> None:
        super().__init__(blanks.state)
        self._blanks = blanks
        self.mask.learn(blanks.tool.args, blanks.args)

    def blanks(self) -> Blanks:
        blanks, mask = self._blanks, self.mask
        if not mask:
            return blanks
        item = self._masked(blanks.item, Reference(ITEM))
        args, why = mask.value(blanks.args), mask.results.text(blanks.why)
        return dataclasses.replace(blanks, state=self.state(), args=args, item=item, why=why)

    def restored(self, filled: dict[str, Any]) -> dict[str, Any]:
        """Resolves references to secrets, which only a secret argument may have. Raises InvalidReply."""
        if self._copies_placeholder(filled):
            raise InvalidReply(_PLACEHOLDER)
        restored: dict[str, Any] = self._restored(filled, Place(self._blanks.tool.args))
        return restored

    def _restored(self, value: Any, place: Place) -> Any:
        def within(key: str | int) -> Place:
            return place if place.is_marked else place.member(key)

        if isinstance(value, dict):
            return {key: self._restored(each, within(key)) for key, each in value.items()}
        if isinstance(value, list):
            return [self._restored(each, within(at)) for at, each in enumerate(value)]
        for part in scan(value):
            known = {**self._original.results, INPUT: self._original.input, ITEM: self._blanks.item}
            try:
                secret = resolve(str(part), known.__getitem__) if isinstance(part, Reference) else None
            except BadReference:
                continue
            if not self.mask.holds(secret):
                continue
            if not place.is_marked:
                raise InvalidReply(
                    f"{preview(str(part))} is a secret, and only a secret argument is filled with one."
                )
            value = secret if value == str(part) else value.replace(str(part), str(secret))
        return value


def without_notes(state: State) -> State | None:
    """The state without approvers' notes, or None if it has none."""
    failures = {
        key: replace(it, message=_NOTE.sub("denied", it.message)) for key, it in state.failures.items()
    }
    triggers = [replace(it, message=_NOTE.sub("denied", it.message)) for it in state.triggers]
    if (failures, triggers) == (state.failures, state.triggers):
        return None
    # A rejected reply is dropped, since the model saw the notes when it wrote it.
    return replace(state, failures=failures, triggers=triggers, rejected=None)


def without_errors(state: State) -> State:
    failures = {key: replace(it, message=_PRIVATE) for key, it in state.failures.items()}
    triggers = [replace(it, message=_PRIVATE) if it.step in failures else it for it in state.triggers]
    return replace(state, failures=failures, triggers=triggers, rejected=None)


def without_secret_arguments(state: State) -> State:
    """This run cannot know an earlier run's secrets, so it shows no arguments of a tool that may take one."""
    if not state.effects:
        return state
    plain = {spec.pool for spec in state.tools.values() if not takes_secrets(spec)}

    def call(text: str) -> str:
        pool = text.partition(" ")[0]
        return text if pool in plain or ":" not in pool else f"{pool} {_HIDDEN}"

    effects = [
        replace(it, args=it.args if it.pool in plain else _HIDDEN, within=tuple(map(call, it.within)))
        for it in state.effects
    ]
    return replace(state, effects=effects)
