import re


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def field(page, name):
    return page.locator("dialog").get_by_role("textbox", name=re.compile(f"^{name}"))
