"""Everything around one run, behaving as badly as it is allowed to."""

import msgspec

from planbus.router.core.commands import PollChild, Send, SendToRun, SetTimer, Unwatch, Watch, Withdraw
from planbus.runs.fact_waits import FactWait
from planbus.runs.fills import Fill
from planbus.runs.progress import Progress
from planbus.runs.questions import OpenQuestion
from planbus.runs.tasks import Timer
from planbus.runs.views import state_of
from planbus.testing.harness import over_the_wire
from planbus_schemas import messages as m
from planbus_schemas.codes import Code
from planbus_schemas.intents import Answer
from planbus_schemas.outcomes import Failure
from support.random_runs.facts import Facts
from support.random_runs.inventions import invent_intent
from support.random_runs.referee import Referee
from support.random_runs.spending import FILL_COST, PLANNER_COST, TOOL_COST
from support.story import TOOLS

_FAULTS = [
    (Code.TOOL_ERROR, "no"),
    (Code.TOOL_ERROR, "no"),
    (Code.RETRY, "no"),
    (Code.NOT_GRANTED, "no"),
    (Code.CRASHED, "maybe"),
    (Code.CANCELLED, "maybe"),
    (Code.UNKNOWN_OUTCOME, "maybe"),
    (Code.INVALID_RESULT, "yes"),
]


