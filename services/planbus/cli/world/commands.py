"""The world's commands and their flags. Each returns its exit code."""

from dataclasses import replace
from typing import Annotated

import typer
from typer import Argument, Option

from planbus.cli import options as o
from planbus.cli.groups import Commands, Without
from planbus.cli.world.target import Target

cli = Commands()

Key = Annotated[str, Argument(metavar="KEY", help="Any text.")]
Prefix = Annotated[str, Argument(metavar="PREFIX", show_default=False, help="Only keys that start with it.")]
Under = Annotated[str, Option("--prefix", metavar="P", show_default=False, help="Only keys that start so.")]
Value = Annotated[str | None, Argument(metavar="VALUE", help="JSON where it parses, else text.")]
File = Annotated[str | None, Option("--file", metavar="FILE", help="Read VALUE from it. - is stdin.")]
Reading = Annotated[Target, Without(["by"])]
At = Annotated[int | None, Option("--at", metavar="REVISION", min=0, help="As it was then.")]
Limit = Annotated[int | None, Option("--limit", metavar="N", min=1, max=10**9, help="At most this many.")]
Expect = Annotated[
    int | None,
    Option("--expect-version", metavar="N", min=0, help="Only if the key is at this version. 0 is absent."),
]
Evidence = Annotated[
    str | None, Option("--evidence", metavar="VALUE", help="What it rests on: JSON or text.")
]
Confidence = Annotated[float | None, Option("--confidence", metavar="X", help="From 0 to 1.")]
Ttl = Annotated[float | None, Option("--ttl", metavar="SECONDS", help="How long a value holds.")]

# Unknown options pass as arguments, so that a negative number needs no `--` before it.
_TAKES_A_VALUE = {"ignore_unknown_options": True, "help_option_names": ["--help"]}


@cli.callback()
def world(context: typer.Context, nats: o.Nats = None, namespace: o.Namespace = None) -> None:
    """Read and write the world model. An absent key or a stale write exits with 1, bad input with 2."""
    context.default_map = {context.invoked_subcommand or "": {"nats": nats, "namespace": namespace}}


@cli.command()
def get(key: Key, at: At = None, *, target: Reading) -> int:
    """Print a key's value, or with --json the whole fact."""
    from planbus.cli.world import reads

    return target.do(reads.get, key, at)


@cli.command(context_settings=_TAKES_A_VALUE)
def put(
    key: Key,
    value: Value = None,
    file: File = None,
    expect: Expect = None,
    evidence: Evidence = None,
    confidence: Confidence = None,
    ttl: Ttl = None,
    *,
    target: Target,
) -> int:
    """Write a key's next version."""
    from planbus.cli.world import writes

    data = writes.given(key, value, file)
    return target.do(writes.put, key, data, expect, evidence, confidence, ttl)


@cli.command()
def delete(key: Key, expect: Expect = None, evidence: Evidence = None, *, target: Target) -> int:
    """Delete a key. Its history stays."""
    from planbus.cli.world import writes

    return target.do(writes.delete, key, expect, evidence)


@cli.command()
def purge(
    prefix: Annotated[str, Argument(metavar="PREFIX", help="The keys that start with it. End it in /.")],
    dry_run: Annotated[bool, Option("--dry-run", help="List the keys, and remove nothing.")] = False,
    *,
    target: Reading,
) -> int:
    """Remove every version of some keys, for good."""
    from planbus.cli.world import writes

    return target.do(writes.purge, prefix, dry_run)


@cli.command("list")
def list_(prefix: Prefix = "", at: At = None, limit: Limit = None, *, target: Reading) -> int:
    """List facts, by key. A very long list comes in no order, unless --limit bounds it."""
    from planbus.cli.world import reads

    return target.do(reads.facts, prefix, at, limit)


@cli.command()
def history(key: Key, at: At = None, limit: Limit = None, *, target: Reading) -> int:
    """List a key's versions, oldest first. --limit keeps the newest."""
    from planbus.cli.world import reads

    return target.do(reads.history, key, at, limit)


@cli.command()
def diff(
    since: Annotated[int, Argument(metavar="SINCE", min=0, help="A revision. 0 is the empty world.")],
    until: Annotated[int | None, Argument(metavar="UNTIL", min=0, help="A later one. Default: now.")] = None,
    prefix: Under = "",
    limit: Limit = None,
    *,
    target: Reading,
) -> int:
    """List the keys whose values differ between two revisions."""
    from planbus.cli.world import reads

    return target.do(reads.diff, since, until, prefix, limit)


