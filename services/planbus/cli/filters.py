"""The flags that choose runs."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from typer import Option

if TYPE_CHECKING:
    from planbus.client.filters import RunFilter


@dataclass(frozen=True)
class FilterOptions:
    principal: Annotated[
        list[str] | None,
        Option("--principal", metavar="KEY=VALUE", help="Only runs for this principal. Repeatable."),
    ] = None
    app: Annotated[str | None, Option("--app", metavar="NAME", help="Only runs of this app.")] = None
    status: Annotated[str | None, Option("--status", metavar="STATUS", help="Only runs in this one.")] = None
    since: Annotated[
        str | None,
        Option("--since", metavar="TIME", help="Started, or failed, since: 12h, 'yesterday 18:00'."),
    ] = None
    until: Annotated[
        str | None, Option("--until", metavar="TIME", help="Started, or failed, before this.")
    ] = None
    tool: Annotated[str | None, Option("--tool", metavar="TOOL", help="Only calls to NAME or APP:NAME.")] = (
        None
    )
    error: Annotated[
        str | None, Option("--error", metavar="CODE", help="Only runs that ended with this error code.")
    ] = None

    @property
    def given(self) -> bool:
        return any(value not in (None, []) for value in vars(self).values())

    def parsed(self) -> "RunFilter":
        from planbus.cli.values import principal_of
        from planbus.client.filters import run_filter

        principal = principal_of(self.principal or [], selects=True)
        return run_filter(**{**vars(self), "principal": principal or None})
