"""The flags that every service has."""

from dataclasses import dataclass

from planbus.cli import options as o
from planbus.cli.connection import ConnectionOptions


@dataclass(frozen=True, kw_only=True)
class ServiceOptions:
    verbose: o.Verbose = False
    log_format: o.LogFormat = None
    health: o.Health = None
    server: ConnectionOptions
