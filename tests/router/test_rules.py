"""No rule is lost: not to a pattern that gives up, a principal that is nearly its own, or a typo."""

from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal
from uuid import UUID

import pytest
from pydantic import AliasChoices, BaseModel, Field, StringConstraints

from planbus import App
from planbus.hosting.app import definition_of
from planbus.policy.files import load_policy
from planbus.policy.policy import Policy
from planbus.policy.rule import RuleInput
from planbus.testing import simulate
from planbus_schemas.errors import BadInput
from planbus_schemas.tools import ToolSpec
from support.story import Story, step

DROP = {"pattern": "DROP(?! VIEW)"}
LONG = "INSERT 1; " * 110_000 + "DROP TABLE users"


def on(name, schema, **settings):
    return {"args": {"properties": {name: schema}, "required": [name]}, **settings}


def story(rules, args=None, tool="write", **submission):
    return Story(step("a", tool, args, fallbacks=[{"tool": "put"}]), policy={"rules": rules}, **submission)


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (DROP, LONG),
        ({"not": DROP}, LONG),
        ({"if": DROP, "else": False}, LONG),
        ({"oneOf": [DROP, {"type": "null"}]}, LONG),
        ({"contains": DROP}, [LONG]),
        ({"patternProperties": {DROP["pattern"]: False}}, {LONG: 1}),
        ({"not": {"propertyNames": DROP}}, {LONG: 1}),
    ],
    ids=["pattern", "not", "if", "oneOf", "contains", "patternProperties", "propertyNames"],
)
@pytest.mark.parametrize(
    "setting", [{"review": "deny"}, {"review": "allow"}, {"on_unknown": "fail"}], ids=str
)
def test_a_pattern_that_gives_up_refuses_the_call(schema, value, setting):
    s = story([on("sql", schema, **setting)], {"sql": value})
    assert (s.sent, s.report.error.code) == ([], "denied")
    assert (
        "rules[0] of the policy cannot be evaluated: the pattern at properties.sql" in s.report.error.message
    )


@pytest.mark.parametrize(
    "rules",
    [
        [on("sql", DROP, tool="erase", review="deny")],
        [on("sql", DROP, principal={"tier": "free"}, review="deny")],
        [{"args": {"properties": {"sql": DROP}, "required": ["other"]}, "review": "deny"}],
        [{"tool": "write", "review": "allow"}, on("sql", DROP, review="deny")],
        [on("sql", {"pattern": "TRUNCATE"}, review="deny")],
    ],
)
def test_a_pattern_that_decides_nothing_refuses_nothing(rules):
    assert len(story(rules, {"sql": LONG}).sent) == 1


def test_an_expectation_that_cannot_be_checked_is_broken_and_says_so():
    s = Story(step("a", expect={"not": DROP}))
    s.returns("a", LONG)
    assert s.report.error.code == "contradiction"
    assert "cannot be checked, as the pattern at not.pattern takes too many steps" in s.report.error.message


@pytest.mark.parametrize(
    ("expect", "value", "status"),
    [
        ({"minItems": 1}, None, "failed"),
        ({"minItems": 1}, "no hits", "failed"),
        ({"properties": {"usd": {"maximum": 5}}}, {"usd": "900"}, "failed"),
        ({"minItems": 1}, [0], "succeeded"),
        ({"minItems": 1, "type": ["array", "null"]}, None, "succeeded"),
    ],
)
def test_a_bound_in_expect_implies_its_type(expect, value, status):
    s = Story(step("a", expect=expect))
    s.returns("a", value)
    assert s.report.status == status


@pytest.mark.parametrize(("facts", "status"), [({}, "failed"), ({"seats": 1}, "succeeded")])
def test_an_absent_fact_meets_no_minimum(facts, status):
    app = App()
    app.tool(name="book", effect="write")(lambda: None)
    plan = {"steps": [step("a", "book", assumes={"seats": {"minimum": 1}})]}
    assert simulate(app, plan=plan, facts=facts).status == status


