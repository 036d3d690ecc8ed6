"""The work: each run is an order that reads, counts itself in the world, charges twice and wires money."""

ANSWER = {"seen": "${count}", "charges": "${charge}", "wire": "${wire}"}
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
    }


def charges_of(order):
    return [f"{order['name']}-{part}" for part in "ab"]


def steps_of(order):
    name, usd = order["name"], order["usd"]
    return [
        {"id": "look", "tool": "look", "args": {key: order[key] for key in ("name", "size", "busy")}},
        {
            "id": "count",
            "tool": "count",
            "args": {"name": name, "counter": order["counter"], "seen": "${look}"},
        },
        {
            "id": "charge",
            "tool": "charge",
            "for_each": charges_of(order),
            "args": {"name": "${item}", "usd": usd},
            "after": ["count"],
            **({"delay": order["delay"]} if order["delay"] else {}),
        },
        {
            "id": "wire",
            "tool": "wire",
            "args": {"name": name, "usd": usd},
            "after": ["charge"],
            **({"assumes": {OPEN: {"const": True}}} if order["assumes"] else {}),
        },
    ]


def submission_of(order):
    if order["kind"] == "goal":
        return {"goal": "Fill the order", "input": order}
    if order["kind"] == "child":
        step = {"id": "child", "app": "chaos", "goal": "Fill the order", "args": order}
        return {"plan": {"steps": [step], "answer": "${child}"}, "input": order}
    return {"plan": {"steps": steps_of(order), "answer": ANSWER}, "input": order}
