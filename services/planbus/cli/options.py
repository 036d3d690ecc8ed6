"""The flags and arguments that several commands share."""

from typing import Annotated

from typer import Argument, Option

Nats = Annotated[
    str | None,
    Option("--nats", metavar="URL", help="The NATS server. Default: NATS_URL, else planbus's own."),
]
Namespace = Annotated[
    str | None,
    Option("--namespace", metavar="NAME", help="A deployment on that server. Default: PLANBUS_NAMESPACE."),
]
AppFile = Annotated[
    str | None,
    Option("--app", metavar="FILE", help="A Python file or module with an App; FILE:name picks one."),
]
McpFile = Annotated[
    list[str] | None,
    Option("--mcp", metavar="FILE", help="An mcpServers file, whose tools join the app. Repeatable."),
]
Models = Annotated[
    list[str] | None,
    Option("--model", metavar="NAME", help="Plan with PROVIDER:MODEL. Repeat it to name fallbacks."),
]
FillModel = Annotated[
    str | None,
    Option("--fill-model", metavar="NAME", help="The model for `prompt` and `fill`. Default: --model."),
]
Planning = Annotated[
    str | None,
    Option("--planning", metavar="HOW", help="For --model: auto (the default), ahead or stepwise."),
]
Instructions = Annotated[
    str | None,
    Option("--instructions", metavar="FILE", help="For --model: plain text, or YAML with examples too."),
]
Uses = Annotated[
    list[str] | None,
    Option("--uses", metavar="PATTERN", help="Offer the model APP:TOOL, APP:* or an APP too. Repeatable."),
]
AppName = Annotated[
    str | None, Option("--to", metavar="APP", help="Which app this is for, if no --app file names it.")
]
PolicyFile = Annotated[
    str | None, Option("--policy", metavar="FILE", help="What the router allows, asks about and bounds.")
]
GrantFile = Annotated[
    str | None, Option("--grant", metavar="FILE", help="The tools and arguments that the executor serves.")
]
TriggerFiles = Annotated[
    list[str] | None,
    Option("--triggers", metavar="FILE", help="Schedules, facts and subjects that start runs. Repeatable."),
]
Concurrency = Annotated[
    int | None, Option("--concurrency", metavar="N", min=1, help="Calls at once, per tool or planner.")
]
Inputs = Annotated[
    list[str] | None,
    Option("--input", metavar="KEY=VALUE", help="An input: JSON where it parses, else text. Repeatable."),
]
Json = Annotated[bool, Option("--json", help="Print one JSON value on stdout.")]
Yes = Annotated[bool, Option("--yes", "-y", help="Give every approval. Other questions are still asked.")]
Verbose = Annotated[bool, Option("--verbose", "-v", help="Log more than warnings.")]
LogFormat = Annotated[
    str | None, Option("--log-format", metavar="FORM", help="text or json. Default: PLANBUS_LOG_FORMAT.")
]
Health = Annotated[
    str | None,
    Option("--health", metavar="HOST:PORT", help="Serve /healthz and /readyz. Default: PLANBUS_HEALTH."),
]
Listen = Annotated[
    str | None, Option("--listen", metavar="HOST:PORT", help="Where the console is. Default: 127.0.0.1:8420.")
]
AllowedHosts = Annotated[
    list[str] | None,
    Option("--allow-host", metavar="NAME", help="Another name that the console is reached by. Repeatable."),
]
By = Annotated[str | None, Option("--by", metavar="NAME", help="Who does this. Default: your user name.")]
Reason = Annotated[str, Option("--reason", metavar="TEXT", show_default=False, help="Why, for the record.")]
RunId = Annotated[str, Argument(metavar="RUN", help="A run's id.")]
SoleQuestion = Annotated[
    str | None, Argument(metavar="QUESTION", help="May be left out if only one is open.")
]
Principal = Annotated[
    list[str] | None, Option("--principal", metavar="KEY=VALUE", help="Who the run is for. Repeatable.")
]
