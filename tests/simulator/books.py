"""One run's log as the server stored it, read event by event without the product's own `apply`."""

from collections import Counter

from planbus_schemas import events as e

_SETTLING = e.StepSucceeded | e.StepFailed | e.StepCancelled | e.Retrying | e.FellBack | e.LateResult


class Book:
    def __init__(self, run_id):
        self.run_id = run_id
        #: The run's goal, which its tools have in their tags.
        self.name = None
        self.principal = {}
        self.trace_id = self.end = self.stop = None
        self.deleted = self.reconsidering = False
        #: When the planner was first consulted about what it is now reconsidering.
        self.consulted_at = None
        self.version = self.messages = self.bytes = self.events = 0
        self.steps = {}
        self.calls = {}
        self.withdrawn = set()
        #: The calls of a tool's `settle` that the run has stopped waiting for.
        self.given_up = set()
        self.succeeded = {}
        self.doubted = set()
        #: By step, the pool of a call whose outcome is unknown as yet.
        self.unsettled = {}
        self.recorded = set()
        self.questions = {}
        self.looked_at = {}
        self.retries = Counter()
        self.usd = 0.0
        #: The calls for which it last asked its parent for budget.
        self.demands = ()
        #: By step, its call that is under way. `abandoned` are those that ended with no word of their cost.
        self.open, self.most_open, self.abandoned = {}, 0, set()
        #: The calls with side effects whose step has since neither succeeded nor been called unknown.
        self.unaccounted = {}

    def add(self, event, now):
        self.events += 1
        if isinstance(event, _SETTLING):
            self.unsettled.pop(event.step, None)
        self._follow_calls(event)
        match event:
            case e.ParentTold():
                self.demands = event.standing.account.demands
            case e.Spent():
                self.usd += event.cost.usd
            case e.RunStarted():
                self.name, self.principal = event.submission.goal, event.submission.principal
            case e.PlanAccepted():
                self.version = event.version
                self.steps = {name: step for name, step in self.steps.items() if name not in event.dropped}
                self.steps |= {step.id: step for step in event.steps}
                for step in event.steps:
                    self._redefine(step)
            case e.MessageReceived():
                self.messages += 1
            case e.Reconsidering():
                self.reconsidering = True
            case e.Consulted() if self.consulted_at is None:
                self.consulted_at = now
            case e.Dispatched():
                self.calls[event.call] = event
            case e.Withdrawn():
                self.withdrawn.add(event.call)
            case e.StepSucceeded():
                self.succeeded[event.step] = event.value
                self.recorded.add(event.value)
            case e.LateResult():
                self.recorded.add(getattr(event.result, "value", None))
            case e.OutcomeUnknown():
                self.doubted.add(event.step)
                pools = [call.pool for call in self.calls.values() if call.step == event.step]
                self.unsettled[event.step] = pools[-1]
            case e.SettleFailed():
                self.given_up |= {c.call for c in self.calls.values() if c.settle and c.step == event.step}
            case e.Retrying() if "the word of" not in event.rule:
                self.retries[event.step] += 1
            case e.FellBack() | e.UndoBegan():
                del self.retries[event.step]
            case e.QuestionAsked():
                self.questions[event.question.id] = event.question
            case e.QuestionClosed():
                self.questions.pop(event.question, None)
            case e.Looking():
                self.looked_at[event.step] = now
            case e.RunStopping():
                self.stop = event
            case e.RunEnded():
                self.end = event
            case e.RunDeleted():
                self.deleted = True
        if isinstance(event, e.PlanAccepted | e.Continued | e.Concluded | e.RunStopping):
            self.reconsidering, self.consulted_at = False, None

    def _follow_calls(self, event):
        if isinstance(event, e.Dispatched) and event.effect != "read" and not (event.child or event.settle):
            self.open[event.step], self.unaccounted[event.call] = event.call, event.step
            self.most_open = max(self.most_open, len(self.open))
        elif isinstance(event, e.Withdrawn):
            self.open.pop(self.calls[event.call].step, None)
        elif isinstance(event, _SETTLING | e.OutcomeUnknown) and not isinstance(event, e.LateResult):
            call, failure = self.open.pop(event.step, None), getattr(event, "failure", None)
            if call and failure and failure.code in ("lost", "timeout"):
                self.abandoned.add(call)
            if isinstance(event, e.StepSucceeded | e.OutcomeUnknown):
                self.unaccounted = {call: key for call, key in self.unaccounted.items() if key != event.step}
        elif isinstance(event, e.RunEnded):
            self.abandoned.update(self.open.values())

    def _redefine(self, step):
        for key in [key for key in self.retries if key.partition("[")[0] == step.id]:
            del self.retries[key]
        # With other arguments its items are other work.
        self.succeeded = {key: v for key, v in self.succeeded.items() if not key.startswith(f"{step.id}[")}
