"""No side effect is repeated by accident or passed over while uncertain, judged by what tools did."""

from planbus_schemas import events as e
from planbus_schemas import messages as m


class Effects:
    def __init__(self):
        #: By step id, its definition and the plan's version that brought it.
        self.defined = {}
        self.version = 0
        #: By call id. Revisions move steps and items, so only the task says whose a call is.
        self.calls, self.tasks = {}, {}
        #: By call id, the plan's version when it was sent.
        self.begun = {}
        #: The calls that took effect or may have, and that nobody has declared failed or undone.
        self.standing = set()
        #: The calls that may have taken effect, of which the log says neither that nor that it is unknown.
        self.unaccounted = set()
        self.unknown, self.returned, self.undone = set(), set(), set()

    def started(self, call):
        if call.effect != "read" and not call.settle:
            self.standing.add(call.id)
            self.unaccounted.add(call.id)

    def finished(self, call, result):
        if isinstance(result, m.Clarify) or (isinstance(result, m.Failed) and result.took_effect == "no"):
            self.standing.discard(call.id)
            self.unaccounted.discard(call.id)

    def on_message(self, message):
        if isinstance(message, m.Returned) and message.call in self.calls:
            self.returned.add(message.call)

    def _of(self, step, calls):
        return {call for call in calls if self.tasks[call].key == step}

    def follow(self, run, event, sent):
        match event:
            case e.PlanAccepted():
                self.version = event.version
                self.defined |= {step.id: (step, event.version) for step in event.steps}
            case e.Dispatched(settle=False) if (call := sent.get(event.call)) and call.effect != "read":
                self.calls[call.id], self.tasks[call.id] = call, run.tasks[event.step]
                self.begun[call.id] = self.version
                if not (call.idempotent or event.step.startswith("undo:")):
                    self._check_repeat(call)
            case e.StepSucceeded() | e.StepFailed(took_effect=True):
                self.unaccounted -= self._of(event.step, self.unaccounted)
                self.unknown -= self._of(event.step, self.unknown)
                if isinstance(event, e.StepSucceeded) and event.step.startswith("undo:"):
                    self.undone.add(run.tasks[event.step].undoes)
            case e.OutcomeUnknown():
                self.unknown |= self._of(event.step, self.unaccounted)
                self.unaccounted -= self.unknown
            case e.FellBack() | e.StepFailed() | e.StepCancelled() | e.Retrying():
                if not isinstance(event, e.Retrying):
                    doubted = {
                        c for c in self._of(event.step, self.unaccounted) if self.calls[c].step == event.step
                    }
                    assert not doubted, f"{event.step} is passed over, and may have taken effect"
                declared = self._of(event.step, self.unknown)
                self.standing -= declared
                self.unknown -= declared

    def _check_repeat(self, call):
        step, version = self.defined[call.step.partition("[")[0]]
        for earlier in map(self.calls.get, () if step.again else self.standing | self.returned):
            assert not (
                (earlier.tool, earlier.args) == (call.tool, call.args)
                and earlier.idempotency_key != call.idempotency_key
                and self.begun[earlier.id] < version
                and self.tasks[earlier.id] not in self.undone
                # A step's list may hold an item twice, and a revision may have kept the first.
                and self.tasks[earlier.id].root is not self.tasks[call.id].root
            ), f"{call.step} repeats {earlier.step} without `again`"

    def at_the_end(self):
        steps = sorted(self.calls[call].step for call in self.unaccounted)
        assert not steps, f"{steps} may have taken effect, and the log does not say so"
