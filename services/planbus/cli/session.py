"""The flags that `run`, `wait` and `fork` share."""

from dataclasses import dataclass

from planbus.app.visit import Visit
from planbus.cli import output
from planbus.cli.place import Place
from planbus.cli.source import Source
from planbus.hosting import Roles, load_grant, load_policy
from planbus.router.core.policy import Policy
from planbus_bus.bus import Bus
from planbus_schemas.errors import BadInput
from planbus_schemas.messages import Submit
from planbus_schemas.tools import STANDING


@dataclass(frozen=True)
class Session:
    place: Place
    source: Source
    policy_file: str | None
    grant_file: str | None
    concurrency: int | None
    yes: bool
    json: bool
    verbose: bool

    def policy(self) -> Policy | None:
        if self.policy_file is None:
            return None
        if not self.source.hosts:
            raise BadInput(
                "--policy is for a router, and this command hosts none. Add --app FILE, --mcp FILE or "
                f"--model NAME, or start `{self.place.command('router', policy=self.policy_file)}`."
            )
        return load_policy(self.policy_file)

    async def stored_policy(self, bus: Bus, *, hosting: bool) -> Policy:
        """The policy of the last standing router. While one is alive, no other can apply."""
        await bus.registry.refresh()
        stored = bus.registry.policy
        if stored and not (bus.registry.policy_lasts or await bus.has_live(STANDING)):
            stored = None
        if self.policy_file is not None:
            if await bus.has_live(STANDING):
                raise BadInput(
                    "A router is running here, and its policy applies. Leave out --policy, restart that "
                    f"router as `{self.place.command('router', policy=self.policy_file)}`, "
                    "or use another --namespace."
                )
        elif stored and hosting and not await bus.has_live(STANDING):
            output.note(
                "Applying the policy that the last `planbus router` here stored. --policy gives another."
            )
        return Policy.parse(stored or {}, "stored policy")

    def roles(self, run_id: str | None = None, app_name: str | None = None) -> Roles | None:
        """`app_name` counts where no file names the app."""
        if not self.source.has_tools and (self.grant_file is not None or self.concurrency is not None):
            flag = "--concurrency" if self.grant_file is None else "--grant"
            raise BadInput(
                f"{flag} is for an executor, and this command hosts none. "
                "Add --app FILE or --mcp FILE, or give it to `planbus executor`."
            )
        grant = None if self.grant_file is None else load_grant(self.grant_file)
        if (app := self.source.load(app_name)) is None:
            return None
        return Roles(
            grant=grant,
            app=app,
            executor=self.source.has_tools,
            planner=True,
            router="guest",
            visit=Visit(run_id),
            finish_reads=False,
            concurrency=self.concurrency,
        )

    def wait_command(self, run_id: str, *, with_policy: bool) -> str:
        """The grant is repeated, or going on would serve more than this command did."""
        policy = self.policy_file if with_policy else None
        return self.place.command("wait", run_id, **self.source.flags(), grant=self.grant_file, policy=policy)

    def run_command(self, given: Submit) -> str:
        """Runs a saved plan within all that bound its making."""
        implied = given.app == "default" if self.source.app_file is None else self.source.to is None
        return self.place.command(
            "run",
            plan="FILE",
            **self.source.flags(),
            to=None if implied else given.app,
            input=[f"{key}=VALUE" for key in given.input],
            principal=[f"{key}=VALUE" for key in given.principal],
            limit=[f"{name}={most}" for name, most in given.limits.items()],
            tool=given.tools,
            policy=self.policy_file,
            grant=self.grant_file,
        )
