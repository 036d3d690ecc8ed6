"""Streams the words of a model's reply before it is known to be the answer."""

import re

from planbus.models.chat import TextSink

# What follows one of these may be reasoning, a call in text or a reference, so it waits for the parser.
_MARKS = ("<think", "<tool_", "${", '{"name"')
_STARTS = tuple(mark[:size] for mark in (*_MARKS, "```") for size in range(1, len(mark)))
_STOP = re.compile("|".join([r"\A(?:[{\[]|```)", *map(re.escape, _MARKS)]))


class Draft:
    """A `TextSink` that passes on only what the answer, if the reply is one, will start with."""

    def __init__(self, sink: TextSink) -> None:
        self._sink = sink
        self._text, self._sent, self._stopped = "", 0, False

    def reset(self) -> None:
        self._text, self._sent, self._stopped = "", 0, False
        self._sink.reset()

    def write(self, text: str) -> None:
        if self._stopped:
            return
        self._text = text = (self._text + text).lstrip()
        if stop := _STOP.search(text, max(self._sent - 1, 0)):
            self._stopped, end = True, stop.start()
        else:
            end = len(text)
            if text.endswith(_STARTS):
                end -= max(len(each) for each in _STARTS if text.endswith(each))
        if more := text[self._sent : end].rstrip():
            self._sent += len(more)
            self._sink.write(more)
