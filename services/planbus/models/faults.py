"""Classifies the failure of one request to a model, and says what the user can do about it."""

import os
import re
from dataclasses import dataclass
from typing import Literal

from planbus.common.redact import keys_in
from planbus_schemas.outcomes import Cost


@dataclass
class Fault(Exception):
    """A failed request to a model. Its span exports `kind`, so those values are public.

    passing   the same request may succeed later
    form      it may succeed if a simpler output mode is used
    stream    it may succeed if it is not streamed
    too_long  a shorter prompt may succeed
    lasting   a person has to fix something
    unusable  as lasting, but found before any request, and its message names the model itself
    """

    kind: Literal["passing", "form", "stream", "too_long", "lasting", "unusable"]
    message: str
    retry_after: float | None = None
    cost: Cost | None = None
    #: For `form`: the same output mode may work next time, so its refusal is not remembered.
    transient: bool = False


_TOO_LONG = re.compile(
    r"context[ _](size|length|window)|prompt is too long|too many tokens|maximum model length", re.IGNORECASE
)
_ABOUT_OUTPUT_MODE = re.compile(
    r"schema|grammar|response_format|json[ _]?(mode|object)|structured output|(?<![a-z])(tool|function)",
    re.IGNORECASE,
)
_UNSUPPORTED = re.compile(r"schema|grammar|requires|support", re.IGNORECASE)
# Providers quote the ends of a key that they refuse.
_PARTLY_HIDDEN = re.compile(r"(?<![\w-])[\w-]{2,}\*{4,}[\w-]*")


def without_keys(text: str) -> str:
    return keys_in(os.environ).text(text)


def without_traces_of_keys(text: str) -> str:
    return _PARTLY_HIDDEN.sub("<key>", without_keys(text))


def fault_for_status(status: int, detail: str, retry_after: float | None, *, key: str | None) -> Fault:
    """What an HTTP status means. `key` is the variable that the key came from."""
    cause = f"(HTTP {status}: {detail})" if detail else f"(HTTP {status})"
    if status == 429 and "request too large" in detail.lower():
        # One request is over the account's limit of tokens a minute, so waiting cannot help.
        return too_long(cause)
    if status == 429:
        return Fault("passing", f"is limiting requests {cause}. Try later, or name a fallback.", retry_after)
    if status == 403 and key and not re.search(r"key|token|auth", detail, re.IGNORECASE):
        return Fault("lasting", f"refused access {cause}. Check that the account may use it from here.")
    if status in (401, 403):
        fix = (
            f"Check {key}." if key else "Put its key in a variable, and add ,key_env=MY_API_KEY to its name."
        )
        return Fault("lasting", f"refused access {cause}. {fix}")
    if status in (404, 405):
        fix = "Check the model's name, and the server's address, which most often ends in /v1."
        return Fault("lasting", f"was not found {cause}. {fix}")
    if status == 413 or (status in (400, 422, 500) and _TOO_LONG.search(detail)):
        return too_long(cause)
    # llama.cpp and Ollama answer 500 to a schema that they cannot turn into a grammar, and also when they
    # cannot parse one reply.
    if status in (400, 422, 500, 501) and _ABOUT_OUTPUT_MODE.search(detail):
        message = f"refused the request {cause}. Check the options in its name."
        return Fault("form", message, transient=status == 500 and not _UNSUPPORTED.search(detail))
    if status in (400, 422, 501):
        return Fault("lasting", f"refused the request {cause}.")
    if status >= 500 or status in (408, 409, 425):
        return Fault("passing", f"failed {cause}. Try later, or name a fallback.", retry_after)
    return Fault("lasting", f"refused the request {cause}. Check the server's address.")


def too_long(cause: str) -> Fault:
    fix = "Use a model or a server with a larger context, or give it less: fewer tools, or shorter text."
    return Fault("too_long", f"has too small a context for the prompt {cause}. {fix}")
