"""The text that a run's reader should be showing, from the run's log and what its requests have streamed."""

from dataclasses import dataclass, field

from planbus.runs.state import Run
from planbus.runs.views import reply_of, words_of
from planbus_schemas import events as e
from planbus_schemas.codes import StepStatus
from planbus_schemas.messages import MAX_STREAMED_LENGTH, Streamed

# A mask may be longer than the secret that it replaces.
_MAX_LENGTH = 2 * MAX_STREAMED_LENGTH
_MAX_AHEAD = 256
# Pieces can overtake the record of their request.
_MAX_UNKNOWN = 1000


@dataclass(slots=True)
class _Text:
    began: float
    text: str = ""
    #: The latest pieces that came after a gap.
    ahead: list[Streamed] = field(default_factory=list)

    def add(self, piece: Streamed) -> None:
        pieces, self.ahead = sorted([*self.ahead, piece], key=lambda each: each.offset), []
        for each in pieces:
            if each.offset <= len(self.text):
                self.text += each.text[len(self.text) - each.offset : _MAX_LENGTH - each.offset]
            else:
                self.ahead.append(each)
        del self.ahead[:-_MAX_AHEAD]


class StreamedText:
    def __init__(self) -> None:
        self._texts: dict[str, _Text] = {}
        #: By call, its step and its number.
        self._calls: dict[str, tuple[str, int]] = {}
        #: What the planner last said while the plan went on, and how many calls came before that.
        self._interim, self._since = "", 0
        #: How many such replies there were, so that a reader can tell a repeated text from the earlier one.
        self.interims = 0

    def add(self, piece: Streamed) -> None:
        known = self._texts.get(piece.request)
        if piece.offset < 0 or (not known and len(self._texts) > len(self._calls) + _MAX_UNKNOWN):
            return
        if known is None or piece.began > known.began:
            known = self._texts[piece.request] = _Text(piece.began)
        if piece.began == known.began:
            known.add(piece)

    def add_record(self, record: e.Record) -> None:
        for event in record.events:
            if isinstance(event, e.Dispatched):
                self._calls[event.call] = event.step, len(self._calls)
            elif isinstance(event, e.Continued) and event.reply:
                self._interim, self._since = event.reply, len(self._calls)
                self.interims += 1
            elif isinstance(event, e.MessageReceived):
                self._interim = ""

    def has_gap(self, run: Run) -> bool:
        wanted = [*run.calls.in_flight, *([run.planning.consult.request] if run.planning.consult else [])]
        return any(self._texts[each].ahead for each in wanted if each in self._texts)

    def text(self, run: Run) -> tuple[str, bool]:
        """The text, and whether it is whole. A planner's words replace what tools have streamed."""
        if run.end and ((reply := reply_of(run)) or run.end.error):
            return reply or "", True
        consult = run.planning.consult
        if consult and (draft := self._texts.get(consult.request)) and draft.text:
            return draft.text, False
        if run.planning.conclusion and (words := words_of(run, run.planning.conclusion[0])):
            return words, True
        parts: list[str] = []
        for call in sorted(
            self._texts.keys() & self._calls.keys(), key=lambda it: (self._texts[it].began, it)
        ):
            step, number = self._calls[call]
            if number < self._since and not run.end:
                continue
            if call in run.calls.in_flight and not run.end:
                # Calls that run together are shown one after the other.
                return "".join([*parts, self._texts[call].text]), False
            task = run.tasks.get(step)
            if (
                task
                and task.status is StepStatus.SUCCEEDED
                and task.last_call
                and task.last_call.call == call
            ):
                parts.append(self._texts[call].text)
        if run.end or parts:
            return "".join(parts), bool(run.end)
        return self._interim, True
