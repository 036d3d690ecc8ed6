"""Holds what planbus says against the ledger. Each check yields what it finds wrong."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from chaos.orders import charges_of


@dataclass
class Evidence:
    #: By name, each order whose submission was acknowledged.
    orders: dict
    #: By run id, the `status` and `answer` in each log, child runs included.
    runs: dict
    ledger: list
    #: By key, the values of all its versions, oldest first.
    world: dict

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
        elif entry["tool"] == "wire" and call not in approved:
            yield f"{entry['name']} wired {entry['usd']} with no approval before it"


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
        if (run := evidence.runs.get(name)) and run["status"] == "succeeded":
            charges = [receipts.get(each, "no effect") for each in charges_of(order)]
            true = {"seen": order["size"], "charges": charges, "wire": receipts.get(name, "no effect")}
            if run["answer"] != true:
                yield f"{name} answered {run['answer']}, and the ledger has {true}"
            elif missing := {order["counter"], f"left/{name}", f"right/{name}"} - written[name]:
                yield f"{name} never wrote {sorted(missing)}"


def needless_failures(evidence):
    denied = {entry["name"] for entry in evidence.noted("denied")}
    for name in evidence.orders.keys() - denied:
        if (run := evidence.runs.get(name)) and run["status"] in ("failed", "cancelled"):
            yield f"{name} {run['status']}: {run.get('error')}"


CHECKS = {
    "runs lost or hung": lost_or_hung,
    "repeated calls that are not idempotent": repeated,
    "unapproved effects": unapproved,
    "lost world writes": lost_writes,
    "doubled world writes": doubled_writes,
    "stale snapshots": stale_reads,
    "successes that the ledger does not bear out": unfounded,
    "failures other than a denial": needless_failures,
}


def judge(evidence):
    return {title: list(check(evidence)) for title, check in CHECKS.items()}
