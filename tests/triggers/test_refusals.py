"""A bad trigger is refused at the start, by its name, with the cause and the fix."""

import json
import re
import sys
from pathlib import Path

import pytest

from planbus import App
from planbus.hosting.app import definition_of
from planbus.hosting.triggers import add_trigger_file
from planbus_bus.access.rights import includes, overlaps
from planbus_schemas.errors import BadInput

NOTES_SERVER = str(Path(__file__).parents[1] / "cli" / "notes_server.py")
DAILY, GOAL = {"cron": "@daily"}, {"goal": "Go"}


def plan(**step):
    return {"plan": {"steps": [{"id": "a", "tool": "note", **step}], "answer": "done"}}


BAD = [
    (GOAL, "exactly one of `cron`, `fact` and `subject`"),
    ({**DAILY, "fact": "a", **GOAL}, "exactly one of"),
    (DAILY, "Give a goal"),
    (
        {"cron": "0 25 * * *", **GOAL},
        "has a bad hour. Write minute, hour, day of month, month and day of week",
    ),
    ({"cron": "0 0 8 * * *", **GOAL}, "does not have five fields"),
    ({"cron": "", **GOAL}, "does not have five fields"),
    ({"cron": "0 0 30 2 *", **GOAL}, "bad day-of-month"),
    ({"cron": "0 0 */29 2 1#2", **GOAL}, "matches no date"),
    ({"cron": 5, **GOAL}, "cron: should be text"),
    ({**DAILY, "zone": "Berlin", **GOAL}, 'no time zone "Berlin". Did you mean "Europe/Berlin"?'),
    *(
        ({**DAILY, "zone": zone, **GOAL}, "no time zone")
        for zone in ("Europe", "../x", "", "localtime", "+02:00")
    ),
    ({**DAILY, "when": {"const": 1}, **GOAL}, "`when` goes with `fact` or `subject`, not `cron`"),
    ({"fact": "a", "overlap": "allow", **GOAL}, "`overlap` goes with `cron`"),
    ({"subject": "a", "zone": "UTC", **GOAL}, "`zone` goes with `cron`"),
    ({**DAILY, "catch_up": True, **GOAL}, "should be 'latest', 'all' or 'none'"),
    ({**DAILY, "catch_up": "all", **GOAL}, 'Set `overlap` to "allow"'),
    ({"fact": "", **GOAL}, "cannot be a key"),
    ({"fact": "a", "when": {"type": "integr"}, **GOAL}, "when: "),
    ({"fact": "a", "when": {"maximun": 5}, **GOAL}, "maximum"),
    *(
        ({"subject": each, **GOAL}, "is not a subject")
        for each in ("", "a b", "a..b", "a.>.b", "a*", "a\r\nb")
    ),
    *(({"subject": each, **GOAL}, "would also match") for each in (">", "*.new", "*")),
    *(
        ({"subject": each, **GOAL}, "is reserved")
        for each in ("planbus.default.log.>", "planbus.>", "$JS.API.>", "$SYS.>", "_INBOX.x", "_R_.>")
    ),
    ({**DAILY, "limits": {"stepz": 1}, **GOAL}, 'Did you mean "steps"?'),
    ({**DAILY, "limits": {"steps": -1}, **GOAL}, "limits.steps"),
    ({**DAILY, "input": {"trigger": 1}, **GOAL}, "will hold what fired"),
    ({**DAILY, "plan": "nowhere.yaml"}, "no such file"),
    ({**DAILY, **plan(args={"x": "${b}"})}, 'its plan cannot run: step "a"'),
    ({**DAILY, **plan(args={"x": "${input.day}"})}, "no such input"),
    ({"fact": "a", **plan(args={"x": "${input.trigger.val}"})}, 'Did you mean "value"?'),
    ({"fact": "a", **plan(args={"x": "${input.trigger.key} ${input.day}"})}, 'has no field "day"'),
]


@pytest.mark.parametrize(("options", "words"), BAD)
def test_in_python_and_in_a_file(options, words, tmp_path):
    with pytest.raises(BadInput, match=f'^Trigger "digest".*{re.escape(words)}'):
        App().trigger("digest", **options)
    (file := tmp_path / "t.json").write_text(json.dumps({"triggers": {"digest": options}}))
    with pytest.raises(BadInput, match=f"t.json, trigger.*digest.*{re.escape(words)}"):
        add_trigger_file(definition_of(App()), file)


def test_a_name_is_well_formed_and_used_once():
    app = App()
    app.trigger("digest", **DAILY, **GOAL)
    with pytest.raises(BadInput, match='two triggers named "digest"'):
        app.trigger("digest", fact="a", **GOAL)
    with pytest.raises(BadInput, match="cannot be a trigger name"):
        app.trigger("a:b", **DAILY, **GOAL)


@pytest.mark.parametrize(
    ("step", "words"),
    [({"tool": "nte"}, 'there is no tool "nte". Did you mean "note"?'), ({"args": {"text": 5}}, "args.text")],
)
async def test_a_plan_meets_the_tools_before_anything_is_registered(client, step, words):
    app = App()
    app.trigger("digest", **DAILY, **plan(**step))

    @app.tool
    def note(text: str = "") -> None: ...

    with pytest.raises(BadInput, match=f'^Trigger "digest".*{re.escape(words)}'):
        async with app.serve():
            pass
    await client._bus.registry.refresh()
    assert (client._bus.registry.pools, client._bus.registry.triggers) == ({}, {})


async def test_a_plan_meets_the_tools_of_an_mcp_server_once_that_has_started(nats):
    app = App()
    app.mcp({"mcpServers": {"notes": {"command": sys.executable, "args": [NOTES_SERVER]}}})
    app.trigger("elsewhere", **DAILY, **plan(tool="fs.read"))
    app.trigger("digest", **DAILY, **plan(tool="notes.nothing"))
    with pytest.raises(BadInput, match=r'^Trigger "digest".*there is no tool "notes.nothing"'):
        async with app.serve():
            pass


async def test_a_goal_with_no_planner_is_warned_of(nats, caplog):
    app = App()
    app.trigger("digest", **DAILY, **GOAL)
    async with app.serve():
        assert 'Trigger "digest" has a goal, and "default" has no planner yet' in caplog.text


def test_a_plan_file_is_found_beside_the_file_of_triggers(tmp_path):
    (tmp_path / "plan.yaml").write_text("steps: [{id: a, tool: 'billing:refund'}]")
    (file := tmp_path / "t.yaml").write_text(
        "triggers:\n  digest:\n    cron: 0 8 * * 1-5\n    plan: plan.yaml\n"
    )
    add_trigger_file(app := definition_of(App()), file)
    assert app.triggers["digest"].plan == {"steps": [{"id": "a", "tool": "billing:refund"}]}


@pytest.mark.parametrize(
    ("first", "second", "included", "overlapping"),
    [
        ("a.>", "a.*.c", True, True),
        ("a.*", "a.b", True, True),
        ("a.*", "a.>", False, True),
        ("a.b", "a.*", False, True),
        ("a.*.c", "a.b.*", False, True),
        ("a.*.>", "a.>", False, True),
        ("a.>", "a", False, False),
        ("a.*", "a.b.c", False, False),
    ],
)
def test_how_two_subjects_relate(first, second, included, overlapping):
    assert includes(first, second) == included
    assert overlaps(first, second) == overlaps(second, first) == overlapping
