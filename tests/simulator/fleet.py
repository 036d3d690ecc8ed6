"""The routers, planners and executors, started as `planbus` starts them, and again when they die."""

import asyncio

from planbus.app.registration import HostedRun
from planbus.app.tool import Toolbox
from planbus.common.threads import Runner
from planbus.hosting import roles as hosting
from planbus.hosting.app import definition_of
from planbus.policy.files import load_grant, load_policy
from planbus.runs.private import host_id
from simulator.loop import Process
from simulator.scripts import BARRED, MAX_ATTEMPTS, MAX_REPLANS
from simulator.tools import COMMAND, DENIED_USD, GRANTED_USD, grant_of, shop
from simulator.triggers import shop_with_triggers

URL = "nats://model.invalid"
NAMESPACE = "sim"
MAX_SKEW = 0.5
_LIMITS = ([], [], [{"tool": "append", "concurrency": 2}], [{"tool": "append", "rate": 4}])


class Fleet:
    def __init__(self, kernel, chance, theme, ledger, private_run):
        self.kernel, self.chance, self.ledger = kernel, chance, ledger
        too_much = {"properties": {"usd": {"minimum": DENIED_USD}}}
        self.policy = {
            "rules": [
                {"tool": "pay", "args": too_much, "review": "deny"},
                {"tool": "pay", "principal": {"team": BARRED}, "review": "deny"},
                *theme.rules,
                *(chance.choice(_LIMITS) if theme.limited else ()),
            ],
            "retries": {"attempts": MAX_ATTEMPTS},
            "limits": {"replans": MAX_REPLANS},
            **theme.policy,
        }
        self.slots = chance.choice(theme.slots)
        self.skew = chance.choice((0, 0.02, MAX_SKEW))
        routers = [f"router-{letter}" for letter in "abc"[: chance.choice((2, 2, 3))]]
        planners = [f"planner-{letter}" for letter in "ab"[: chance.choice((1, 2))]]
        self._has_triggers = theme.triggers
        self.processes = {}
        self.ready = set()
        self._leave = {}
        self.private_run, self.command, self._policy_is_stored = private_run, None, False
        executors = [name for name in GRANTED_USD if private_run or name != COMMAND]
        for name in (*routers, *planners, *executors):
            self._start(name)

    def _roles(self, name, role):
        if role == "router":
            # Whoever restarts a router forgets the flag.
            policy = None if self._policy_is_stored else load_policy(self.policy)
            return hosting.Roles(router="service", policy=policy, service=True)
        if role == "planner":
            app = shop_with_triggers() if self._has_triggers else shop(False)
            return hosting.Roles(app=definition_of(app), planner=True, service=True)
        app, grant = shop(name == "executor-a"), load_grant(grant_of(name))
        if name == COMMAND:
            # `run --app` at first, and `wait --app` after each death.
            submitted = self.private_run in self.ledger.accepted
            self.command = HostedRun(self.private_run, host_id(self.private_run), submitted)
            return hosting.Roles(
                app=definition_of(app), executor=True, planner=True, grant=grant, command=self.command
            )
        return hosting.Roles(
            app=definition_of(app), executor=True, grant=grant, concurrency=self.slots, service=True
        )

    def _start(self, name):
        skew = self.chance.uniform(-self.skew, self.skew)
        process = self.processes[name] = Process(self.kernel, name, name.partition("-")[0], skew)
        self._leave[name] = process.create_future()
        self.ledger.note(name, "starts")
        task = process.create_task(self._serve(process))
        task.add_done_callback(lambda _: task.cancelled() or task.result())

    async def _serve(self, process):
        roles = self._roles(process.name, process.role)
        roles.connect_timeout = 60
        toolbox = Toolbox(dict(roles.app.tools)) if roles.executor else None
        async with hosting.run_roles(roles, URL, NAMESPACE, Runner(process), toolbox, self.ledger):
            self.ready.add(process.name)
            self._policy_is_stored |= process.role == "router"
            await asyncio.shield(self._leave[process.name])
        self.kill(process)

    def kill(self, process):
        if process.alive:
            process.kill()
            self.ready.discard(process.name)
            self.kernel.after(self.chance.choice((0.1, 0.5, 2, 5)), self._start, process.name)

    def drain(self, process):
        if not self._leave[process.name].done():
            self._leave[process.name].set_result(None)

    @property
    def whole(self):
        return all(
            name in self.ready and not (process.frozen or self._leave[name].done())
            for name, process in self.processes.items()
        )