class World:
    def __init__(self, family, bench, spending):
        self.spending = spending
        self.family, self.bench, self.run = family, bench, bench.run
        self.rng = rng = family.rng
        self.referee = Referee(bench)
        self.trouble = rng.choice([0.05, 0.2, 0.4, 0.6])
        self.inbox, self.delivered, self.consults, self.timers = [], [], [], []
        self.queued, self.running = {}, {}
        self.claimed = set()
        self.written = {}
        self.progress = Progress()
        self.facts = Facts(bench, rng, family.worlds)

    @property
    def over(self):
        return self.run.end and not self.run.calls.in_flight

    def moves(self):
        moves = [self.deliver] * 4 * bool(self.inbox) + [self.start] * 2 * bool(self.queued)
        moves += [self.finish] * 2 * bool(self.running) + [self.reply_as_planner] * 2 * bool(self.consults)
        # A question of a child whose log is lost stays open until the parent finds that out.
        moves += [self.respond] * any(wait.external for wait in self.run.waits.of(OpenQuestion).values())
        return moves + [self.feed] * 2 * bool(self.facts.unfed)

    def move(self):
        rng, run = self.rng, self.run
        if run.phase == "new":
            # The shell hands back whatever overtakes a submission.
            return self.turn([self.take(self.inbox) for _ in range(len(self.inbox))])
        if run.watched and not run.end and rng.has("writes", (0.02, 0.1, 0.3)):
            self.facts.change()
        elif rng.has("chaos", (0.01, 0.06, 0.2)):
            rng.choice([self.repeat] * 4 + [self.pass_time] * 3 + [self.upset])()
        else:
            rng.choice(self.moves())()
        if not (self.facts.unfed or any(isinstance(each, m.Look) for _, each in self.inbox)):
            self.facts.check_no_step_waits_in_vain()

    def turn(self, messages):
        self.spending.on_message(self.run, messages)
        self.facts.before_turn()
        decision, commands = self.bench.deliver(messages)
        self.spending.after_turn(self.run, decision.events)
        self.delivered += [each for each in messages if not isinstance(each[1], m.Tick)]
        for command in commands:
            if isinstance(command, SetTimer):
                self.timers.append(command.at)
            elif isinstance(command, SendToRun | PollChild):
                self.family.carry(self, command)
            elif isinstance(command, Watch):
                self.facts.watched.update(command.keys)
                self.inbox.append(("router", m.Look(keys=command.keys)))
            elif isinstance(command, Unwatch):
                self.facts.watched -= set(self.facts.watched if command.keys is None else command.keys)
            elif isinstance(command, Withdraw):
                report = m.Withdrawal()
                for call in (sent.call.call for sent in command.calls):
                    (report.started if call in self.claimed else report.withdrawn).append(call)
                    self.queued.pop(call, None)
                self.inbox.append(("router", report))
            elif isinstance(command, Send) and isinstance(command.request, m.Call):
                self.queued[command.request.id] = command.pool, over_the_wire(command.request)
            elif isinstance(command, Send):
                self.consults.append(command)
        self.referee.after_turn(messages, decision.events, commands)
        self.facts.after_turn(messages, decision.events)
        return decision.events

    def feed(self):
        self.inbox += [("router", look) for look in self.facts.fact_reads()]

    def take(self, items):
        if isinstance(items, dict):
            return items.pop(self.rng.choice(list(items)))
        return items.pop(self.rng.randrange(len(items)))

    def deliver(self):
        count = min(len(self.inbox), self.rng.choice([1, 1, 1, 2, 5]))
        self.turn([self.take(self.inbox) for _ in range(count)])

    def repeat(self):
        """A message that the router has read comes again, at a moment when nothing else is due."""
        self.turn([("router", m.Tick(at=-1))])
        message = self.rng.choice(self.delivered)
        if not isinstance(message[1], m.Withdrawal | m.Look):
            assert self.turn([message]) == [], f"a duplicate changed something: {message}"
        else:
            self.turn([message])

    def pass_time(self):
        self.bench.move_to(self.bench.now + self.rng.choice([0.1, 0.1, 2, 2, 40, 400]))
        for at in [at for at in self.timers if at <= self.bench.now]:
            self.timers.remove(at)
            self.inbox.append(("router", m.Tick(at=at)))

    def sleep(self):
        at = self.run.timer_at
        assert at in self.timers, "the run hangs, with no timer"
        idle = not (
            self.run.calls.in_flight
            or self.run.waits.of(Timer)
            or self.run.planning.consult
            or self.run.waits.of(Fill)
            or self.run.waits.of(FactWait)
        )
        # One that waits for budget is answered at once, unless a log above it is lost.
        orphan = self.run.reported.account.demands and not self.spending.whole
        assert not idle or orphan or at < self.bench.now + 1000, "the run hangs until its time is up"
        self.timers.remove(at)
        self.bench.move_to(at)
        self.turn([("router", m.Tick(at=at))])

    def upset(self):
        outside, pool = (
            self.bench.environment,
            self.rng.choice([*(tool.pool for tool in TOOLS), "default:@planner", "default:@fill"]),
        )
        if (roll := self.rng.random()) < 0.4:
            self.inbox.append(("client", m.Cancel(by="ann")))
        elif roll < 0.5:
            self.family.lose(self)
        elif roll < 0.7:
            outside.absent ^= {pool}
        elif roll < 0.9:
            outside.refused ^= {pool}
        else:
            outside.pools.pop(self.rng.choice([pool, "default:@check"]), None)

    def start(self):
        pool, call = self.take(self.queued)
        if pool not in self.bench.environment.absent:
            self.claimed.add(call.id)
            self.running[call.id] = pool, call
            self.referee.started(call)

    def cost(self, price):
        return price if self.rng.fixed_prices or self.rng.random() < 0.3 else None

    def finish(self):
        rng = self.rng
        pool, call = self.take(self.running)
        if call.effect != "read" and self.run.assumptions.watchers and rng.has("own writes"):
            self.facts.change(call.step)
        cost = self.cost(TOOL_COST)
        if rng.random() > self.trouble * (2 if call.settle else 1):
            value = rng.sample(range(5), rng.randint(0, 3)) if rng.random() < 0.9 else "odd"
            result = m.Returned(
                call=call.id,
                value=value,
                cost=cost,
                replan="hm" if rng.has("replan", (0, 0.05, 0.4)) else None,
            )
        elif rng.has("clarify"):
            result = m.Clarify(call=call.id, text="which?", cost=cost)
        elif rng.has("silence", (0, 0.03, 0.3)):
            return
        elif rng.has("loss", (0.1, 0.3, 0.9)):
            code, effect = rng.choice([(Code.LOST, "maybe"), (Code.TIMEOUT, "running")])
            # A timeout reports the cost so far, and the late result reports it again.
            cost = cost if code is Code.TIMEOUT else None
            result = m.Failed(call=call.id, failure=Failure(code, "no word"), took_effect=effect, cost=cost)
            if rng.random() < 0.6:
                self.running[call.id] = pool, call
        else:
            code, effect = rng.choice(_FAULTS)
            result = m.Failed(call=call.id, failure=Failure(code, "broke"), took_effect=effect, cost=cost)
        self.referee.finished(call, result)
        self.inbox.append((pool, result))

    def reply_as_planner(self):
        send, run = self.take(self.consults), self.run
        request, roll = send.request.id, self.rng.random()
        filling = send.pool.endswith("@fill")
        if roll < 0.01 or not (filling or (run.planning.consult and run.planning.consult.request == request)):
            return
        if roll < 0.06:
            reply = m.Stumbled(request=request, message="it raised")
        elif filling and run.usage.requests[request].prompt:
            offered = self.rng.choice(["text", "text", [1, 2], [3]])
            reply = m.Decided(request=request, intent=Answer(offered), cost=FILL_COST)
        elif filling:
            offered = {"blank": f"${{a}} of {request}", "step": "forged"} if roll > 0.15 else "no object"
            reply = m.Decided(request=request, intent=Answer(offered), cost=FILL_COST)
        elif run.planning.proposal:
            reply = m.Checked(request=request, objections=["no"] * (roll < 0.2))
        else:
            state = state_of(run, {}, self.progress)
            # As text, since order counts too.
            assert msgspec.json.encode(state) == msgspec.json.encode(state_of(run, {}))
            reply = m.Decided(
                request=request,
                intent=invent_intent(self.rng, state, self.written),
                cost=self.cost(PLANNER_COST),
            )
            self.referee.planner_saw(request, state)
        self.inbox.append((send.pool, reply))

    def respond(self):
        rng = self.rng
        question = rng.choice(list(self.run.questions.values()))
        if (question.kind == "approval") == (rng.random() < 0.95):
            response = m.Verdict(question=question.id, approved=rng.random() > self.trouble, by="ann")
        else:
            value = rng.choice(["succeeded", "failed", "retry", {"outcome": "succeeded", "value": [1]}, 7])
            response = m.Reply(question=question.id, value=value, by="ann")
        self.inbox.append(("client", response))
