"""The bounds that every list shares."""

from typing import Annotated

from msgspec import Meta

Limit = Annotated[int, Meta(ge=1, le=500)]
Position = Annotated[int, Meta(ge=0, le=2**53)]
