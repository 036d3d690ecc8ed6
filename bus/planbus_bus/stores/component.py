"""The base class of the stores and messengers that make up a `Bus`."""

from typing import NamedTuple

from planbus_bus.encoding.codec import Codec
from planbus_bus.stores.dead_letters import DeadLetters
from planbus_bus.subjects import Subjects
from planbus_bus.transport.jetstream import JetStream
from planbus_bus.transport.listeners import Listeners


class Context(NamedTuple):
    js: JetStream
    subjects: Subjects
    codec: Codec
    dead_letters: DeadLetters
    listeners: Listeners


class Component:
    #: The area of the stream that it keeps its messages in, if it has one.
    area = ""

    def __init__(self, context: Context) -> None:
        self.context = context
        self._js, self._subjects, self._codec, self._dead_letters, self._listeners = context
        self._connection = context.js.connection
        self._stream = context.subjects.stream(self.area)
