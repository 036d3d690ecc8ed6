"""The exceptions that planbus raises at its users. Each message names the cause and the fix."""


class PlanbusError(Exception):
    """Something that the user can fix. The command line prints it without a traceback."""


class BadInput(PlanbusError, ValueError):
    """A plan, policy, grant, app, name or value is not acceptable."""


class Unreachable(PlanbusError, ConnectionError):
    """There is no usable nats-server."""


class Overloaded(PlanbusError):
    """The deployment takes no more for now. The same may be tried again later."""


class StorageFull(Overloaded):
    FIX = "Remove runs with `planbus delete`, shorten the policy's retention, or raise the server's limit."


class StaleWrite(PlanbusError):
    """A conditional write named a version that is not the key's current one. Nothing was written."""


class NotGranted(PlanbusError):
    """A key of the world is outside an executor's grant, or a subject outside a user's NATS permissions."""
