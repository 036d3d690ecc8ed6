"""Measure planbus on one workload. The last line of stdout is the result, as JSON."""

import argparse
import tempfile
from pathlib import Path

import killing
import planbus_extras as extras
import sampling
import uvloop
from broker import Broker, broker
from collector import Collector
from meter import Meter, describe
from planbus_growth import growth
from planbus_namespace import namespace
from planbus_runs import TENANTS_POLICY, TOOLS, PlanbusPeer, chain_plan, services
from processes import isolate, while_alive

import common
import planbus

METERED = [*common.TIMED, "revised"]


async def timed(nats: Broker, args: argparse.Namespace) -> common.Result:
    revised = args.workload == "revised"
    roles = ["router", "executor", *(["planner"] if revised else [])]
    stacks = args.stacks if args.profile else None
    if args.profile == "client":
        sampling.start(stacks)
    sampled = {args.profile: stacks} if stacks else {}
    collector = Collector() if args.tracing else None
    policy = TENANTS_POLICY if args.tenants else None
    with services(
        nats.url, *roles, concurrency=args.concurrency, sampled=sampled, policy=policy
    ) as processes:
        async with planbus.connect(nats.url) as client:
            peer = PlanbusPeer(client, TOOLS[args.tool], revised=revised, tenants=args.tenants)
            meter = Meter(nats, {role: each.pid for role, each in zip(roles, processes, strict=True)}, stacks)
            measuring = common.measure(peer, "chain" if revised else args.workload, args, meter)
            result = await while_alive(processes, measuring)
    if collector:
        warm_up = result["steps"] // len(result["samples"])
        result |= collector.delivered(result["steps"] + warm_up)
    common.check(nats.replicas(), {args.replicas})
    result["per_step"] = meter.per_step(result["steps"])
    describe(result)
    return result


async def recovery(nats: Broker, args: argparse.Namespace) -> common.Result:
    with killing.workers() as pool, services(nats.url, "router", "executor", "executor") as processes:
        for executor in processes[1:]:
            pool.adopt(executor)
        async with planbus.connect(nats.url) as client:
            run = await client.submit(plan=chain_plan(tool := TOOLS[args.tool], "slow_add", tool))

            async def answer() -> int:
                return (await run.result()).answer

            return await pool.kill_and_wait(answer)


WORKLOADS = dict.fromkeys(METERED, timed) | {
    "recovery": recovery,
    "growth": growth,
    "namespace": namespace,
    "idle": extras.idle,
}


def main() -> None:
    cli = common.parser(__doc__, [*WORKLOADS, "startup"])
    cli.add_argument("--fsync", action="store_true", help="set the server's sync_interval to always")
    cli.add_argument("--tool", choices=TOOLS, default="read", help="async, unless it is plain")
    cli.add_argument(
        "--tenants", action="store_true", help="20 tenants, under a policy with rules and budgets"
    )
    cli.add_argument("--replicas", type=int, choices=[1, 3], default=1, help="nodes, each with every stream")
    cli.add_argument("--tracing", action="store_true", help="export every span and metric by OTLP")
    cli.add_argument("--concurrency", type=common.positive, help="the executor's, if not its default")
    cli.add_argument("--stored", type=common.positive, help="for growth: finished runs to store first")
    cli.add_argument("--profile", choices=["client", "router", "executor", "planner"], help="by CPU time")
    stacks = Path(tempfile.gettempdir(), "planbus-stacks.txt")
    cli.add_argument("--stacks", type=Path, default=stacks, help="where --profile writes every sample")
    args = cli.parse_args()
    if (args.profile or args.tracing) and args.workload not in METERED:
        cli.error(f"--profile and --tracing are for the workloads {', '.join(METERED)}")
    if args.profile == "planner" and args.workload != "revised":
        cli.error('only the workload "revised" has a planner to profile')
    if args.stored and (args.workload != "growth" or args.stored < 10):
        cli.error('--stored is for the workload "growth", and must be 10 or more')
    isolate()
    if args.workload == "startup":
        return common.emit(extras.startup(args))
    with broker(fsync=args.fsync, nodes=args.replicas) as nats:
        common.emit(uvloop.run(WORKLOADS[args.workload](nats, args)))


if __name__ == "__main__":
    main()
