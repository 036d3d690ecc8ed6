"""The flags of `run`, and those that it shares with `chat`, `wait` and `fork`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from planbus.cli import options as o
from planbus.cli import output
from planbus.cli.app_options import AppOptions
from planbus.cli.connection import ConnectionOptions
from planbus_schemas.errors import BadInput

if TYPE_CHECKING:
    from planbus.hosting.roles import Roles
    from planbus.policy.policy import Policy
    from planbus_bus.bus import Bus
    from planbus_schemas.messages import Submit


@dataclass(frozen=True)
class RunRequest:
    goal: Annotated[str | None, Argument(metavar="GOAL", help="What is to be done, in plain words.")] = None
    plan_file: Annotated[str | None, Option("--plan", metavar="FILE", help="A plan, in YAML or JSON.")] = None
    plan_only: Annotated[bool, Option("--plan-only", help="Print the goal's plan, and run nothing.")] = False
    follows: Annotated[
        str | None, Option("--follows", metavar="RUN", help="Continue the conversation of that run.")
    ] = None
    inputs: o.Inputs = None
    run_id: Annotated[
        str | None, Option("--id", metavar="RUN", help="Name the run. The same submission again joins it.")
    ] = None
    principal: o.Principal = None
    limits: Annotated[
        list[str] | None, Option("--limit", metavar="NAME=N", help="Narrow a limit, as in usd=2. Repeatable.")
    ] = None
    tools: Annotated[
        list[str] | None, Option("--tool", metavar="PATTERN", help="Allow only these tools. Repeatable.")
    ] = None


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    app: AppOptions
    policy_file: o.PolicyFile = None
    grant_file: o.GrantFile = None
    concurrency: o.Concurrency = None
    yes: o.Yes = False
    json: o.Json = False
    verbose: o.Verbose = False
    server: ConnectionOptions

    def check_detachable(self) -> None:
        if self.yes or self.grant_file is not None or self.concurrency is not None:
            raise BadInput(
                "--detach hosts and approves nothing, so --yes, --grant and --concurrency would have no "
                "effect. Give them to `planbus wait`."
            )

    def policy(self) -> "Policy | None":
        from planbus.policy.files import load_policy

        if self.policy_file is None:
            return None
        if not self.app.hosts:
            raise BadInput(
                "--policy goes with an app that this command hosts. Add --app FILE, --mcp FILE or "
                f"--model NAME, or run `{self.server.command('policy', 'apply', self.policy_file)}`."
            )
        return load_policy(self.policy_file)

    async def governing_policy(self, bus: "Bus", submission: "Submit") -> "Policy":
        """The policy that a router will apply to the run. Raises BadInput if --policy is not allowed."""
        from planbus.policy.policy import Policy
        from planbus.policy.select import select
        from planbus.policy.store import submission_refusal

        await bus.registry.refresh()
        if self.policy_file is not None and (why := submission_refusal(bus, submission)):
            raise BadInput(f"{self.policy_file}: {why}")
        row, policy = select(bus.registry.policies, submission)
        if self.policy_file is None and self.app.hosts and row not in ("run", "default"):
            app_flag = () if row in ("namespace", "unowned") else ("--to", submission.app)
            show = " ".join([self.server.command("policy", "show"), *app_flag])
            output.note(f"Applying the policy that is stored here. To see it: {show}")
        return Policy.parse(policy, "stored policy")

    def roles(self, app_name: str | None = None) -> "Roles | None":
        """`app_name` is used only if no --app file names the app."""
        from planbus.hosting.roles import Roles
        from planbus.policy.files import load_grant

        if not self.app.has_tools and (self.grant_file is not None or self.concurrency is not None):
            flag = "--concurrency" if self.grant_file is None else "--grant"
            raise BadInput(
                f"{flag} is for an executor, and this command hosts none. "
                "Add --app FILE or --mcp FILE, or give it to `planbus executor`."
            )
        grant = None if self.grant_file is None else load_grant(self.grant_file)
        if (app := self.app.definition(app_name)) is None:
            return None
        return Roles(
            grant=grant,
            app=app,
            executor=self.app.has_tools,
            planner=True,
            router="guest",
            finish_reads=False,
            concurrency=self.concurrency,
        )

    def wait_command(self, run_id: str, *, with_policy: bool) -> str:
        """It repeats --grant, or continuing would serve more than this command did."""
        policy = self.policy_file if with_policy else None
        return self.server.command("wait", run_id, **self.app.flags(), grant=self.grant_file, policy=policy)

    def run_command(self, given: "Submit") -> str:
        """The command that runs a saved plan under the limits, policy and grant that it was made with."""
        implied = given.app == "default" if self.app.app_file is None else self.app.to is None
        return self.server.command(
            "run",
            plan="FILE",
            **self.app.flags(),
            to=None if implied else given.app,
            input=[f"{key}=VALUE" for key in given.input],
            principal=[f"{key}=VALUE" for key in given.principal],
            limit=[f"{name}={limit}" for name, limit in given.limits.items()],
            tool=given.tools,
            policy=self.policy_file,
            grant=self.grant_file,
        )
