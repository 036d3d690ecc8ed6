import pytest

from planbus.policy.files import load_policy
from planbus.policy.policy import Policy
from planbus.policy.rule import RuleInput
from planbus_schemas.errors import BadInput
from planbus_schemas.tools import ToolSpec

SAMPLE = """
rules:
  - {tool: refund, args: {properties: {usd: {maximum: 50}}}, review: allow}
  - {tool: "db.drop_*", review: deny}
  - {effect: irreversible, principal: {tier: free}, review: ask}
limits: {steps: 200, replans: 5, usd: 2.0, seconds: 3600}
"""


@pytest.fixture
def load(tmp_path):
    def load(text):
        (file := tmp_path / "policy.yaml").write_text(text)
        return load_policy(file)

    return load


def review(policy, tool, args=None, principal=None, **spec):
    return policy.setting("review", RuleInput(principal or {}, ToolSpec(name=tool, **spec), args or {}))


def test_the_first_matching_rule_wins_and_with_none_only_irreversible_calls_ask(load):
    policy, free = load(SAMPLE), {"tier": "free"}
    assert review(policy, "refund", {"usd": 50}, free) == ("allow", "rules[0].review")
    assert review(policy, "refund", {"usd": 51}, free) == ("ask", "rules[2].review")
    assert review(policy, "refund", {"usd": 51}, {"tier": "paid"}) == ("ask", "default review")
    assert review(policy, "db.drop_table", effect="read") == ("deny", "rules[1].review")
    assert review(policy, "save", principal=free, effect="write") == ("allow", "default review")
    assert Policy.parse(policy.as_data()).as_data() == policy.as_data()


@pytest.mark.parametrize("args", [{"usd": "5000"}, {"usd": "NaN"}, {"usd": None}, {"usd": [99]}, {"eur": 99}])
def test_a_rule_allows_only_what_it_has_really_bounded(load, args):
    assert review(load(SAMPLE), "refund", args)[0] == "ask"


def test_rules_see_defaults_and_numbers_written_as_text(load):
    assert review(load(SAMPLE), "refund", {"usd": "19.99"})[0] == "allow"
    for default, verdict in [(5, "allow"), (500, "ask")]:
        spec = ToolSpec(name="refund", args={"properties": {"usd": {"default": default}}})
        assert load(SAMPLE).setting("review", RuleInput({}, spec, {}))[0] == verdict
    denying = load("rules: [{args: {properties: {usd: {type: number, minimum: 100}}}, review: deny}]")
    assert [review(denying, "pay", {"usd": usd})[0] for usd in ("5000", "5")] == ["deny", "ask"]


def test_a_rule_may_name_an_app_or_several_principals(load):
    policy = load("rules: [{tool: 'shop:*', principal: {tier: [free, 1]}, review: deny}]")
    cases = [("shop", "free"), ("shop", 1), ("shop", True), ("shop", "paid"), ("bank", "free")]
    verdicts = [review(policy, "pay", principal={"tier": tier}, app=app)[0] for app, tier in cases]
    assert verdicts == ["deny", "deny", "ask", "ask", "ask"]


def test_each_setting_comes_from_the_first_rule_that_sets_it(load):
    policy = load("rate: 9\nrules: [{tool: a, review: allow}, {tool: a, rate: 1}, {tool: a, rate: 2}]")
    assert policy.setting("rate", RuleInput({}, ToolSpec(name="a"))) == (1, "rules[1].rate")
    assert policy.setting("rate", RuleInput({}, ToolSpec(name="b"))) == (9, "rate")


def test_a_submission_narrows_limits_and_never_widens_them(load):
    policy = load("limits: {steps: 200.0, usd: 2}\nrules: [{principal: {tier: free}, limits: {usd: 0}}]")
    limits = policy.limits_for({}, {"steps": 999, "usd": 1, "tokens": 5, "calls": 10**9})
    assert (limits.steps, limits.usd, limits.tokens, limits.calls) == (200, 1, 5, 100_000)
    limits = policy.limits_for({"tier": "free"}, {"usd": 1})
    assert (limits.steps, limits.usd) == (200, 0)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rule: []", 'there is no key "rule". Did you mean "rules"?'),
        ("rules: [{tol: a, review: ask}]", 'rules[0]: there is no key "tol". Did you mean "tool"?'),
        ("rules: [{retries: {attemps: 1}}]", 'rules[0].retries: there is no key "attemps". Did you mean'),
        ("limits: {money: 1}", 'limits: there is no key "money". Use steps, '),
        ("limits: {seconds: 1h}", 'limits.seconds: should be a number, with no unit or quotes, not "1h"'),
        ("limits: {steps: -1}", "limits.steps: should be greater than or equal to 0"),
        ("review_plan: yes", 'review_plan: should be true or false, not "yes"'),
        ("retries: 3", "retries: should be a mapping"),
        ("rules: {tool: a}", "rules: should be a list"),
        ("rules:\n  -\n", "rules[0]: this has no value"),
        ("rules: [{review: allowed}]", "rules[0].review: should be 'allow', 'ask' or 'deny'"),
        ("rules: [{tool: a}]", "rules[0]: this rule sets nothing"),
        ("rules: [{tool: , review: allow}]", "rules[0].tool: this key has no value"),
        ("rules: [{tool: '', review: deny}]", "rules[0].tool: should have some text"),
        ("rules: [{tool: 'a, b', review: deny}]", "rules[0].tool: no tool has ',' in its name"),
        ("limits: {steps: 2.5}", "limits.steps: should be a whole number"),
        ("rules: [{args: {}, review: allow}]", "rules[0].args: should have at least one"),
        ("rules: [{principal: {}, review: allow}]", "rules[0].principal: should have at least one"),
        ("rules: [{principal: {tier: }, review: deny}]", "principal.tier needs a value"),
        ("rules: [{args: {properties: {n: {max: 1}}}, review: allow}]", 'Did you mean "maximum"?'),
        ("rules: [{args: {type: int}, review: allow}]", '"int" is not a type'),
        ("rules: [{tool: a, limits: {usd: 1}}]", "`limits` is for a whole run"),
        ("rules: [{principal: {a: 1}, concurrency: 1}]", "`concurrency` is for a tool's whole pool"),
        ("- review: allow", "should be a mapping"),
    ],
)
def test_a_faulty_policy_names_the_file_the_place_and_the_fix(load, text, message):
    with pytest.raises(BadInput, match=r"policy\.yaml") as caught:
        load(text)
    assert message in str(caught.value)
