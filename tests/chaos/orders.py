"""The work: each run is an order that reads, counts itself in the world, charges twice and wires money."""

from chaos.payments import wait_of

OPEN = "shop/open"


def make_order(number, chance):
    return {
        "name": f"order-{number}",
        "kind": chance.choices(["plan", "goal", "child"], [6, 3, 1])[0],
        "counter": f"counter/{number % 8}",
        "usd": chance.randrange(1, 1000),
        "approve": chance.random() < 0.9,
        # A large result travels as a blob. A retry and a delay each need a timer.
        "size": 300_000 if chance.random() < 0.02 else 10,
        "busy": chance.random() < 0.1,
        "delay": chance.choice([0, 0, 0, 0.5, 3]),
        "assumes": chance.random() < 0.1,
        # When the fact comes that its run waits for, if it waits.
        "pays": {1: "early", 3: "late", 7: "late"}.get(number % 10),
    }


def charges_of(order):
    return [f"{order['name']}-{part}" for part in "ab"]


def steps_of(order, suffix=""):
    """`suffix` ends the id of each step."""
    name, usd = order["name"], order["usd"]
    payment = {"id": f"payment{suffix}", "wait": wait_of(order), "after": [f"count{suffix}"]}
    return [
        {
            "id": f"look{suffix}",
            "tool": "look",
            "args": {key: order[key] for key in ("name", "size", "busy")},
        },
        {
            "id": f"count{suffix}",
            "tool": "count",
            "args": {"name": name, "counter": order["counter"], "seen": f"${{look{suffix}}}"},
        },
        *([payment] if order["pays"] else []),
        {
            "id": f"charge{suffix}",
            "tool": "charge",
            "for_each": charges_of(order),
            "args": {"name": "${item}", "usd": usd},
            "after": [payment["id"] if order["pays"] else f"count{suffix}"],
            **({"delay": order["delay"]} if order["delay"] else {}),
        },
        {
            "id": f"wire{suffix}",
            "tool": "wire",
            "args": {"name": name, "usd": usd},
            "after": [f"charge{suffix}"],
            "observe": order.get("parked", False),
            **({"assumes": {OPEN: {"const": True}}} if order["assumes"] else {}),
        },
    ]


def answer_of(order, suffix=""):
    answer = {"seen": f"${{count{suffix}}}", "charges": f"${{charge{suffix}}}", "wire": f"${{wire{suffix}}}"}
    return answer | ({"payment": f"${{payment{suffix}}}"} if order["pays"] else {})


def _mailing(order):
    name = order["name"]
    return [
        {"id": "look", "tool": "look", "args": {"name": name, "size": order["size"], "busy": False}},
        {
            "id": "mail",
            "tool": "mail",
            "for_each": [f"{name}/{number}" for number in range(order["width"])],
            "args": {"name": "${item}", "usd": 0, "body": "${look}"},
        },
    ]


def submission_of(order):
    if order["kind"] == "hostile":
        # In an app with no planner, so that the run ends with its own error.
        steps = [step | {"tool": "chaos:echo"} for step in order["plan"]["steps"]]
        return {"plan": {"steps": steps}, "app": "hostile"}
    if order["kind"] == "wide":
        return {"plan": {"steps": _mailing(order), "answer": "sent"}}
    if order["kind"] == "goal":
        return {"goal": "Fill the order", "input": order}
    if order["kind"] == "child":
        step = {"id": "child", "app": "chaos", "goal": "Fill the order", "args": order}
        return {"plan": {"steps": [step], "answer": "${child}"}, "input": order}
    return {"plan": {"steps": steps_of(order), "answer": answer_of(order)}, "input": order}