NEAR = [
    ("trial", {"tenant": "trial "}),
    ("trial", {"tenant": "\u200btrial\n"}),
    ("trial", {"tenant ": "trial"}),
    ("trial", {"tenant": ["paid", "trial"]}),
    ("acme inc", {"tenant": "acme\xa0inc"}),
    ("acme\xa0inc", {"tenant": "acme inc"}),
    ("caf\xe9", {"tenant": "cafe\u0301"}),
    (True, {"tenant": "True"}),
    ("yes", {"tenant": True}),
    (1.1, {"tenant": "1.10"}),
    ("42", {"tenant": 42.0}),
]


@pytest.mark.parametrize(("wanted", "principal"), NEAR, ids=ascii)
def test_a_principal_that_is_nearly_a_rules_neither_escapes_it_nor_gains_by_it(wanted, principal):
    def under(**rule):
        return story([{"principal": {"tenant": wanted}, **rule}], tool="send", principal=principal).report

    error = under(tool="send", review="deny").error
    assert error.code == "denied" and "rules[0] of the policy cannot be evaluated: principal" in error.message
    assert under(limits={"usd": 1}).error.code == "invalid_submission"
    assert under(tool="send", review="allow").status == "waiting"
    assert under(tool="erase", review="deny").status == "waiting"


@pytest.mark.parametrize("principal", [{}, {"tenant": "trials"}, {"tenant": None}, {"tenant": ["paid"]}])
def test_another_principal_is_not_affected(principal):
    assert len(story([{"principal": {"tenant": "trial"}, "review": "deny"}], principal=principal).sent) == 1


class Options(BaseModel):
    force: bool = Field(False, validation_alias=AliasChoices("force", "f"))
    cascade: bool = True


ROOT = UUID("aaaaaaaa-0000-0000-0000-000000000001")


def app_with(annotation):
    app = App()

    @app.tool(effect="write")
    def wipe(x: annotation) -> None: ...

    @app.tool(effect="write")
    def other() -> None: ...

    return app


@pytest.mark.parametrize(
    ("annotation", "schema", "harmful", "harmless"),
    [
        (Options, on("force", {"const": True})["args"], {"f": True}, {"f": False}),
        (Options, on("cascade", {"const": True})["args"], {}, {"cascade": False}),
        (Path, {"const": "/etc/passwd"}, "/etc//./passwd", "/tmp/passwd"),
        (UUID, {"const": str(ROOT)}, ROOT.hex.upper(), str(UUID(int=2))),
        (Annotated[str, StringConstraints(strip_whitespace=True, to_lower=True)], {"const": "a"}, " A", "b"),
        (Decimal, {"enum": [0, 10]}, "10.00", "5"),
        (str, {"const": 2**60 + 1}, str(2**60 + 1), str(2**60)),
        (tuple[Decimal, str], {"prefixItems": [{"type": "number", "minimum": 9}]}, ["10", ""], ["1", ""]),
        (list[Decimal], {"contains": {"type": "number", "minimum": 9}}, ["1", "10"], ["1"]),
    ],
)
def test_a_rule_holds_for_what_the_tool_would_receive(annotation, schema, harmful, harmless):
    def run(value):
        plan = {"steps": [step("a", "wipe", {"x": value}, fallbacks=[{"tool": "other"}])]}
        return simulate(app_with(annotation), plan=plan, policy={"rules": [on("x", schema, review="deny")]})

    refused = run(harmful)
    assert (refused.error.code, refused.calls) == ("denied", []) and "rules[0]" in refused.error.message
    assert [call.tool for call in run(harmless).calls] == ["wipe"]


def test_an_approval_or_an_earlier_rule_still_lets_such_a_call_through():
    app, plan = app_with(Options), {"steps": [step("a", "wipe", {"x": {"f": True}})]}
    forced = on("x", on("force", {"const": True})["args"], review="ask")

    def under(*rules):
        return simulate(app, plan=plan, policy={"rules": list(rules)})

    assert under(forced).error.code == "denied"
    assert under(forced, {"review": "ask"}).approve().status == "succeeded"
    assert under({"tool": "wipe", "review": "allow"}, forced).status == "succeeded"


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"oneOf": [{"maximum": 50}, {"const": "none"}]}, "all"),
        ({"if": True, "then": {"maximum": 50}}, [5000]),
        ({"contains": {"maximum": 50}}, [None]),
        ({"type": "string", "format": "ipv4"}, "example.com"),
    ],
)
def test_a_rule_allows_nothing_that_it_only_seems_to_bound(schema, value):
    assert story([on("x", schema, review="allow")], {"x": value}, "send").report.status == "waiting"


