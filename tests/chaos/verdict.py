"""Holds what planbus says against the ledger. Each check yields what it finds wrong."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from chaos.orders import charges_of
from chaos.payments import PAID, PREFIX


@dataclass
class Evidence:
    #: By name, each order whose submission was acknowledged.
    orders: dict
    #: By run id, the `status` and `answer` in each log, child runs included.
    runs: dict
    ledger: list
    #: By key, the values of all its versions, oldest first.
    world: dict
    #: What a trigger had to fire on, and by cause how many triggered runs succeeded.
    causes: list
    fired: dict
    #: As `world`, for the keys that runs wait for.
    payments: dict

    def noted(self, *events):
        return [entry for entry in self.ledger if entry["event"] in events]


def lost_or_hung(evidence):
    for name in evidence.orders.keys() - evidence.runs.keys():
        yield f"{name} has no log"
    for name, run in evidence.runs.items():
        if run["status"] not in ("succeeded", "failed", "cancelled"):
            yield f"{name} is still {run['status']}"


def repeated(evidence):
    """A call may start again only on a person's word, and may take effect only once even then."""
    starts, effects = Counter(), Counter()
    for entry in evidence.noted("start", "retry", "effect"):
        name, event = entry["name"], entry["event"]
        starts[name] += {"start": 1, "retry": -1}.get(event, 0)
        effects[name] += event == "effect"
        if event == "start" and starts[name] > 1:
            yield f"{name} started again by itself"
        elif event == "effect" and effects[name] > 1:
            yield f"{name} took effect again"


def unapproved(evidence):
    approved = set()
    for entry in evidence.noted("approved", "start"):
        call = entry["name"], entry["usd"]
        if entry["event"] == "approved":
            approved.add(call)
        elif entry["tool"] in ("wire", "mail") and call not in approved:
            yield f"{entry['name']} began a {entry['tool']} for {entry['usd']} with no approval before it"


def lost_writes(evidence):
    for entry in evidence.noted("wrote"):
        values = evidence.world.get(entry["key"], [])[entry["version"] - 1 :]
        if not values or values[0]["by"] != entry["name"]:
            yield f"version {entry['version']} of {entry['key']} is not the write of {entry['name']}"
    for key, values in evidence.world.items():
        if [value["n"] for value in values] != list(range(1, len(values) + 1)):
            yield f"an update of {key} did not build on the one before"


def doubled_writes(evidence):
    for key, values in evidence.world.items():
        for name, times in Counter(value["by"] for value in values).items():
            if times > 1:
                yield f"{name} wrote {key} {times} times"


def stale_reads(evidence):
    for entry in evidence.noted("stale"):
        yield f"{entry['name']} did not find its own write in a snapshot"


def unfounded(evidence):
    receipts = {entry["name"]: entry["receipt"] for entry in evidence.noted("effect")}
    written = defaultdict(set)
    for entry in evidence.noted("wrote"):
        written[entry["name"]].add(entry["key"])
    for name, order in evidence.orders.items():
        if (run := evidence.runs.get(name)) and run["status"] == "succeeded" and not _is_hostile(order):
            charges = [receipts.get(each, "no effect") for each in charges_of(order)]
            true = {"seen": order["size"], "charges": charges, "wire": receipts.get(name, "no effect")}
            if {part: value for part, value in run["answer"].items() if part != "payment"} != true:
                yield f"{name} answered {run['answer']}, and the ledger has {true}"
            elif missing := {order["counter"], f"left/{name}", f"right/{name}"} - written[name]:
                yield f"{name} never wrote {sorted(missing)}"


def needless_failures(evidence):
    denied = {entry["name"] for entry in evidence.noted("denied")}
    for name in evidence.orders.keys() - denied:
        order, run = evidence.orders[name], evidence.runs.get(name)
        if not run or run["status"] not in ("failed", "cancelled") or _is_hostile(order):
            continue
        called_off = order.get("kind") == "wide" and run["status"] == "cancelled"
        # A planner whose steps were renamed under it asks for their effects again.
        kept_from_repeating = order.get("parked") and "repeats" in str(run.get("error"))
        if not (called_off or kept_from_repeating):
            yield f"{name} {run['status']}: {run.get('error')}"


def _is_hostile(order):
    return order.get("kind") == "hostile"


def hostile_unexplained(evidence):
    for name, order in evidence.orders.items():
        run = evidence.runs.get(name)
        ended = run and run["status"] in ("succeeded", "failed", "cancelled")
        if _is_hostile(order) and ended:
            code, _, message = str(run.get("error")).partition(": ")
            if code != order["code"] or order["cause"] not in message:
                yield f"{name} {run['status']}: {code}: {message:.300}"


def misfired(evidence):
    for cause in evidence.causes:
        if (runs := evidence.fired.get(cause, 0)) != 1:
            yield f"{cause} has {runs} runs"


def wrong_wakeups(evidence):
    """No wait has a timeout, so a wake-up that is lost leaves its run hung."""
    for name, order in evidence.orders.items():
        if order.get("pays") and (run := evidence.runs.get(name)) and run["status"] == "succeeded":
            values, got = evidence.payments.get(PREFIX + name, []), run["answer"].get("payment")
            if [got] != [value for value in values if value.startswith(PAID)][:1]:
                yield f"{name} woke with {got!r}, and its key had {values}"


def stuck(evidence):
    for entry in evidence.noted("stuck"):
        yield f"{entry['name']} did not {entry['what']} in time"


CHECKS = {
    "runs lost or hung": lost_or_hung,
    "repeated calls that are not idempotent": repeated,
    "unapproved effects": unapproved,
    "lost world writes": lost_writes,
    "doubled world writes": doubled_writes,
    "stale snapshots": stale_reads,
    "successes that the ledger does not bear out": unfounded,
    "failures that no order called for": needless_failures,
    "hostile runs that did not fail with their cause": hostile_unexplained,
    "firings of a trigger with no run, or with two": misfired,
    "waits that ended with a wrong value": wrong_wakeups,
    "work that a fault held up": stuck,
}


def judge(evidence):
    return {title: list(check(evidence)) for title, check in CHECKS.items()}
