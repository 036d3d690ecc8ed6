"""What `text` finds, in the list of runs and in bulk actions."""

import pytest

from console.harness import at, step
from console.tenants import signed_in, unique

ECHO, FAIL = step("a", "echo"), step("a", "fail", {"text": "no"})


@pytest.fixture
def word():
    return unique("word")


def found(api, text):
    """A bulk action must choose the runs that the list shows."""
    listed = [run["run_id"] for run in api.get("v1/runs", text=text)["runs"]]
    chosen = api.post("v1/bulk/delete", text=text, dry_run=True)
    assert {item["run_id"] for item in chosen["done"] + chosen["skipped"]} == set(listed)
    return listed


def test_every_word_must_be_in_an_id_an_app_a_goal_or_an_input(api, word):
    goal, given = f"{word} {'long ' * 60}ending", {"to": [{"name": 'Zoë "Z"', "paid": True}]}
    trace = api.until(run := api.start(ECHO, goal=goal, input=given, run_id=f"{word}-b17x-9"), "succeeded")
    trace = trace["trace_id"]
    for text in "", "ENDING long ", 'zoë "z"', "paid true", "desk", "b17x", "9", trace, goal:
        assert found(api, f"{word} {text}") == [run], text
    for text in "absent", trace[:12], "17x":
        assert found(api, f"{word} {text}") == [], text


def test_no_part_of_a_secret_is_found_or_shown(api, word):
    secret = unique("hunter2-the-password-")
    # The index has the first 200 characters of a goal, which here end within the secret.
    goal, given = f"{word:.<180}{secret}", {"note": "nearby", "password": secret}
    api.asked(
        run := api.start(step("in", "login", {"password": "${input.password}"}), goal=goal, input=given)
    )
    for text in secret, "hunter2", secret[-8:]:
        assert found(api, f"{word} {text}") == []
    [row] = api.get("v1/runs", text=f"{word} nearby")["runs"]
    assert (row["run_id"], row["excerpt"]) == (run, "note: nearby password: ***")
    assert "hunter2" not in row["goal"]
    api.post(f"{at(run)}/cancel")


def test_a_listed_goal_that_ends_early_in_a_secret_shows_none_of_it(api, word):
    secret = unique("hunter2-the-password-")
    login = step("in", "login", {"password": secret})
    api.asked(run := api.start(login, goal=f"{word:.<190}{secret}"))
    [row] = api.get("v1/runs", text=word)["runs"]
    api.post(f"{at(run)}/cancel")
    assert row["goal"] == f"{word:.<190}***"


def test_blank_text_is_no_filter_and_an_empty_only_is_no_run(api, word):
    api.until(api.start(FAIL, goal=word), "failed")
    for action in "cancel", "retry", "delete":
        assert "every run" in api.post(f"v1/bulk/{action}", 400, text=" ", dry_run=True)
        assert api.post(f"v1/bulk/{action}", text=word, only=[])["done"] == []


def test_only_reaches_no_run_of_another_tenant(api, word):
    api.until(run := api.start(FAIL, goal=word), "failed")
    result = signed_in(api, "eve", "admin", tenant=word).post("v1/bulk/delete", text=word, only=[run, "none"])
    theirs, absent = result["skipped"]
    assert (result["done"], theirs["note"]) == ([], absent["note"])


def test_only_takes_the_top_run_that_a_dry_run_named_for_a_child(api, word):
    child = {"id": "c", "app": "desk", "goal": "child: ${e}"}
    api.asked(top := api.start(step("e", "echo", {"value": word}), child))
    api.post(f"{at(top)}/cancel")
    api.until(top, "cancelled")
    [listed] = found(api, word)
    api.until(listed, "cancelled")
    choice = {"text": word, "status": "cancelled"}
    named = [item["run_id"] for item in api.post("v1/bulk/retry", **choice, dry_run=True)["done"]]
    [item] = api.post("v1/bulk/retry", **choice, only=named)["done"]
    api.post(f"{at(item['retried_as'])}/cancel")
    assert named == [item["run_id"]] == [top] != [listed]