def spec_of(pool):
    app, _, name = pool.rpartition(":")
    return ToolSpec(app=app or "shop", name=name)


def verdicts(rules, spec, *others):
    """The error at the start, and the refusal of a call. They must agree."""
    policy, pools = Policy.parse({"rules": rules}), {each.pool: each for each in (spec, *others)}
    refusal = policy.refusal(RuleInput({}, spec, {}), pools)
    try:
        policy.inspect(pools.values())
    except BadInput as error:
        assert str(error).partition(": ")[2].rstrip(".") in refusal.message
        return str(error)
    assert refusal is None
    return None


@pytest.mark.parametrize(
    ("written", "tool"),
    [
        *((typo, "drop_table") for typo in ("drop_tabel", "drop_tale", "drop_tables", "drop_tabme")),
        *((typo, "drop_table") for typo in ("dropTable", "drop-table", "DROP_TABLE", "shop.drop_table")),
        *((typo, "drop_table") for typo in ("shop:drop_tabel", "shpo:drop_table", "shpo:*", "*:drop_tabel")),
        *((typo, "db.drop_table") for typo in ("db.dorp_*", "db_drop_*", "drop_table", "drop_*", "*_tabel")),
        ("pya", "pay"),
        *((typo, "delete_user") for typo in ("delte_*", "delet_*", "*_users")),
    ],
)
def test_a_rule_that_nearly_names_a_tool_is_refused_until_it_is_said_to_be_meant(written, tool):
    error = verdicts([{"tool": written, "review": "deny"}], spec_of(tool))
    assert f'rules[0]: "{written}" matches no tool. Did you mean' in error
    meant = error.rpartition(": ")[2].strip('".')
    assert meant.replace("[", "").replace("]", "") == written
    assert verdicts([{"tool": meant, "review": "deny"}], spec_of(tool)) is None


@pytest.mark.parametrize(
    ("written", "tool"),
    [
        ("set_user", "get_user"),
        ("db.set_*", "db.get_user"),
        ("unlock", "lock"),
        ("export_data", "import_data"),
        ("pay_v1", "pay_v2"),
        ("shop2:refund", "refund"),
        ("bank:refund", "refund"),
        ("*drop*", "get_property"),
        ("drop_*", "dropdown"),
        ("rm", "rs"),
        ("drop_*", "crop_image"),
        ("kill_*", "fill_form"),
        ("pay*", "say_hello"),
        ("pay*", "play_song"),
        ("send_*", "seed_database"),
        ("delete_*", "deleted_items"),
        ("db.drop_image", "db.crop_image"),
        ("lock_user", "block_user"),
    ],
)
def test_another_name_is_no_typo(written, tool):
    assert verdicts([{"tool": written, "review": "deny"}], spec_of(tool)) is None


def test_a_near_name_is_no_typo_where_it_exists_or_could_change_nothing():
    deny, user = {"tool": "delete_users", "review": "deny"}, spec_of("delete_user")
    assert verdicts([deny], user, spec_of("admin:delete_users")) is None
    assert verdicts([{"tool": "delete_user", "review": "ask"}, deny], user) is None
    assert verdicts([deny | {"effect": "read"}], user) is None
    assert verdicts([on("id", {"const": 1}, tool="delete_user", review="allow"), deny], user)


def test_a_router_that_started_before_the_tools_follows_the_registry():
    def call(s):
        bench = s.bench.for_run(f"run{len(s.bench.runs)}")
        return Story(step("a", "erase"), bench=bench)

    s = story([{"tool": "erases", "review": "ask"}], tool="erase")
    assert (s.sent, s.report.error.code) == ([], "denied")
    assert "rules[0] of the policy seems to be meant for it" in s.report.error.message
    s.environment.pools["default:erases"] = ToolSpec(name="erases")
    assert len(call(s).sent) == 1
    del s.environment.pools["default:erases"]
    assert call(s).sent == []


