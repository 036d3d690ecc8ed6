"""A run with its child runs and its forks, and what must hold between them."""

from planbus.plans.parse import parse_plan
from planbus.router.core import parent_link
from planbus.router.core.commands import PollChild
from planbus.runs.forks.cut import cut
from planbus.runs.forks.preview import preview_of
from planbus_schemas import events as e
from planbus_schemas import messages as m
from planbus_schemas.errors import BadInput
from planbus_schemas.plans import Limits
from support.random_runs.inventions import Dice, invent_edit, invent_plan, invent_policy
from support.random_runs.spending import Spending
from support.random_runs.world import World
from support.story import Replayed

_MAX_MOVES = 100_000


class Family:
    def __init__(self, seed):
        self.rng = rng = Dice(seed)
        self.bench = Replayed(invent_policy(rng), planner=rng.planner, checks=rng.random() < 0.15, fills=True)
        self.run = self.bench.run
        #: By run id. A child whose log was lost is left out.
        self.worlds = {}
        self.lost = set()

    def join(self, bench, parent=None):
        limits = self.bench.policy.limits_for({}, {})
        spending = parent.spending if parent else Spending(limits, fixed_prices=self.rng.fixed_prices)
        self.worlds[bench.run.id] = world = World(self, bench, spending)
        return world

    def play(self):
        rng, source = self.rng, self.join(self.bench)
        by_goal = rng.planner and rng.random() < 0.5
        source.turn([("client", m.Submit(goal="g") if by_goal else m.Submit(plan=invent_plan(rng)))])
        self._play_out()
        for number in range(rng.choice([0, 0, 1, 2])):
            source = self._fork(source, f"fork{number}")
            self._play_out()

    def _play_out(self):
        for _ in range(_MAX_MOVES):
            if busy := [world for world in self.worlds.values() if world.moves()]:
                self.rng.choice(busy).move()
                if not any(world.inbox for world in self.worlds.values()):
                    self._check_agreement()
            elif going := [world for world in self.worlds.values() if not world.over]:
                assert all(world.run.timer_at in world.timers for world in going), "a run has no timer"
                min(going, key=lambda world: world.run.timer_at).sleep()
            else:
                for world in self.worlds.values():
                    world.referee.at_the_end()
                return
        raise AssertionError("the run does not end")

    def carry(self, sender, command):
        if isinstance(command, PollChild):
            child = self.worlds.get(command.child)
            if child is None or child.run.end:
                report = parent_link.report(child.run) if child else m.ChildReport(child=command.child)
                sender.inbox.append(("router", report))
        elif command.run_id not in self.lost:
            if isinstance(command.payload, m.Submit):
                assert command.run_id not in self.worlds, "one id served two child runs"
                self._check_heritage(sender, command.payload)
                self.join(sender.bench.for_run(command.run_id), sender)
            self.worlds[command.run_id].inbox.append(("router", command.payload))

    def lose(self, world):
        if world.run.submission.parent:
            self.lost.add(world.run.id)
            # What it had used and not reported is lost with it.
            world.spending.whole = False
            del self.worlds[world.run.id]

    def _check_heritage(self, parent, submission):
        run = parent.run
        limits = self.bench.policy.limits_for({}, run.submission.limits)
        assert submission.parent.depth == run.depth + 1 <= limits.depth
        assert submission.limits["calls"] < limits.calls
        if limits.usd is not None:
            assert submission.limits["usd"] <= max(limits.usd - run.usage.spent.usd, 0) + 1e-9

    def _check_agreement(self):
        """For when no message is on its way."""
        for world in self.worlds.values():
            run = world.run
            assert not (run.end and run.awaited), "a run ended before its child"
            for name, known in run.children.items():
                if (child := self.worlds.get(name)) is None:
                    continue
                assert known.reported.cost == child.run.usage.spent, "a child's cost is not counted"
                assert (name in run.awaited) == (not child.run.end)
                assert set(known.questions) == set(child.run.questions), "a question does not get through"
                assert child.run.stop or child.run.end or not run.stop, "a child outlives its parent's stop"
                assert run.status != "waiting" or child.run.end or child.run.status == "waiting"
                assert run.children[name].external == (child.run.status == "waiting")
                effects = known.reported.effects
                assert effects != "none" or not child.referee.lasting(), "a child's side effect is not known"
            if not run.children.keys() & self.lost:
                theirs = sum(self.worlds[name].run.usage.spent.tokens for name in run.children)
                assert run.usage.spent.tokens == theirs + sum(world.referee.tokens.values())

    def _fork(self, source, name):
        rng, run = self.rng, source.run
        version = rng.randint(1, run.version) if run.version and rng.random() < 0.3 else None
        before = rng.choice(list(run.tasks)) if run.tasks and rng.random() < 0.4 else None
        plan = invent_edit(rng, run.plan) if run.version and rng.random() < 0.4 else None
        submission = m.Submit(goal=run.submission.goal, plan=plan, fork=m.Fork(run.id, before, version))
        world = self.join(source.bench.for_run(name))
        world.referee.descends_from(source.referee)
        events = world.turn([("client", submission)])
        try:
            made = cut(source.bench.records, submission, plan and parse_plan(plan, Limits())[0])
        except BadInput:
            assert world.run.end.error.code == "invalid_submission"
            return source
        reused = [event for event in events if isinstance(event, e.StepReused)]
        world.referee.check_reuse(reused, source.referee, before)
        world.referee.previewed = made.plan and {each.step for each in preview_of(made, submission).repeats}
        return world if world.run.fork.event else source