@cli.command()
def watch(
    prefix: Prefix = "",
    after: Annotated[
        int | None, Option("--after", metavar="REVISION", min=0, help="Start with what followed it.")
    ] = None,
    limit: Limit = None,
    *,
    target: Annotated[Reading, Without(["json"])],
    json: Annotated[bool, Option("--json", help="Print one fact a line.")] = False,
) -> int:
    """Print the current facts, and then each new version."""
    from planbus.cli.world import reads

    return replace(target, json=json).do(reads.watch, prefix, after, limit)


@cli.command(context_settings=_TAKES_A_VALUE)
def propose(
    key: Key,
    value: Value = None,
    file: File = None,
    evidence: Evidence = None,
    confidence: Confidence = None,
    ttl: Ttl = None,
    *,
    target: Target,
) -> int:
    """Add a belief, beside other authors'."""
    from planbus.cli.world import writes

    data = writes.given(key, value, file)
    return target.do(writes.propose, key, data, evidence, confidence, ttl)


@cli.command()
def disputes(
    prefix: Prefix = "",
    every: Annotated[bool, Option("--all", help="The settled ones too.")] = False,
    at: At = None,
    limit: Limit = None,
    *,
    target: Reading,
) -> int:
    """List the unsettled disputes, with each side."""
    from planbus.cli.world import reads

    return target.do(reads.disputes, prefix, every, at, limit)


@cli.command(context_settings=_TAKES_A_VALUE)
def settle(
    key: Key,
    value: Value = None,
    file: File = None,
    reason: o.Reason = "",
    expect: Expect = None,
    *,
    target: Target,
) -> int:
    """End a dispute with a value. The beliefs stay beside it."""
    from planbus.cli.world import writes

    data = writes.given(key, value, file)
    return target.do(writes.settle, key, data, reason, expect)


@cli.command()
def declare(
    pattern: Annotated[str | None, Argument(metavar="PATTERN", help="Keys; * is any text.")] = None,
    schema: Annotated[
        str | None, Option("--schema", metavar="FILE", help="A JSON Schema, in JSON or YAML.")
    ] = None,
    ttl: Ttl = None,
    keep: Annotated[
        int | None, Option("--keep", metavar="N", min=1, help="How many versions of each key to keep.")
    ] = None,
    rule: Annotated[
        str | None, Option("--rule", metavar="NAME", help="latest, confidence, majority, planner or person.")
    ] = None,
    trust: Annotated[
        list[str] | None, Option("--trust", metavar="AUTHOR", help="Repeat it, from the most trusted down.")
    ] = None,
    to: Annotated[str, Option("--to", metavar="APP", help="Whose planner settles disputes.")] = "default",
    remove: Annotated[bool, Option("--remove", help="Remove the pattern's declaration.")] = False,
    *,
    target: Annotated[Reading, Without(["run"])],
) -> int:
    """Set a pattern's schema, ttl, keep or rule. With nothing to declare, list the declarations."""
    from planbus.cli.world import declarations

    wanted = declarations.requested(pattern, schema, ttl, keep, rule, trust, to, remove=remove)
    return (
        target.do(declarations.declare, wanted, remove) if wanted else target.do(declarations.show, pattern)
    )


@cli.command()
def why(
    key: Key,
    version: Annotated[int | None, Option("--version", metavar="N", min=1, help="Default: the last.")] = None,
    at: At = None,
    depth: Annotated[int, Option("--depth", metavar="N", min=1, max=100, help="How far back to go.")] = 12,
    *,
    target: Reading,
) -> int:
    """Walk from a value back to the steps and the evidence behind it."""
    from planbus.cli.world import provenance

    return target.do(provenance.why, key, version, at, depth)


@cli.command()
def export(
    file: Annotated[str, Argument(metavar="FILE", show_default=False, help="Default: stdout.")] = "-",
    prefix: Under = "",
    latest: Annotated[bool, Option("--latest", help="Only the facts that hold, with no history.")] = False,
    at: At = None,
    *,
    target: Annotated[Reading, Without(["json"])],
    json: Annotated[bool, Option("--json", help="With FILE, print the summary as JSON.")] = False,
) -> int:
    """Write the declarations and every version as JSON lines, as of one revision."""
    from planbus.cli.world import transfer

    return replace(target, json=json).do(transfer.export, file, prefix, latest, at)


@cli.command("import")
def import_(
    file: Annotated[str, Argument(metavar="FILE", help="An export, or lines of key and value. - is stdin.")],
    target: Target,
) -> int:
    """Check a whole file, and then write what the world lacks of it."""
    from planbus.cli.world import files, transfer
    from planbus.common.files import read_lines

    with files.opened(file) as stream:
        name = files.name_of(file)
        return target.do(transfer.import_lines, read_lines(stream, name), name)
