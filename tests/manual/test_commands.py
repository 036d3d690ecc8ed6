"""The reference has every command with exactly its flags, and no page uses one that does not exist."""

import re

import pytest
import typer

from manual.pages import FENCE, PAGES, ROOT, rows, snippets, text_of
from planbus.cli.commands import cli

ROOT_COMMAND = typer.main.get_command(cli)
COMMANDS = ROOT_COMMAND.commands
SERVER = {"--nats", "--namespace"}


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--[a-z][a-z-]*", text))


def flags_of(command):
    return {flag for parameter in command.params for flag in parameter.opts if flag.startswith("--")}


def documented(page, heading):
    """By command, the flags in its row, with those of each *group* that the row names."""
    groups = {name: flags_in(flags) for name, flags in rows(page, "## Groups of flags")}
    return {
        usage.strip("`").split()[0]: flags_in(flags).union(*map(groups.get, re.findall(r"\*\w+\*", flags)))
        for usage, _, flags in rows(page, heading)
    }


def test_every_command_is_listed_with_exactly_its_flags():
    listed = documented("docs/commands.md", "## Every command")
    assert listed == {name: flags_of(command) for name, command in COMMANDS.items()}


@pytest.mark.parametrize(
    ("group", "heading"),
    [("policy", "Policy"), ("triggers", "Trigger"), ("tokens", "Token"), ("world", "World")],
)
def test_every_command_of_a_group_is_listed_with_exactly_its_flags(group, heading):
    listed = documented("docs/commands.md", f"### {heading} commands")
    assert {name: flags | SERVER | {"--json"} for name, flags in listed.items()} == {
        name: flags_of(command) for name, command in COMMANDS[group].commands.items()
    }


def test_every_flag_is_explained_here_or_on_its_commands_page():
    page = text_of("docs/commands.md")
    below = page.split("## Groups of flags")[1].split("\n## ", 1)[1]
    for usage, meaning, _ in rows("docs/commands.md", "## Every command"):
        linked = "".join(text_of(f"docs/{name}") for name in re.findall(r"\]\(([\w-]+\.md)", meaning))
        name = usage.strip("`").split()[0]
        assert flags_of(COMMANDS[name]) <= flags_in(meaning + below + linked), name


def test_every_variable_is_listed():
    source = "".join(p.read_text() for folder in ("bus", "services") for p in (ROOT / folder).rglob("*.py"))
    listed = " ".join(row[0] for row in rows("docs/commands.md", "## Environment"))
    variable = r"(?:PLANBUS|NATS)_[A-Z_]+"
    assert set(re.findall(rf'"({variable})"', source)) == set(re.findall(variable, listed))


@pytest.mark.parametrize("page", PAGES)
def test_a_page_uses_only_commands_and_flags_that_exist(page):
    scripts = "".join(snippets(page, "sh") + snippets(page, "console")).replace("\\\n", " ")
    uses = re.findall(r"(?<![\w/.-])planbus ([a-z][^#|;\n]*)", re.sub(r"#.*", "", scripts))
    uses += re.findall(r"`planbus ([a-z][^`]*)`", FENCE.sub("", text_of(page)))
    for use in uses:
        name, *rest = use.split()
        assert name in COMMANDS, use
        command = COMMANDS[name]
        if hasattr(command, "commands") and rest and rest[0].isalpha():
            command = command.commands[rest[0]]
        assert flags_in(use) <= flags_of(command) | {"--help"}, use
