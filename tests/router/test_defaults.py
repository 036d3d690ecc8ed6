"""An approval shows the tool's defaults, and covers no others."""

from typing import Annotated, Literal

import msgspec
import pytest
from pydantic import BaseModel, Field, SecretStr

from planbus import App
from planbus.cli.render.questions import describe
from planbus.common.jsonschema.defaults import effective_args
from planbus.router.core import review
from planbus.testing import simulate
from planbus_schemas.intents import Continue
from support.story import Story, step

Secret = Annotated[str, Field(json_schema_extra={"writeOnly": True})]


class Card(BaseModel):
    kind: Literal["card"]
    capture: bool = True


class Wire(BaseModel):
    kind: Literal["wire"]
    fee: int = 9
    tags: list[str] = Field(default_factory=list)


class Login(BaseModel):
    user: str = "root"
    password: Secret = "hunter2"


class Pay(BaseModel):
    ways: list[Card | Wire]
    wipe: bool = True
    login: Login = Login()
    token: Secret | None = None


def test_defaults_are_added_at_every_depth_and_secret_ones_are_masked():
    args = {"ways": [{"kind": "card"}, {"kind": "wire"}, {"kind": "wire", "fee": 0}], "wipe": False}
    before = msgspec.json.encode(args)
    whole = effective_args(Pay.model_json_schema(), args)
    assert whole.args == {
        "ways": [{"kind": "card", "capture": True}, {"kind": "wire", "fee": 9}, {"kind": "wire", "fee": 0}],
        "wipe": False,
        "login": {"user": "root", "password": "***"},
        "token": None,
    }
    assert (whole.unstated, msgspec.json.encode(args)) == (("ways[].tags",), before)


class Options(BaseModel):
    dry_run: bool = Field(False, validation_alias="dryRun")


@pytest.mark.parametrize("given", [{"dry_run": True}, {"dryRun": True}, {}])
def test_a_field_with_two_names_is_shown_once(given):
    app = App()

    @app.tool
    def deploy(options: Options, key: SecretStr = SecretStr("hunter2")) -> None: ...  # noqa: B008

    with simulate(app, plan={"steps": [step("a", "deploy", {"options": given})]}) as run:
        assert run.questions[0].args == {"options": given or {"dryRun": False}}
        assert list(run.questions[0].calls[0].unstated) == ["key"]


def test_a_default_on_which_the_alternatives_differ_is_only_named():
    either = {"anyOf": [{"properties": {"n": {"default": n}}} for n in (1, 2)]}
    assert effective_args({"properties": {"a": either}}, {"a": {}})[:2] == ({"a": {}}, ("a.n",))


def test_an_argument_that_a_model_will_fill_has_no_default():
    assert effective_args(wiping(True), {}, later=["wipe"])[:2] == ({}, ())


def test_defaults_do_not_swell_a_question_without_bound():
    schema = {"properties": {"rows": {"items": {"properties": {"text": {"default": "x" * 10_000}}}}}}
    whole = effective_args(schema, {"rows": [{}] * 1000})
    assert (len(msgspec.json.encode(whole.args)) < 1.1 * 2**20, whole.unstated) == (True, ("rows[].text",))


def test_a_huge_argument_is_walked_only_so_far_and_still_bound_to_its_defaults():
    rows = {"rows": [{"wipe": False}] * 20_000 + [{}]}
    kept, wiped = (
        effective_args({"properties": {"rows": {"items": wiping(it)}}}, rows) for it in (False, True)
    )
    assert (wiped.args, wiped.unstated) == (rows, ("rows…",))
    assert kept.digest != wiped.digest


def wiping(default):
    return {"type": "object", "properties": {"wipe": {"type": "boolean", "default": default}}}


def awaiting_approval(schema, policy, args=None):
    """Its write waits for an approval, and the planner is being consulted, so that nothing starts yet."""
    s = Story(step("a"), step("look", observe=True, after=["a"]), planner=True, policy=policy)
    s.redeploy("write", args=schema)
    s.returns("a")
    s.returns("look")
    s.plans(step("again", observe=True), step("w", "write", args))
    s.returns("again")
    return s


ONE, WHOLE = {"rules": [{"tool": "write", "review": "ask"}]}, {"review_plan": True}
either_review = pytest.mark.parametrize("policy", [ONE, WHOLE], ids=["one call", "the plan"])


@either_review
def test_a_person_and_a_program_see_the_defaults_and_the_call_is_sent_as_planned(policy):
    s = awaiting_approval(Pay.model_json_schema(), policy, args := {"ways": [{"kind": "wire"}]})
    [question] = s.report.questions
    [call] = question.calls
    assert (call.args["wipe"], question.args) == (True, call.args if policy is ONE else None)
    text = describe(question)
    assert '"wipe": true' in text and 'not shown, for "ways[].tags"' in text
    assert b"hunter2" not in msgspec.json.encode(question)
    s.approve(question)
    s.decides(Continue())
    assert [sent.args for sent in s.calls("w")] == [args]


@either_review
@pytest.mark.parametrize("before", [wiping(False), {"type": "object"}], ids=["changed", "added"])
def test_a_default_that_changes_after_the_question_is_asked_about_again(policy, before):
    s = awaiting_approval(before, policy)
    s.redeploy("write", args=wiping(True))
    s.approve(s.report.questions[0])
    s.decides(Continue())
    assert (s.calls("w"), s.question("w").args) == ([], {"wipe": True})
    assert "defaults have changed" in s.question("w").text
    s.approve("w")
    assert len(s.calls("w")) == 1


def test_a_default_that_the_call_does_not_rely_on_may_change():
    s = awaiting_approval(wiping(False), ONE, {"wipe": False})
    s.redeploy("write", args=wiping(True))
    s.approve("w")
    s.decides(Continue())
    assert len(s.calls("w")) == 1


@either_review
def test_an_approval_that_recorded_no_defaults_still_counts(policy, monkeypatch):
    with monkeypatch.context() as patch:
        entry = review.reviewed
        patch.setattr(
            review,
            "reviewed",
            lambda *a, **k: msgspec.structs.replace(entry(*a, **k), args={}, defaults=None),
        )
        s = awaiting_approval(wiping(True), policy)
        s.approve(s.report.questions[0])
    s.decides(Continue())
    assert len(s.calls("w")) == 1