def deploy(env: Literal["prod", "test"], replicas: int, options: list[Options], dry: bool, tag: str): ...


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"properties": {"replica": {"minimum": 9}}}, 'no argument "replica". Did you mean "replicas"?'),
        ({"not": {"required": ["Dry"]}}, 'no argument "Dry". Did you mean "dry"?'),
        ({"anyOf": [{"$ref": "#/$defs/a"}], "$defs": {"a": {"required": ["tags"]}}}, 'no argument "tags"'),
        ({"properties": {"options": {"contains": {"required": ["froce"]}}}}, 'no argument "options.froce"'),
        ({"properties": {"env": {"enum": ["test", "Prod"]}}}, 'is never "Prod". Did you mean "prod"?'),
        ({"properties": {"dry": {"const": "no"}}}, "Write true or false"),
        ({"properties": {"replicas": {"const": "0"}}}, "It is a number"),
        ({"properties": {"tag": {"const": True}}}, "It is text"),
        ({"properties": {"replica": {"minimum": 9}, "replicas": {}}}, None),
        ({"properties": {"region": {"const": "eu"}}}, None),
        ({"properties": {"env": {"enum": ["prod", "disaster"]}}}, None),
        ({"properties": {"replicas": {"enum": ["0", 0]}}}, None),
        ({"properties": {"options": {"$ref": "#"}}, "items": {"$ref": "#"}}, None),
    ],
)
def test_a_rule_that_nearly_names_an_argument_or_its_value_is_refused(args, message):
    app = App()
    app.tool(deploy)
    error = verdicts([{"args": args, "review": "deny"}], definition_of(app).tools["deploy"].spec)
    assert message in error if message else error is None


def test_a_rule_for_a_tool_that_is_nothing_like_these_is_a_warning():
    rules = [{"tool": tool, "review": "deny"} for tool in ("wipe", "shop:wipe", "bank:wipe", "wip[e]")]
    assert Policy.parse({"rules": rules}).inspect([spec_of("refund")]) == [
        'policy, rules[0]: "wipe" matches no tool of this app.',
        'policy, rules[1]: "shop:wipe" matches no tool of this app.',
    ]


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (
            {"principal": {"tenant": "acme\xa0inc"}},
            r"rules\[0\].principal.tenant: .* U\+00A0 \(no-break space\)",
        ),
        ({"principal": {"tenant": ["a", "b "]}}, "starts or ends with a space"),
        ({"principal": {"ten\u200dant": "a"}}, r"the key .* U\+200D"),
        ({"principal": {"tenant": "\u201ctrial\u201d"}}, "curly quotes"),
        (on("env", {"enum": ["prod\u200b"]}), r"U\+200B"),
        (on("env", {"const": "prod\ufe0f"}), r"U\+FE0F"),
        (on("env", {"enum": [" prod"]}), "starts or ends with white space"),
        (on("env", {"const": "cafe\u0301"}), "an accent as a character of its own"),
        (on("env ", {"const": "prod"}), "starts or ends with a space"),
        (on("description", {"const": "a\xadb"}), "soft hyphen"),
        (on("sql", {"pattern": "\bDROP\b"}), "word boundary"),
        (on("sql", {"pattern": "DROP\n"}), "ends in a line break"),
    ],
)
def test_an_invisible_character_is_refused_but_a_stored_policy_stays_in_force(rule, message):
    data = {"rules": [rule | {"review": "deny"}]}
    with pytest.raises(BadInput, match=message):
        load_policy(data)
    assert Policy.parse(data).as_data() == data


def test_the_joiners_of_other_scripts_and_the_spaces_of_plain_text_are_meant():
    texts = ["\u0645\u06cc\u200c\u0631\u0648\u0645", "\u5c71\u3000\u7530", "\u2764\ufe0f", "a\tb\nc", " "]
    data = {"rules": [on("x", {"enum": texts, "description": "50\xa0%"}, review="deny")]}
    assert load_policy(data).as_data() == data


@pytest.mark.parametrize(("cancelled", "sent"), [(False, 0), (True, 1)])
def test_a_fork_of_a_run_that_goes_on_asks_before_a_side_effect(cancelled, sent):
    source = Story(step("a"), step("pay", "write", after=["a"]))
    if cancelled:
        source.cancel()
    fork = source.fork()
    fork.returns("a")
    assert len(fork.calls("pay")) == sent
    assert cancelled or "was still at work" in fork.question("pay").text
