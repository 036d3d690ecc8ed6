"""Which models have a price, and that a limit in dollars admits no other."""

import pytest
from pydantic_ai.messages import ModelResponse
from pydantic_ai.usage import RequestUsage

from planbus import App, ModelPlanner, Plan, Step
from planbus.common.model_spec import parse_model_specs
from planbus.evals import evaluate
from planbus.models.prices import cost_of, has_price
from planbus.models.providers import client_for
from planbus.testing import simulate
from support.model_server import ModelServer, Says, Status
from support.scripted import give_up

pytestmark = pytest.mark.filterwarnings("ignore:Model .* is deprecated")

HOSTED = "gpt-6.1-sol"
FILL = {"steps": [{"id": "n", "tool": "note", "fill": ["text"]}], "answer": "${n}"}
CAP = {"usd": 1}


@pytest.fixture
def server():
    with ModelServer(then=give_up()) as server:
        yield server


def notes(model, **settings):
    app = App("notes")

    @app.tool(effect="read")
    def note(text: str) -> str:
        return text

    app.planner(ModelPlanner(model, **settings))
    return app


@pytest.mark.parametrize(
    ("name", "address", "known"),
    [
        (f"openai:{HOSTED}", None, True),
        ("anthropic:claude-sonnet-5-5", None, True),
        ("google:gemini-3.8-flash", None, True),
        (f"openai:{HOSTED},url=https://api.openai.com/v1", None, True),
        ("openai:not-yet-listed", None, False),
        ("openai:not-yet-listed,price=0/0", None, True),
        (f"openai:{HOSTED},url=http://127.0.0.1:8000/v1", None, False),
        (f"openai:{HOSTED}", "OPENAI_BASE_URL", False),
        ("anthropic:claude-sonnet-5-5", "ANTHROPIC_BASE_URL", False),
        ("google:gemini-3.8-flash", "GOOGLE_GEMINI_BASE_URL", False),
    ],
)
def test_a_list_price_holds_only_at_its_providers_address(monkeypatch, name, address, known):
    """No request is sent."""
    for provider in ("OPENAI", "ANTHROPIC", "GOOGLE"):
        monkeypatch.setenv(f"{provider}_API_KEY", "own-key")
        monkeypatch.delenv(f"{provider}_BASE_URL", raising=False)
    if address:
        monkeypatch.setenv(address, "http://127.0.0.1:8000/v1")
    [choice] = parse_model_specs(name)
    client = client_for(choice)
    assert has_price(choice, client) is known
    for cached in (0, 5_000):
        usage = RequestUsage(input_tokens=1_000, output_tokens=10, cache_read_tokens=cached)
        response = ModelResponse([], usage=usage, provider_name=client.system, provider_url=client.base_url)
        cost = cost_of(choice, response, sent=0, received=0, hosted=False)
        assert (cost.usd > 0) is (known and not choice.price)


@pytest.mark.parametrize(
    ("name", "cached", "usd"),
    [("own,price=10/0/1", 0, 10), ("own,price=10/0/1", 900_000, 1.9), ("own,price=10/0", 900_000, 10)],
)
def test_cached_tokens_have_their_own_price(name, cached, usd):
    usage = RequestUsage(input_tokens=1_000_000, cache_read_tokens=cached)
    [spec] = parse_model_specs(f"openai:{name}")
    assert cost_of(spec, ModelResponse([], usage=usage), sent=0, received=0, hosted=False).usd == usd


@pytest.mark.parametrize("name", [f"openai:{HOSTED}", "anthropic:claude-sonnet-5-5"])
def test_with_no_price_for_them_cached_tokens_get_the_listed_discount(server, name):
    server.script = [Says(give_up(), tokens=(400, 0), cached=cached) for cached in (0, 360)]
    app = notes(f"{name},url={server.url},price=10/50,max_tokens=9")
    fresh, cached = (simulate(app, "go").cost for _ in range(2))
    assert (fresh.usd, fresh.tokens, cached.tokens) == (pytest.approx(0.004), 400, 400)
    assert 0 < cached.usd < fresh.usd / 2


def test_your_own_server_is_not_charged_the_price_of_a_model_whose_name_it_bears(server):
    run = simulate(notes(server.named(HOSTED)), "go", limits={"tokens": 1_000})
    assert (run.error.code, run.cost.usd, run.cost.tokens) == ("gave_up", 0, 120)


def test_a_limit_in_dollars_refuses_an_unpriced_model_wherever_it_is_named(server):
    unpriced, priced = server.named(HOSTED), f"{server.name},price=1/1"
    parent = App("parent")
    parent.planner(lambda state: Plan([Step("c", app="notes", goal="go")], answer="${c}"))
    runs = [
        simulate(notes(unpriced), "go", limits=CAP),
        simulate(notes(unpriced), "go", policy={"limits": CAP}),
        simulate(notes(priced), "go", limits=CAP, policy={"planning_model": unpriced}),
        simulate(parent, "go", limits=CAP, apps=[notes(unpriced)]),
    ]
    errors = [run.error for run in runs]
    for app, policy in [(notes(priced, fill_model=unpriced), {}), (notes(priced), {"fill_model": unpriced})]:
        errors.append(simulate(app, plan=FILL, limits=CAP, policy=policy).steps["n"].error)
    assert [error for error in errors if "price=" not in error.message or HOSTED not in error.message] == []
    assert {request.body["model"] for request in server.requests} == {"scripted"}


def test_an_unpriced_fallback_is_not_asked_under_a_limit_in_dollars(server):
    app = notes(f"{server.name},price=0/0", fallback=server.named("spare"))
    assert simulate(app, "go", limits=CAP).error.code == "gave_up"
    server.then = Status(401)
    assert "price=" in simulate(app, "go", limits=CAP).error.message
    assert [request.body["model"] for request in server.requests] == ["scripted"] * 2


def test_an_eval_holds_a_model_to_the_same_rule(server, tmp_path):
    case = {"goal": "go", "limits": CAP, "expect": {"intent": "give_up"}}
    [trial] = evaluate(notes(server.name), [case], record=tmp_path / "replies.json").trials
    assert "price=" in trial.error
    assert server.requests == []
