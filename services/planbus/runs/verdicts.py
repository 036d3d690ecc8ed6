"""Whether an approval counts: who gave it, and what they corrected."""

from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from planbus.common.jsonschema.validate import violations
from planbus.common.text import listing, preview
from planbus.plans.secrets import Mask
from planbus_schemas.tools import ToolSpec


class Approvers(NamedTuple):
    """Patterns of the names that may approve, or None for any, and the one name that may not."""

    names: list[str] | None
    requester: str | None

    def refusal(self, by: str) -> str | None:
        # A name that allows must be exact. The one that is barred must not be evaded by a capital letter.
        if self.requester and by.strip().casefold() == self.requester.strip().casefold():
            return f"{preview(by, 80)} started this run, and the policy has `self_approval: false`"
        if self.names is not None and not any(fnmatchcase(by, each) for each in self.names):
            return f"{preview(by, 80)} is not among the policy's `approvers`: {listing(self.names)}"
        return None


def correction_error(spec: ToolSpec, corrected: dict[str, Any]) -> str | None:
    """`corrected` are all of the call's arguments."""
    if broken := violations(spec.args, corrected):
        why = Mask.of(spec.args, corrected).message("; ".join(broken))
        return f'the corrected arguments do not fit "{spec.name}": {why}'
    return None
