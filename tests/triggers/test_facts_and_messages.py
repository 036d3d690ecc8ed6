"""What facts and messages fire, in virtual time."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from manual.pages import snippets
from planbus import Answer, App, Plan, State, Step, SyncContext
from planbus.testing import simulate_triggers
from planbus.testing.harness import over_the_wire
from planbus.triggers.chains import MAX_CHAIN
from planbus.triggers.firings import envelope_of, on_message
from planbus_schemas.errors import BadInput
from planbus_schemas.triggers import RunTrigger, Skipped, Source, TriggerState


@pytest.fixture
def app():
    app = App("shop")

    @app.planner
    def repeat(state: State):
        return Answer([state.goal, state.input])

    @app.tool(effect="read")
    def echo(value: object) -> object:
        return value

    @app.tool(effect="write")
    def bump(key: str, value: int, ctx: SyncContext) -> None:
        ctx.world.put(key, value + 1)

    return app


def causes(clock, field):
    return [run.input["trigger"][field] for run in clock.runs]


def test_each_later_write_that_fits_fires_once(app):
    when = {"type": "integer", "maximum": 5}
    app.trigger("restock", fact="stock/*", when=when, goal="Restock", input={"shop": 7})
    clock = simulate_triggers(app, facts={"stock/old": 1})
    for key, value in (
        ("stock/tea", 9),
        ("stock/tea", 4),
        ("stock/a/b", 0),
        ("price/tea", 1),
        ("stock/tea", 4),
    ):
        clock.world.put(key, value)
    clock.world.delete("stock/tea")
    assert causes(clock.advance(0), "key") == ["stock/tea", "stock/a/b", "stock/tea"]
    cause = {"name": "restock", "key": "stock/tea", "value": 4, "version": 2, "revision": 3}
    assert clock.runs[0].answer == ["Restock", {"shop": 7, "trigger": cause}]


def test_a_run_has_the_triggers_principal_and_limits(app):
    @app.tool(effect="read")
    def whoami(ctx: SyncContext) -> dict:
        return dict(ctx.principal)

    plan = Plan([Step("a", "whoami"), Step("b", "whoami", after=["a"])], answer="${b}")
    app.trigger("free", subject="go", plan=plan, principal={"tenant": "acme"})
    app.trigger("tight", subject="go", plan=plan, limits={"calls": 1})
    free, tight = simulate_triggers(app).publish("go").runs
    assert (free.answer, tight.error.code) == ({"tenant": "acme"}, "budget_exceeded")


@pytest.mark.parametrize(
    ("body", "data"),
    [
        ({"id": 7}, {"id": 7}),
        (b'\xef\xbb\xbf{"id": 7}', {"id": 7}),
        (b"", ""),
        ("größer", "größer"),
        *((text, text) for text in ('{"id": ', "NaN", '"\\ud800"', '{"a": 1, "a": 2}', "[" * 99 + "]" * 99)),
        ("${input.secret} $${x}", "${input.secret} $${x}"),
    ],
)
def test_a_message_is_json_or_else_text_and_never_a_reference(app, body, data):
    plan = Plan([Step("say", "echo", {"value": "${input.trigger.data}"})], answer="${say}")
    app.trigger("intake", subject="docs.*", plan=plan, input={"secret": "s3"})
    [run] = simulate_triggers(app).publish("mail.new", 1).publish("docs.new", body).runs
    assert (run.answer, run.input["trigger"]["subject"]) == (data, "docs.new")


PIECES = [
    *b'[ ] { } , : " \\ 1 - e . null \\u0000 \\udc00 1e999 \xc3 \xa9 \x00'.split(),
    b"9" * 30,
    b"9" * 5000,
]


@given(st.lists(st.sampled_from(PIECES), max_size=6).map(b"".join))
def test_any_body_is_skipped_or_makes_a_submission_that_a_router_can_read(body):
    trigger = RunTrigger(app="shop", name="a", source=Source(subject="a"), goal="Go")
    if not isinstance(outcome := on_message(trigger, "", 1, "a", body, 0), Skipped):
        envelope = envelope_of(trigger, TriggerState(nonce=""), outcome)
        assert over_the_wire(envelope) == envelope


def test_an_unusable_message_is_recorded_and_blocks_nothing(app):
    app.trigger("intake", subject="docs.new", when={"type": "object", "required": ["id"]}, goal="File it")
    clock = simulate_triggers(app)
    for body in b"\xff\xfe", b"x" * (2**20 + 1), '{"id": ', {"other": 1}, {"id": 7}:
        clock.publish("docs.new", body)
    assert causes(clock, "data") == [{"id": 7}]
    assert [each.removeprefix('A message on "docs.new" ') for each in clock.skips] == [
        "is not UTF-8.",
        "has 1,048,577 bytes, and the most is 1,048,576.",
        "is not JSON, and as text does not fit `when`.",
    ]


@pytest.mark.parametrize(("discard", "fired"), [(False, [1, 2, 3]), (True, [3])])
def test_messages_wait_through_a_pause_unless_discarded(app, discard, fired):
    app.trigger("intake", subject="docs.new", goal="File it")
    clock = simulate_triggers(app).pause("intake").publish("docs.new", 1).publish("docs.new", 2)
    assert clock.runs == []
    assert causes(clock.resume("shop:intake", discard=discard).publish("docs.new", 3), "data") == fired
    assert len(clock.skips) == discard


@pytest.mark.parametrize("through_a_child", [False, True])
def test_a_chain_of_runs_that_trigger_each_other_stops_and_says_where(app, through_a_child):
    other = App("other")
    bump = Step("bump", "shop:bump", {"key": "${input.key}", "value": "${input.value}"})
    other.planner(lambda state: Plan([bump], answer="done"))
    for name, target in ("ping", "pong"), ("pong", "ping"):
        args = {"key": target, "value": "${input.trigger.value}"}
        step = (
            Step("go", app="other", goal="Bump", args=args) if through_a_child else Step("go", "bump", args)
        )
        app.trigger(name, fact=name, plan=Plan([step], answer="done"))
    clock = simulate_triggers(app, apps=[other])
    clock.world.put("ping", 0)
    assert causes(clock.advance(0), "value") == list(range(MAX_CHAIN))
    [skip] = clock.skips
    assert clock.runs[-1].id in skip and f"ends a chain of {MAX_CHAIN} triggered runs" in skip

    clock.world.put("ping", 100)
    assert len(clock.advance(0).runs) == 2 * MAX_CHAIN


def test_the_example_of_the_manual_fires(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(snippets("docs/triggers.md", "python")), page := {"__name__": "page"})
    clock = simulate_triggers(page["app"]).publish("docs.new", "a.txt")
    clock.world.put("stock/tea", 4)
    assert sorted(run.answer for run in clock.advance(86_400).runs) == [
        "Open tickets of acme: Late parcel, Wrong size",
        "Open tickets of globex: Broken lamp",
        "filed a.txt",
        "ordered more for stock/tea",
    ]
    assert (tmp_path / "digests.txt").read_text().count("T08:00:00+01:00") == 2


def test_a_simulation_takes_a_file_and_leaves_the_app_as_it_was(app, tmp_path):
    (file := tmp_path / "triggers.yaml").write_text("triggers:\n  daily: {cron: '@daily', goal: Sum up}\n")
    with simulate_triggers(app, triggers=file) as clock:
        assert len(clock.advance(3 * 86_400).runs) == 3
    with pytest.raises(BadInput, match="is closed"):
        clock.advance(1)
    with pytest.raises(BadInput, match="has no trigger"):
        simulate_triggers(app)
    with pytest.raises(BadInput, match="a time with its zone"):
        simulate_triggers(app, triggers=file, start="2030-01-01")


def test_runs_that_each_fire_several_more_pause_their_trigger_and_nothing_is_lost(app):
    bumps = Step("b", "bump", {"key": "fan/${item}", "value": 0}, for_each=[1, 2, 3])
    app.trigger("fan", fact="fan/*", plan=Plan([bumps], answer="done"), max_per_hour=10)
    clock = simulate_triggers(app)
    clock.world.put("fan/0", 0)
    assert len(clock.advance(7200).runs) == 1 + 3 + 9 and clock.skips == [
        "shop:fan is paused by max_per_hour (10)."
    ]
    assert len(clock.resume("fan").runs) == 13 + 27


def test_the_count_of_an_hour_starts_anew(app):
    app.trigger("steady", subject="docs.new", goal="File", max_per_hour=3)
    clock = simulate_triggers(app)
    for _ in range(6):
        clock.publish("docs.new").advance(1900)
    assert len(clock.runs) == 6 and not clock.skips


def test_a_bound_in_when_lets_no_other_type_through(app):
    app.trigger("low", fact="stock", when={"maximum": 5}, goal="Restock")
    clock = simulate_triggers(app)
    for value in "100", None, 4:
        clock.world.put("stock", value)
    assert causes(clock.advance(0), "value") == [4]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"cron": "*/90 * * * *", "goal": "Go"}, "starts anew after 60"),
        ({"fact": "k", "goal": "Restock ${input.trigger.key}"}, "takes no reference"),
        ({"cron": "@daily", "goal": "Go", "max_per_hour": 5}, "goes with `fact` or `subject`"),
    ],
)
def test_what_would_not_do_as_it_reads_is_refused(app, options, cause):
    with pytest.raises(BadInput, match=cause):
        app.trigger("t", **options)
