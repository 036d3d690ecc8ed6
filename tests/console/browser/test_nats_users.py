"""The page of a console whose NATS user has fewer rights than the token that is signed in."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from console.browser.controls import button
from console.harness import APP, TOKEN, Api, at, link_of, step
from support.secured import secured
from support.services import Services

USERS = {role: {"role": role} for role in ("admin", "observer", "approver")}


@pytest.fixture(scope="module")
def consoles(tmp_path_factory):
    services = Services(folder := tmp_path_factory.mktemp("keys"))
    with ExitStack() as stack, ThreadPoolExecutor(1) as pool:
        # Playwright's event loop is running on this thread.
        place = pool.submit(stack.enter_context, secured(folder, USERS)).result()
        try:
            processes = {
                user: services.spawn(
                    *(("up", "--app", APP) if user == "admin" else ("console",)),
                    *("--listen", "127.0.0.1:0"),
                    env=place.env(user) | {"PLANBUS_CONSOLE_TOKEN": TOKEN},
                )
                for user in USERS
            }
            yield {user: Api(link_of(process)) for user, process in processes.items()}
        finally:
            services.kill_all()


@pytest.fixture(params=["observer", "approver"])
def key(request):
    return request.param


@pytest.fixture
def api(consoles, key):
    return consoles[key]


def test_the_page_offers_only_what_the_consoles_key_allows(stranger, api, key, consoles):
    page, admin, refused = stranger, consoles["admin"], []
    asking = step("ask", "ask", {"text": "What?"}, after=["pay"])
    question = admin.asked(run := admin.start(step("pay", "send"), asking, answer="${ask}"))
    page.on("response", lambda it: it.status >= 400 and refused.append(it.url))
    page.goto(f"{api.link}#token={TOKEN}")
    expect(page.get_by_role("heading", name="Runs")).to_be_visible()
    places = page.get_by_role("navigation", name="Main").get_by_role("link")
    for href in [each.get_attribute("href") for each in places.all()]:
        page.goto(f"{api.link}{href}")
        expect(page.locator(f"main .of-{href[2:]}")).to_be_visible()
        expect(page.get_by_text("This cannot be shown")).to_have_count(0)
    page.goto(f"{api.link}#/run?{urlencode({'id': run})}")
    expect(button(page, "Review…")).to_be_visible()
    for name in "New run", "New run like this…", "Fork…", "Cancel…":
        expect(button(page, name)).to_have_count(0)

    page.goto(f"{api.link}#/inbox?{urlencode({'run': run, 'question': 'q1'})}")
    if key == "approver":
        button(page, "Approve").click()
        expect(page.get_by_role("link", name="What?")).to_be_visible()
        page.goto(f"{api.link}#/inbox?{urlencode({'run': run, 'question': 'q2'})}")
        page.get_by_label("Your answer").fill("this")
        button(page, "Answer").click()
        assert admin.until(run, "succeeded")["answer"] == "this"
    else:
        expect(page.locator("article")).to_contain_text("this console's NATS user lacks the role approver")
        expect(page.locator("main").locator("button, [type=checkbox]")).to_have_count(0)
        admin.post(f"{question}/approve", by="ada")
        expect(page.locator(".closing")).to_have_text("Approved by ada")
        page.get_by_role("link", name="Next question").click()
        expect(page.locator("article")).to_contain_text("lacks the role client or approver")
    assert refused == []


def test_a_thread_is_read_only_where_the_consoles_key_cannot_send(stranger, api, key, consoles):
    run = consoles["admin"].post(f"v1/threads/{key}/messages", 202, app="desk", text="child: hi")["run_id"]
    consoles["admin"].asked(run)
    stranger.goto(f"{api.link}#token={TOKEN}")
    stranger.get_by_role("link", name=key, exact=True).click()
    expect(stranger.get_by_text("This console's NATS user lacks the role client.")).to_be_visible()
    expect(button(stranger, "Send")).to_have_count(0)
    consoles["admin"].post(f"{at(run)}/cancel")
    consoles["admin"].until(run, "cancelled")
