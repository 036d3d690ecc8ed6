"""The rules of the router's core."""

from simulator.surgery import Mutant, before, instead

MUTANTS = {
    "stale-timer-counts": Mutant(
        "The firing of a timer that is no longer the run's is ignored.",
        [instead("planbus.router.core.decide", " and tick.at == run.timer_at", "")],
        "timers come late",
        breaks=("clock",),
    ),
    "consult-while-withdrawing": Mutant(
        "The planner is consulted once the withdrawals have finished.",
        [
            instead(
                "planbus.router.core.planning",
                "planning.question or run.calls.withdrawing",
                "planning.question",
            )
        ],
        "plans change",
        breaks=(7,),
    ),
    "unknown-falls-back": Mutant(
        "An unknown outcome blocks its step's fallbacks.",
        [
            instead(
                "planbus.router.core.unknown_outcomes",
                'choice == "assume_failed"',
                "task.fallback_index < len(task.step.fallbacks)",
            )
        ],
        "tools fail",
        breaks=(3,),
    ),
    "doubt-blocks-nothing": Mutant(
        "An unknown outcome blocks new calls to its tool in that run.",
        [instead("planbus.router.core.dispatch", "turn.run.has_unknown_outcome(pool)", "False")],
        "tools fail",
        breaks=("doubt",),
    ),
    "approval-of-the-step": Mutant(
        "An approval is for exact arguments, and a fallback needs its own.",
        [
            instead(
                "planbus.router.core.review", "[task.key, task.fallback_index, spec.pool, args]", "[task.key]"
            )
        ],
        "tools fail",
        breaks=(6,),
    ),
    "objection-ignored": Mutant(
        "A plan that a check rejects is not accepted.",
        [instead("planbus.router.core.planning", "elif reply.objections:", "elif False:")],
        "families",
        breaks=(1,),
    ),
    "unknown-succeeds": Mutant(
        "An unknown outcome completes no step by itself.",
        [
            before(
                "planbus.router.core.unknown_outcomes",
                'if choice == "fail":',
                "step_outcomes.succeed(turn, task, None)",
                "return True",
            )
        ],
        "executors die",
        breaks=(9,),
    ),
    "repeat-accepted": Mutant(
        "A plan that repeats a side effect without `again` is rejected.",
        [instead("planbus.router.core.repeats", "step.again or step.fill or", "True or")],
        "effects come twice",
        breaks=("repeat",),
    ),
    "repeat-dispatched": Mutant(
        "A call whose arguments come later is checked for a repeat when it starts.",
        [instead("planbus.router.core.repeats", "task.step.again or task.undoes or", "True or")],
        "effects come twice",
        breaks=("repeat",),
    ),
    "doubt-is-failure": Mutant(
        "An idempotent write that may have taken effect when its retries end is an unknown outcome.",
        [
            instead(
                "planbus.router.core.results", 'call.effect == "read" or (_is_retried', "True or (_is_retried"
            )
        ],
        "effects come twice",
        breaks=("doubt",),
    ),
    "earlier-doubt-forgotten": Mutant(
        "A retry that fails cleanly leaves an earlier attempt uncertain.",
        [
            instead(
                "planbus.router.core.step_outcomes",
                "not task.uncertain.attempts or task.status is StepStatus.UNKNOWN",
                "True",
            )
        ],
        "effects come twice",
        breaks=("doubt",),
    ),
    "allowance-ignored": Mutant(
        "A child run uses only the steps and calls that its parent has given it.",
        [instead("planbus.router.core.budget", "if covered(Amounts(demand.steps, 1), left, 1):", "if True:")],
        "budgets are tight",
        breaks=("budget",),
    ),
    "child-overdraws": Mutant(
        "A call of a child run waits until its parent has reserved its cost, or allowed it an overdraft.",
        [
            instead(
                "planbus.router.core.budget",
                "if priced and covered(cost, left, 1):",
                "if run.usage.allowance or (priced and covered(cost, left, 1)):",
            )
        ],
        "budgets are tight",
        breaks=("budget",),
    ),
    "no-recall": Mutant(
        "A run that lacks steps or calls recalls those that its child runs are not using.",
        [
            instead(
                "planbus.router.core.allowances",
                "if child.allowance and not child.allowance.recall and",
                "if False and",
            )
        ],
        "budgets are tight",
        breaks=("budget",),
    ),
    "late-cost-dropped": Mutant(
        "A result's cost counts even when nothing waits for it.",
        [
            before(
                "planbus.router.core.budget",
                "more = Cost()",
                "if request.rpartition('-')[2].isdigit() and request not in run.calls.in_flight: return",
            )
        ],
        "executors pause",
        breaks=("budget",),
    ),
    "rule-fails-open": Mutant(
        "A rule that cannot be evaluated refuses the call.",
        [instead("planbus.policy.rule", "raise verdict", "return False")],
        "a command runs beside the services",
        breaks=("policy",),
    ),
    "endless-retries": Mutant(
        "Attempts are bounded.",
        [instead("planbus.router.core.step_outcomes", "task.retries + 1 < retries.attempts", "True")],
        "tools fail",
        breaks=(11,),
    ),
}
