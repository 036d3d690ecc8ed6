import json

from console.harness import at, step


def test_no_route_shows_a_secret_result_or_a_rejected_plans_input(api):
    steps = step("t", "issue"), step("n", "note", {"key": "leak/issued", "value": {"code": "${t.token}"}})
    run = api.start(*steps, step("out", "fail", {"text": "no ${t.token}"}, after=["n"]))
    seen = [api.until(run, "failed"), api.get(f"{at(run)}/explanation"), api.get(at(run, "page"))]
    seen += [api.get(f"{at(run, 'page')}/step", step=key, whole=True) for key in ("t", "n", "out")]
    seen += [api.get(f"v1/world/{name}", key="leak/issued") for name in ("history", "why")]

    rejected = api.start(step("in", "login", {"pasword": "${input.pw}"}), input={"pw": "zqj-given"})
    api.until(rejected, "failed")
    seen.append(api.get(at(rejected, "page")))
    with api.events(f"{at(run)}/events") as events:
        seen.append(list(events))
    for document in map(json.dumps, seen):
        assert "***" in document and "zqj" not in document
