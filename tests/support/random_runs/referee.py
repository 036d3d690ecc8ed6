"""What must hold in every run. It keeps its own books, from what crosses the wire and the log."""

import math
import re
from collections import Counter

from planbus.common.json_values import compact
from planbus.common.jsonschema.tighten import tight_violations
from planbus.plans.references import dependencies
from planbus.policy.rule import RuleInput
from planbus.router.core.commands import Send
from planbus.runs.assumptions import FactRead
from planbus.runs.fills import Fill
from planbus.runs.questions import OpenQuestion
from planbus.runs.tasks import UNSTARTED, StepWait, Timer
from planbus.runs.transitions import Phase
from planbus_schemas import events as e
from planbus_schemas import messages as m
from planbus_schemas.codes import Code
from planbus_schemas.outcomes import Question
from support.random_runs.effects import Effects

_DONE = ("succeeded", "skipped")
_REFERENCE = re.compile(r"\$\{([\w-]+)(\[item\])?(\[0\])?\}")


def is_to_be_skipped(task):
    """By the manual's rules, worked out apart from the router's code. No invented `when` has a long path."""
    step = task.step

    def source_of(name, at_item):
        source = task.inputs[name]
        return source.fan_out.items[task.position] if at_item and task.parent and source.fan_out else source

    def fails(schema, name, at_item, first):
        value = task.item if name == "item" else source_of(name, at_item).value
        if first and value is not None:
            # A missing item is an error, and no reason to skip.
            return isinstance(value, list) and value and tight_violations(schema, value[0])
        return tight_violations(schema, value)

    undo = step.undo.args if step.undo else None
    everything = [
        step.args,
        step.prompt,
        step.for_each,
        list(step.assumes),
        [f.args for f in step.fallbacks],
        undo,
    ]
    for name, at_item, _ in _REFERENCE.findall(str(step.for_each if step.when else everything)):
        if name not in ("item", step.id) and source_of(name, at_item).status == "skipped":
            return True
    return any(
        fails(schema, *reference)
        for key, schema in step.when.items()
        for reference in _REFERENCE.findall(key)
        if task.parent or "item" not in key
    )


