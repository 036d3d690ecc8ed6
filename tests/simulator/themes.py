"""A seed's theme says which steps and which faults are common in it. A race needs both at once."""

from dataclasses import dataclass, field

KILLS = ("kill before", "kill after")
PAUSES = ("freeze", "stall")
LOSSES = ("lose", "lose the reply", "delay", "cut before", "cut after")
OUTAGES = ("election", "restart")
ANY = (*KILLS, *PAUSES, *PAUSES, *LOSSES, *OUTAGES, "mute")

EFFECTS = ("append", "append", "send", "pay", "book", "note")
ALL = (*EFFECTS, "look", "look", "observe", "items", "delay", "guarded", "migrate", "child", "put")
MOMENTS = (
    *("append", "dispatch", "timer", "tick", "tell", "withdraw", "watch", "ack", "read", "pull"),
    *("claim", "tool", "once", "world", "result", "intent", "submit", "intake", "delivery", "broadcast"),
    *("offer", "taken", "follow-up", "probe"),
)


@dataclass(frozen=True)
class Theme:
    name: str
    steps: tuple = ALL
    #: The chance of a fault at each such moment, and the faults to choose from.
    odds: dict = field(default_factory=dict)
    faults: tuple = ANY
    faults_at: dict = field(default_factory=dict)
    #: The shares of steps that misbehave, of runs that are cancelled or deleted, and of questions left open.
    flaws: float = 0.25
    cancels: float = 0.15
    deletions: float = 0.15
    parks: float = 0.15
    #: The shares of runs with a tight budget, and of planners that plan a finished call again.
    budgets: float = 0
    repeats: float = 0.15
    #: The share of runs whose principal is nearly one that a rule names.
    typos: float = 0
    #: Whether a command hosts the app for one of the runs, beside the services.
    private: bool = False
    policy: dict = field(default_factory=dict)
    #: Rules that come before the usual ones on limits.
    rules: tuple = ()
    runs: int = 5
    threads: int = 0
    #: Whether the planners declare triggers, and the person fires them.
    triggers: bool = False
    #: Whether the person pauses `append` now and then.
    pauses_tools: bool = False
    #: Whether `append` may get a `concurrency` or a `rate`, which keeps its calls in the queue.
    limited: bool = True
    #: For each tool of an executor. With one, calls queue.
    slots: tuple = (1, 2, 8)
    #: How long tools take.
    seconds: tuple = (0, 0, 0.02, 0.4, 1.2)
    #: Faults last for less and more than a lease (3 s), a request's timeout (5 s) and a grace (9 s).
    pauses: tuple = (0.02, 0.3, 1.5, 3.5, 4.5, 4.5, 7, 14)
    #: For how long the server remembers a message id. A short time stands for a pause of over two minutes.
    windows: tuple = (120, 120, 2)

    def fault_at(self, moment, chance):
        return chance.choice(self.faults_at.get(moment, self.faults))


