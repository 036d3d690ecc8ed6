"""For each error code: what happened, in words that follow a step's name, and the next thing to try."""

from planbus_schemas.codes import Code

_SEE_EXECUTOR_LOG = "The traceback is in the log of the executor that ran it."

STEP_ADVICE: dict[Code, tuple[str, str]] = {
    Code.TOOL_ERROR: (
        "reported an error",
        "Fix what the tool's message names. If that is an argument, it came from the plan. "
        "If the run can do without it, give the step `fallbacks` or `optional`.",
    ),
    Code.RETRY: (
        "kept asking to be tried again",
        "Look at what the tool depends on. If it only needs longer, raise `retries` in the policy.",
    ),
    Code.CRASHED: ("crashed", f"Fix the tool. {_SEE_EXECUTOR_LOG}"),
    Code.TIMEOUT: ("timed out", "Find what the tool was waiting for, or raise its `timeout`."),
    Code.LOST: (
        "lost its executor",
        "Find out why the executor died or went silent: its log, its memory, its connection.",
    ),
    Code.UNKNOWN_OUTCOME: (
        "may or may not have taken effect",
        "Find out whether it did before you run it again. A `settle` on the tool would let the router ask.",
    ),
    Code.INVALID_RESULT: ("returned an unusable result", "Make the tool return what its annotation says."),
    Code.TOO_LARGE: (
        "handled a value that is too large",
        "Pass a path or a key in place of the data, or raise `limits.value_bytes`.",
    ),
    Code.UNAVAILABLE: (
        "was not taken by any executor",
        "See who serves it with `planbus tools`, and start one with `planbus executor --app FILE`.",
    ),
    Code.NOT_GRANTED: (
        "was refused",
        "Widen the grant if the call is wanted. If it is not, the grant has done its job: fix the plan.",
    ),
    Code.TOOL_CHANGED: (
        "changed after it was reviewed",
        "Have every executor serve one version of the tool, and run it again.",
    ),
    Code.INVALID_ARGUMENTS: (
        "was given arguments that do not fit it",
        "Fix the step's `args`. The tool was never run.",
    ),
    Code.BAD_REFERENCE: (
        "refers to something that is not there",
        "Fix the reference, or give the step that it names an `expect`. The tool was never run.",
    ),
    Code.PREREQUISITE: (
        "came before a call that it requires",
        "Plan the required call first, and make this step depend on it.",
    ),
    Code.CONTRADICTION: (
        "met something that the plan did not expect",
        "If that can happen, have the planner deal with it, or loosen `expect`. If not, fix the tool.",
    ),
    Code.FILL_FAILED: (
        "could not have its arguments filled",
        "Look at the policy's `fill_model` and the planner's log, or give the arguments in the plan.",
    ),
    Code.PROMPT_FAILED: (
        "got no usable reply from the model",
        "Look at the `fill_model` and the planner's log, shorten the prompt, or loosen its `expect`.",
    ),
    Code.REPEATS_EFFECT: (
        "would have repeated a side effect",
        "Use the earlier call's result, or set `again: true` if a second is meant. The tool was never run.",
    ),
    Code.DENIED: (
        "was refused",
        "Change that rule if the call is wanted. If it is not, the policy has done its job: fix the plan.",
    ),
    Code.APPROVAL_EXPIRED: (
        "was not approved in time",
        "Have someone watch for questions, or raise `approval_expires` in the policy.",
    ),
    Code.CHILD_FAILED: ("failed", "Run `planbus explain` on the child run."),
    Code.CANCELLED: ("was told to stop", "Look at the executor's log for who stopped it."),
}

RUN_ADVICE: dict[Code, str] = {
    Code.INVALID_PLAN: "Fix the plan; `planbus check PLAN` lists its problems and runs nothing.",
    Code.BAD_REFERENCE: "Fix the plan's `answer`. `planbus show RUN --events` has the steps' results.",
    Code.NO_PLANNER: "Serve a planner for the app, or submit a plan.",
    Code.PLANNER_ERROR: "Fix the planner, or what it depends on. Its own log has the details.",
    Code.GAVE_UP: "Give the planner what it says it lacks: a tool, an input or a clearer goal.",
    Code.NO_PROGRESS: "Have the planner answer, ask or give up when it has nothing new to try.",
    Code.UNAVAILABLE: "Start one with `planbus planner --app FILE`.",
    Code.TOO_LARGE: "Answer with less, or raise `limits.value_bytes`.",
    Code.INVALID_SUBMISSION: "Fix the submission, and submit it again.",
    Code.INTERNAL: "If it looks like a bug, report it with the router's log and `planbus show RUN --events`.",
}