class Referee:
    def __init__(self, bench):
        self.bench, self.run = bench, bench.run
        self.specs = dict(bench.environment.pools)
        self.planning = self.stopping = self.concluded = self.plan_approved = False
        self.last_call = {}
        self.effects = Effects()
        # The idempotency keys of calls that may have taken effect.
        self.spent_keys = set()
        self.approved = {}
        self.used_approvals = {}
        self.done = {}
        self.open_questions = {}
        self.unseen_failures = set()
        self.unseen = set()
        self.seen = {}
        self.request = None
        self.unknown = {}
        self.undone = set()
        self.late = set()
        # By call or request: the tokens that the router has received.
        self.tokens = {}
        self.filling, self.filled = {}, {}
        # By id: the calls that began, and may have changed something. `earlier` are from before a fork.
        self.touched, self.earlier = {}, []
        self.taken_back = set()
        self.callers = {}
        self.results = []
        # The steps whose side effects a dry run said that this fork would repeat.
        self.previewed = None

    def descends_from(self, source):
        self.earlier = [call for call in source.touched.values() if "step" in call.args] + source.earlier

    def lasting(self):
        return [
            call
            for call in self.touched.values()
            if "step" in call.args and self.callers[call.id].key not in self.taken_back
        ]

    def check_reuse(self, events, source, before):
        whole = set()
        for event in events:
            assert set(dependencies(event.definition)) <= whole, (
                f"{event.step} rests on a step that runs again"
            )
            whole |= {event.step} if event.whole else set()
            kept = {f"{event.step}[{index}]": each for index, each in event.items.items()}
            for key, each in ({event.step: event.result} if event.result else kept).items():
                assert before not in (key, event.step)
                assert each.failure or each.skipped or (event.step, each.value) in source.results, (
                    f"{key} never had that result"
                )
                version = self.run.submission.fork.version
                # The result may be that of an earlier definition of the step, which has another key now.
                retired = [t for k, t in source.run.tasks.items() if k.startswith(f"{key}@")]
                stands = key not in source.taken_back or any(t.status != "undone" for t in retired)
                assert version or stands or each.failure, f"{key} was undone"
                self.results.append((event.step, each.value))

    def started(self, call):
        self.effects.started(call)
        if call.effect != "read" and not call.settle:
            self.touched[call.id] = call
        if not (call.idempotent or call.settle):
            assert call.idempotency_key not in self.spent_keys, f"{call.step} started twice by itself"
            self.spent_keys.add(call.idempotency_key)

    def finished(self, call, result):
        self.effects.finished(call, result)
        harmless = isinstance(result, m.Failed) and result.took_effect == "no"
        if call.settle:
            harmless = harmless and result.failure.code is Code.TOOL_ERROR
        if harmless:
            settled = [k for k, c in self.touched.items() if c.idempotency_key == call.idempotency_key]
            for key in settled if call.settle else [call.id]:
                self.touched.pop(key, None)
        if harmless or (isinstance(result, m.Clarify) and not call.settle):
            self.spent_keys.discard(call.idempotency_key)

    def planner_saw(self, request, state):
        self.seen[request] = {*state.failures, *state.results}

    def after_turn(self, messages, events, commands):
        for _, message in messages:
            self.effects.on_message(message)
            if cost := getattr(message, "cost", None):
                self.tokens[getattr(message, "call", None) or message.request] = cost.tokens
        sent = {c.request.id: c.request for c in commands if isinstance(c, Send)}
        for event in events:
            self.effects.follow(self.run, event, sent)
            self._follow(event, sent)
        for command in commands:
            if isinstance(command, Question):
                assert command.id in self.run.questions and not self.run.submission.parent
        self._check_books()

    def _follow(self, event, sent):
        match event:
            case e.Dispatched(settle=False):
                assert not self.planning, f"{event.step} was dispatched while planning"
                assert self.stopping == event.step.startswith("undo:")
                assert event.pool not in self.unknown.values(), "a call to a tool with an unknown outcome"
                assert event.step not in self.unknown
                if call := sent.get(event.call):
                    self._check_call(event, call)
                elif event.child:
                    self._check_child(event)
            case e.Filling():
                self.filling[event.request] = task = self.run.fills[event.request].task
                self._check_order(task.root)
                assert not is_to_be_skipped(task), f"{task.key} was to be skipped"
            case e.WaitBegan() if task := self.run.tasks.get(event.step):
                self._check_order(task.root)
                assert not is_to_be_skipped(task), f"{task.key} was to be skipped"
            case e.StepSkipped() if task := self.run.tasks.get(event.step):
                assert not self.planning and is_to_be_skipped(task), f"{task.key} was skipped for no reason"
            case e.Filled():
                task = self.filling[event.request]
                assert task not in self.filled, f"{event.step} was filled twice"
                self.filled[task] = event.args
            case e.QuestionAsked() if event.question.child:
                pass
            case e.QuestionClosed() if event.question not in self.open_questions:
                pass
            case e.Reconsidering():
                self.planning = True
                if event.trigger.step:
                    self.unseen.add(event.trigger.step)
            case e.Consulted() if event.pool.endswith("planner"):
                self.request = event.request
            case e.PlanAccepted() | e.Continued() | e.Concluded():
                unseen = self.unseen | self.unseen_failures
                assert unseen <= self.seen.get(self.request, set()), "the planner never saw something"
                self.unseen.clear()
                assert not (self.unseen_failures and isinstance(event, e.Continued))
                self.planning, self.unseen_failures = False, set()
                if not isinstance(event, e.Continued):
                    self.concluded = isinstance(event, e.Concluded)
            case e.RunStopping():
                self.planning, self.stopping = False, True
            case e.QuestionAsked():
                self.open_questions[event.question.id] = event.question
                if event.question.kind == "clarification":
                    self.unknown.pop(event.question.step, None)
            case e.QuestionClosed():
                question = self.open_questions.pop(event.question)
                if event.how == "approved":
                    self.plan_approved = True
                    for call in question.calls:
                        if call.digest:
                            mark = call.step, call.tool, compact(call.args)
                            self.approved[mark] = event.until or math.inf
                            self.used_approvals.pop(mark, None)
            case e.OutcomeUnknown():
                self.unknown[event.step] = (
                    f"default:{call.tool if (call := self.last_call[event.step]) else '@run'}"
                )
            case e.LateResult() if self.run.end:
                self.late.add(event.step)
            case e.UndoBegan():
                assert event.step not in self.undone, "undone twice"
                assert not self.unknown, "an undo began before an outcome was settled"
                assert not self.run.tasks[event.step].undoes.reused, "a fork undid what it only reused"
                self.undone.add(event.step)
            case e.RunEnded(status="succeeded"):
                self._check_success()
            case e.StepSucceeded() | e.StepFailed() | e.Retrying() | e.FellBack() | e.StepCancelled():
                self._on_outcome(event)

    def _on_outcome(self, event):
        self.unknown.pop(event.step, None)
        call = self.last_call.get(event.step)
        if isinstance(event, e.StepSucceeded):
            self.results.append((event.step.partition("[")[0], event.value))
            if event.step.startswith("undo:"):
                self.taken_back.add(event.step.removeprefix("undo:"))
        if isinstance(event, e.StepFailed) and not event.tolerated:
            self.unseen_failures.add(event.step)
            if event.rule == "assumes":
                name = event.step.partition("[")[0]
                self.approved = {k: at for k, at in self.approved.items() if k[0].partition("[")[0] != name}
        elif isinstance(event, e.Retrying) and ("the word of" in event.rule or "on_unknown" in event.rule):
            self.spent_keys.discard(call and call.idempotency_key)
        elif isinstance(event, e.StepSucceeded) and call and "step" in call.args:
            task = self.run.tasks.get(event.step)
            self.done[call.idempotency_key] = event.value
            if task and task.status == "succeeded":
                self.done[task.step.id, task.step.tool, compact(call.args)] = event.value

    def _check_child(self, event):
        self.last_call[event.step] = None
        task = self.run.tasks[event.step]
        for earlier in self.run.children.values():
            if earlier.task is task and earlier.id != event.child:
                assert earlier.reported.effects == "unknown" or task.uncertain.cleared, (
                    "a child was run again by itself"
                )
        self._check_order(task.root)

    def _check_call(self, event, call):
        self.last_call[call.step] = call
        task, policy = self.run.tasks[call.step], self.bench.policy
        self.callers[call.id] = task
        assert call.idempotency_key not in self.done, f"{call.step} succeeded, and was sent again"
        twins = task.parent and sum(item.item == task.item for item in task.parent.fan_out.items) > 1
        if not twins and (work := (task.step.id, task.step.tool, compact(call.args))) in self.done:
            assert task.step.expect and self.done[work] == "odd", f"the work of {call.step} was redone"
        verdict = policy.setting("review", RuleInput({}, self.specs[event.pool], call.args))[0]
        assert verdict != "deny"
        if task.step.fill and not task.fallback_index:
            assert call.args["step"] == task.step.id, "a model set an argument that was not left to it"
            assert call.args["blank"].startswith("${a} of "), "filled text was read as a reference"
            assert call.args["blank"] == self.filled.get(task, call.args)["blank"]
        same_call = [c for c in self.earlier if (c.tool, c.args) == (call.tool, call.args)]
        # A revision may have moved an item, so only its arguments tell it from the others.
        same_step = not task.parent and any(each.step == call.step for each in self.earlier)
        if call.effect != "read" and (same_call or same_step):
            verdict = "ask"
            # No dry run can tell that a copy repeats a call, if its items are yet to come.
            knowable = same_step or not call.step.startswith("copy")
            if self.previewed is not None and knowable and task.version == 1 and event.rule == "approval":
                assert self.previewed, f"the dry run did not name {call.step}"
        if verdict == "ask":
            mark = call.step, call.tool, compact(call.args)
            assert call.sent_at <= self.approved.get(mark, -1), "no approval, or a lapsed one"
            user = self.used_approvals.setdefault(mark, task)
            assert user is task or not user.attempts, "one approval served two calls"
            self.used_approvals[mark] = task
        if policy.review_plan and call.effect != "read" and not task.undoes:
            assert self.plan_approved, "a side effect before any review"
        if task.undoes:
            left = [each.root for each in self.run.effects.undoable]
            assert not any(task.undoes.root in each.inputs.values() for each in left), "undone too early"
        else:
            self._check_order(task.root)
            assert not is_to_be_skipped(task), f"{task.key} was to be skipped"

    def _check_order(self, task):
        for name in dependencies(task.step):
            source = task.inputs[name]
            assert source.status in _DONE or source.tolerated, f"{task.key} started before {name}"
            self._check_order(source)

    def _check_success(self):
        run = self.run
        assert not (
            self.unseen_failures or self.unknown or self.stopping or self.planning or run.calls.in_flight
        )
        for name, step in run.listed.items() if not self.concluded else ():
            task = run.tasks[name]
            assert task.status in _DONE or (step.optional and task.tolerated), f"{name} is {task.status}"
            for item in task.fan_out.items if task.fan_out else ():
                assert item.status in _DONE or (step.optional and item.tolerated)

    def _check_books(self):
        run = self.run
        pools = [sent_call.call.pool for sent_call in run.calls.in_flight.values()]
        waits = list(run.waits)
        pools += [wait.queue for wait in waits if isinstance(wait, FactRead | Fill)]
        assert run.waits.automatic == sum(not wait.external for wait in waits)
        assert all(wait.active for wait in waits if isinstance(wait, StepWait))
        assert list(run.waits.of(OpenQuestion)) == list(run.questions)
        assert +run.calls.window == Counter(pools)
        assert run.calls.withdrawing == sum(
            bool(sent_call.withdrawing) for sent_call in run.calls.in_flight.values()
        )
        assert all(key == task.key for key, task in run.tasks.items())
        assert all(run.tasks.get(task.key) is task for task in run.effects.undoable), (
            "an effect is out of sight"
        )
        assert all(task.status in ("waiting", "unknown") for task in map(run.asker, run.questions) if task)
        if run.phase is Phase.PLANNING:
            queued = [
                f for f in run.calls.in_flight.values() if not (f.started or f.withdrawing or f.call.settle)
            ]
            assert all(sent_call.call.effect == "read" for sent_call in queued), "a side effect may start"
        if run.calls.in_flight or run.waits.of(Timer) or run.planning.consult or run.waits.of(Fill):
            assert run.timer_at is not None or run.calls.withdrawing, "nothing watches the run"
        for task in run.tasks.values():
            if (fan := task.fan_out) and not task.retired:
                under_way = sum(item.status in ("running", "unknown") for item in fan.items)
                assert under_way <= fan.active <= (task.step.concurrency or len(fan.items))

    def at_the_end(self):
        run = self.run
        self.bench.assert_replays()
        self.effects.at_the_end()
        assert not run.questions
        if run.end.error and "stopped short" not in run.end.error.message:
            assert not {task.key for task in run.effects.undoable} - self.late, "an effect was never undone"
        assert not [key for key, task in run.tasks.items() if task.status in UNSTARTED]
        for task in run.tasks.values():
            in_doubt = task.fan_out and any(item.status == "unknown" for item in task.fan_out.items)
            assert task.status != "running" or in_doubt, f"{task.key} is left running"
