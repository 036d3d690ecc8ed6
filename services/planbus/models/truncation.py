"""Notices that a server has silently cut a prompt to fit its context, from the tokens that it reports."""

import re
from dataclasses import replace

from planbus.models.chat import Prompt
from planbus.models.text_calls import as_messages, definition_text
from planbus_schemas.intents import Message

# Tokenizers split text at least this finely, so the number of pieces is a lower bound for its tokens.
_PIECE = re.compile(r"[^\w\n]?[^\W\d]+|\d{1,3}|[^\w\s]+")
# Allows for tokenizers that join some pieces, and for templates that leave out some text.
_MARGIN = 0.8
# No context is this small, so a lower count means that the server does not count.
_SMALLEST_CONTEXT = 500
# A server may keep a few tokens of its context free.
_SLACK = 5


def whole_text(prompt: Prompt) -> str:
    return "\n".join([_conversation(prompt), *map(definition_text, prompt.functions)])


def was_truncated(prompt: Prompt, tokens: int) -> bool:
    if tokens < _SMALLEST_CONTEXT:
        return False
    if fills_a_context(tokens):
        return tokens < _pieces(whole_text(prompt))
    # Each template writes a function's schema in its own way, so only the description is counted.
    descriptions = sum(_pieces(function.description) for function in prompt.functions)
    return tokens < _MARGIN * (_pieces(_conversation(prompt)) + descriptions)


def fills_a_context(tokens: int) -> bool:
    """A context's size is nearly always a power of two, and a prompt that is cut to it fills it."""
    return tokens >= _SMALLEST_CONTEXT and any(n.bit_count() == 1 for n in range(tokens, tokens + _SLACK))


def lengthened(prompt: Prompt) -> Prompt:
    """A server that reads all of this reports more tokens than for `prompt`, however it counts them."""
    return replace(prompt, turns=[*prompt.turns, Message("user", "Reply with only the word OK. " * _SLACK)])


def _conversation(prompt: Prompt) -> str:
    return "\n".join([prompt.system, *(message.content for message in as_messages(prompt.turns))])


def _pieces(text: str) -> int:
    return len(_PIECE.findall(text))