THEMES = (
    Theme("a little of everything", odds=dict.fromkeys(MOMENTS, 0.02) | {"read": 0.004, "pull": 0.004}),
    Theme(
        "routers die",
        odds={"append": 0.05, "dispatch": 0.15, "timer": 0.1, "tell": 0.2, "tick": 0.2},
        faults=KILLS,
    ),
    Theme("routers pause", odds={"append": 0.06, "dispatch": 0.08, "ack": 0.04}, faults=PAUSES, flaws=0.1),
    Theme(
        "executors die",
        EFFECTS,
        {"claim": 0.1, "tool": 0.15, "once": 0.15, "world": 0.15, "result": 0.25, "intent": 0.1},
        KILLS,
    ),
    Theme(
        "executors pause",
        EFFECTS,
        {"claim": 0.2, "tool": 0.4, "result": 0.15},
        (*PAUSES, "freeze", "cut after"),
    ),
    Theme(
        "words go missing",
        odds={"append": 0.08, "claim": 0.2, "withdraw": 0.4, "ack": 0.1, "submit": 0.2, "once": 0.2},
        faults=LOSSES,
        cancels=0.4,
    ),
    Theme(
        "plans change",
        ("observe", "observe", "append", "append", "items", "note"),
        {"append": 0.08, "withdraw": 0.6, "delivery": 0.15, "claim": 0.25},
        ("delay", "stall", "lose", "lose the reply", "kill after"),
        cancels=0.3,
        slots=(1,),
    ),
    Theme(
        "the world is busy",
        ("note", "note", "guarded"),
        {"world": 0.2, "result": 0.2, "watch": 0.4, "tell": 0.15, "append": 0.04},
        (*KILLS, "stall", "cut after", "lose the reply", "delay"),
        cancels=0,
        parks=0.8,
    ),
    Theme(
        "deadlines are short",
        ("append", "append", "pay", "look", "delay", "migrate"),
        {"claim": 0.3, "tool": 0.15, "delivery": 0.05, "timer": 0.4, "tick": 0.3},
        (*PAUSES, *KILLS, "delay", "lose"),
        {"timer": ("delay", "stall"), "tick": ("kill before",)},
        policy={"queue_seconds": 2.5, "unavailable_after": 3.5, "approval_expires": 8},
    ),
    Theme(
        "families",
        ("child", "child", "child", "append", "send", "delay"),
        {"append": 0.04, "tell": 0.1, "submit": 0.2, "read": 0.01, "intake": 0.5},
        cancels=0.5,
        budgets=0.3,
        runs=3,
    ),
    Theme(
        "a deploy is rolling",
        ("migrate", "migrate", "pay", "send", "look"),
        {"tool": 0.15, "append": 0.02},
        ("drain", "drain", "kill after", "freeze"),
    ),
    Theme(
        "a command runs beside the services",
        ("append", "send", "pay", "pay", "look", "observe", "child"),
        {"tool": 0.1, "append": 0.04, "dispatch": 0.04, "claim": 0.05},
        (*KILLS, *KILLS, *PAUSES),
        deletions=0,
        typos=0.2,
        private=True,
    ),
    Theme(
        "the cluster shakes",
        odds=dict.fromkeys(("append", "claim", "world", "result", "dispatch", "timer", "once"), 0.04),
        faults=OUTAGES,
    ),
    Theme(
        "leases lapse",
        ("append", "append", "pay", "note", "look"),
        {"claim": 0.3, "vouch": 0.5, "result": 0.05},
        faults_at={"claim": ("mute",), "vouch": KILLS, "result": ("kill before", "stall")},
        flaws=0.05,
        pauses=(3.5, 3.5, 4.5, 7),
        slots=(8,),
        seconds=(0.4, 4.5, 4.5),
    ),
    Theme(
        "facts change",
        ("guarded", "guarded", "guarded", "delay"),
        {"tell": 0.25, "watch": 0.15, "append": 0.03},
        (*PAUSES, "delay", "kill after"),
        {"tell": ("kill before", "kill before", "delay")},
        cancels=0,
        parks=0.9,
    ),
    Theme(
        "timers come late",
        ("delay",),
        {"timer": 0.3},
        ("delay", "delay", "delay", "stall"),
        flaws=0.5,
        pauses=(3.5, 8, 10, 14),
        cancels=0,
        windows=(2,),
    ),
    Theme("tools fail", ("send", "send", "pay", "append"), {"tool": 0.05}, flaws=0.8, cancels=0, runs=4),
    Theme(
        "runs are forgotten",
        ("append", "send", "book", "note", "guarded", "child"),
        {"purge": 0.08, "append": 0.03},
        (*KILLS, *PAUSES, "lose the reply"),
        # Longer than any one pause, as a real retention is.
        policy={"retention": 20, "queue_seconds": 15},
        runs=3,
        deletions=0.4,
        windows=(120, 2),
    ),
    Theme(
        "reads are quick",
        ("looks", "looks", "looks", "looks", "look", "delay"),
        {"offer": 0.02, "taken": 0.02, "follow-up": 0.06},
        (*KILLS, *KILLS, *PAUSES, *LOSSES, "drain"),
        {"follow-up": (*KILLS, "kill after", *PAUSES, "lose the reply")},
        flaws=0.05,
        # Or the watchdog would end a hang before it is seen.
        policy={"unavailable_after": 300},
        runs=6,
        slots=(2, 8, 8),
        seconds=(*[0] * 10, 0.1, 4.5),
    ),
    Theme(
        "writes are quick",
        ("appends", "appends", "appends", "appends", "appends", "puts", "append"),
        {"offer": 0.02, "taken": 0.03, "follow-up": 0.05, "probe": 0.2, "tool": 0.01, "broadcast": 0.005},
        (*KILLS, *KILLS, *PAUSES, *LOSSES, *OUTAGES, "drain"),
        flaws=0.1,
        budgets=0.15,
        policy={"unavailable_after": 300},
        runs=6,
        limited=False,
        slots=(2, 8, 8),
        seconds=(*[0] * 8, 0.1, 4.5),
    ),
    Theme(
        "quick writes are withdrawn",
        ("appends", "appends", "appends", "observe", "observe"),
        {"offer": 0.1, "follow-up": 0.08, "probe": 0.1},
        ("delay", "delay", "delay", "delay", *PAUSES, "lose"),
        flaws=0.05,
        cancels=0.5,
        policy={"unavailable_after": 300},
        runs=8,
        pauses_tools=True,
        limited=False,
        slots=(2, 8, 8),
        seconds=(*[0] * 8, 0.01, 0.01, 0.1),
        pauses=(0.1, 0.2, 0.6, 1.5, 4.5),
    ),
    Theme(
        "budgets are tight",
        ("child", "child", "child", "append", "put", "guarded"),
        {"append": 0.02, "tell": 0.06, "tool": 0.02},
        (*KILLS, *PAUSES, *LOSSES),
        flaws=0.1,
        cancels=0.05,
        parks=0.5,
        budgets=1,
        runs=3,
        slots=(8,),
    ),
    Theme(
        "effects come twice",
        ("append", "append", "send", "put", "put", "observe"),
        {"tool": 0.1, "result": 0.1, "append": 0.03},
        flaws=0.5,
        cancels=0.2,
        repeats=0.9,
        runs=4,
    ),
    Theme(
        "users talk",
        odds={"append": 0.03, "entry": 0.05, "message": 0.1, "withdraw": 0.6, "tick": 0.15, "submit": 0.3}
        | {"ack": 0.02, "read": 0.004, "delivery": 0.05},
        faults=(*KILLS, *KILLS, *ANY),
        faults_at={
            "submit": ("kill before", "kill before", *PAUSES),
            "withdraw": ("kill before", "stall", "delay"),
        },
        parks=0,
        runs=0,
        threads=4,
        slots=(1,),
    ),
    Theme(
        "triggers fire",
        odds={"firing": 0.12, "minute": 0.5, "position": 0.12, "append": 0.01, "world": 0.03, "read": 0.001},
        faults=(*KILLS, *KILLS, *ANY),
        faults_at={"minute": ("kill before", "kill before", *ANY)},
        runs=0,
        triggers=True,
    ),
    Theme(
        "runs wait for facts",
        ("wait",),
        {"unwatch": 0.2, "watch": 0.08, "tell": 0.08, "append": 0.02, "world": 0.02, "tick": 0.05}
        | {"read": 0.002, "delivery": 0.01},
        faults_at={"unwatch": ("freeze", *PAUSES, *KILLS), "tell": ("kill before", "delay", *ANY)},
        cancels=0.1,
        deletions=0,
    ),
    Theme(
        "runs share a budget",
        ("append",),
        {"append": 0.05, "ledger": 0.2},
        (*KILLS, "stall", "delay", "delay", "lose the reply"),
        flaws=0,
        cancels=0,
        deletions=0,
        repeats=0,
        policy={"budgets": [{"window": "month", "usd": 0.75}]},
        runs=8,
        slots=(8,),
        # Shorter than the time after which a reservation is audited.
        pauses=(0.02, 0.3, 1.5),
    ),
    Theme(
        "tenants queue",
        ("append", "append", "note", "items"),
        {"dispatch": 0.15, "release": 0.15},
        (*KILLS, *PAUSES, "freeze", "delay", "lose the reply"),
        flaws=0.1,
        rules=({"tool": "append", "per": "tenant", "concurrency": 1},),
        runs=8,
        slots=(1, 2),
    ),
)


def theme_of(seed):
    return THEMES[seed % len(THEMES)]


def seeds_of(name, count):
    first = [theme.name for theme in THEMES].index(name)
    return range(first, first + count * len(THEMES), len(THEMES))
