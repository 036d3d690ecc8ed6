"""Notices that a server has silently cut a prompt to fit its context, from the tokens that it reports."""

import re

from planbus.models.chat import Prompt
from planbus.models.text_calls import as_messages, definition_text

# Tokenizers split text at least this finely, so the number of pieces is a lower bound for its tokens.
_PIECE = re.compile(r"[^\w\n]?[^\W\d]+|\d{1,3}|[^\w\s]+")
# Allows for tokenizers that join some pieces, and for templates that leave out some text.
_MARGIN = 0.8
# No context is this small, so a lower count means that the server does not count.
_SMALLEST_CONTEXT = 500


def whole_text(prompt: Prompt) -> str:
    return "\n".join([_conversation(prompt), *map(definition_text, prompt.functions)])


def was_truncated(prompt: Prompt, tokens: int) -> bool:
    if tokens < _SMALLEST_CONTEXT:
        return False
    # A context's size is nearly always a power of two, and a prompt that is cut to it fills it.
    if any(size.bit_count() == 1 for size in range(tokens, tokens + 5)):
        return tokens < _pieces(whole_text(prompt))
    # Each template writes a function's schema in its own way, so only the description is counted.
    descriptions = sum(_pieces(function.description) for function in prompt.functions)
    return tokens < _MARGIN * (_pieces(_conversation(prompt)) + descriptions)


def _conversation(prompt: Prompt) -> str:
    return "\n".join([prompt.system, *(message.content for message in as_messages(prompt.turns))])


def _pieces(text: str) -> int:
    return len(_PIECE.findall(text))
