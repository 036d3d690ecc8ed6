"""The entries of the index of runs: their subjects and their format.

Each run has an entry on `run.RUN.TENANT.APP`. One that fails or is cancelled gets a second, on
`run.RUN.TENANT.APP.STATUS.CODE`. The run comes first, so that deleting it does not search every subject.
Store format 1 had only `run.RUN`, with no principal.
"""

import hashlib
from typing import NamedTuple

import msgspec

from planbus_bus.encoding.codec import DECODE_ERRORS, MalformedMessage, UnsupportedVersion, peek_fields
from planbus_bus.subjects import Subjects, token
from planbus_bus.transport.api import Stored
from planbus_bus.transport.jetstream import Outgoing
from planbus_schemas.codes import Code, RunStatus
from planbus_schemas.names import TENANT, principal_value
from planbus_schemas.outcomes import Summary

UNSUCCESSFUL = (RunStatus.FAILED, RunStatus.CANCELLED)
_MAX_PRINCIPAL_BYTES = 2048


class RunEntry(msgspec.Struct, omit_defaults=True):
    v: int
    run: Summary
    #: False if only the log has the principal.
    complete: bool = False


_decode = msgspec.json.Decoder(RunEntry).decode


class Selection(NamedTuple):
    """What the server can filter by. A reader may get more runs than these, and checks each one itself."""

    tenant: str | None = None
    app: str | None = None
    status: RunStatus | None = None
    error: Code | None = None

    @property
    def of_failures(self) -> bool:
        return self.status in UNSUCCESSFUL or self.error is not None

    def subject(self, subjects: Subjects) -> str:
        words = ["*", *("*" if text is None else _digest(text) for text in (self.tenant, self.app))]
        words += [self.status or "*", self.error or "*"] if self.of_failures else []
        return ".".join((subjects.of("run"), *words))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]


def entry_message(subjects: Subjects, run: Summary) -> Outgoing:
    ending = (run.status, run.error or Code.INTERNAL) if run.status in UNSUCCESSFUL else ()
    tenant = principal_value(run.principal, TENANT)
    subject = subjects.of("run", run.run_id, _digest(tenant), _digest(run.app), *ending)
    complete = len(msgspec.json.encode(run.principal)) <= _MAX_PRINCIPAL_BYTES
    entry = RunEntry(1, run if complete else msgspec.structs.replace(run, principal={}), complete)
    # The message id includes the start time, since a purged run's id may be used again.
    return Outgoing(subject, msgspec.json.encode(entry), {"Nats-Msg-Id": f"{subject}@{run.started_at}"})


def entry_run_token(stored: Stored) -> str:
    return stored.subject.split(".")[3]


def open_run_entry(stored: Stored) -> RunEntry:
    """Raises MalformedMessage or UnsupportedVersion."""
    try:
        version = (entry := _decode(stored.data)).v
    except DECODE_ERRORS as error:
        if type(version := peek_fields(stored.data).get("v", 0)) is not int or version < 2:
            raise MalformedMessage(f"it is not an entry of the index of runs: {error}") from None
    if version > 1:
        raise UnsupportedVersion(f"it has version {version}")
    if entry_run_token(stored) != token(entry.run.run_id) or not 0 <= (entry.run.started_at or 0) < 1e11:
        raise MalformedMessage("its run is not the one that its subject names, or its time is impossible")
    return entry
