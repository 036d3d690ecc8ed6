"""Parses a model's name, such as `openai:llama3,url=http://localhost:11434/v1,anthropic:claude-haiku-4-5`.

The name holds the options and the fallbacks too, so any flag or policy that takes a name takes those as well.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args
from urllib.parse import urlsplit

from planbus.common.text import preview
from planbus_schemas.errors import BadInput

OutputMode = Literal["schema", "tool", "json", "text"]
Effort = Literal["minimal", "low", "medium", "high", "xhigh", "max"]

#: The longest that one request to a model may take, with its retries. A planner has 300 s to reply.
MAX_SECONDS = 280.0
# `key_env` may name only a variable whose value `redact.keys_in` keeps out of messages and recordings.
_KEY_ENV = re.compile(r"[A-Z0-9_]*(KEY|TOKEN|SECRET)")

_MAX_MODELS = 8
_EXAMPLES = 'as in "openai:gpt-6.1-sol", or "openai:llama3,url=http://localhost:11434/v1" for your own server'


@dataclass(frozen=True)
class ModelSpec:
    """One model, and how to call it."""

    provider: str
    model: str
    url: str | None = None
    key_env: str | None = None
    temperature: float | None = None
    max_tokens: int | None = None
    timeout: float | None = None
    tries: int = 3
    output: OutputMode | None = None
    thinking: bool | Effort | None = None
    #: US dollars for a million tokens in, for a million out, and perhaps for a million read from a cache.
    price: tuple[float, ...] | None = None

    @property
    def name(self) -> str:
        return f"{self.provider}:{self.model}"


def parse_model_specs(name: str) -> list[ModelSpec]:
    """The models that a name lists, in the order to try them."""
    specs: list[ModelSpec] = []
    for part in map(str.strip, name.split(",")):
        if specs and (option := re.fullmatch(r"([\w-]+)=(.*)", part, re.DOTALL)):
            specs[-1] = _with_option(specs[-1], option[1], option[2])
        elif "://" in part:
            raise BadInput(f"A model's address goes after its name and a comma, {_EXAMPLES}.")
        elif (named := re.fullmatch(r"([\w./-]+):([^\s=]+)", part)) and part.isprintable():
            specs.append(ModelSpec(named[1], named[2]))
        else:
            shown = preview(part.partition("=")[0], 80)
            raise BadInput(f"{shown} names no model. Give the provider and the model, {_EXAMPLES}.")
    if len(specs) > _MAX_MODELS:
        raise BadInput(f"{len(specs)} models are named. Name at most {_MAX_MODELS}.")
    return specs


def _with_option(spec: ModelSpec, option: str, text: str) -> ModelSpec:
    # No message repeats the value, which may be a key that was put in the wrong place.
    where = f"Model {preview(spec.name)}"
    if option not in _OPTIONS:
        fix = f"The options are {', '.join(_OPTIONS)}."
        if "key" in option.lower():
            fix = "Put the key in a variable, and name that: key_env=MY_API_KEY."
        raise BadInput(f"{where} has no option {preview(option, 30)}. {fix}")
    read, wanted = _OPTIONS[option]
    try:
        return replace(spec, **{option: read(text)})
    except ValueError:
        raise BadInput(f"{where}: {option} must be {wanted}.") from None


def _require(holds: object) -> None:
    if not holds:
        raise ValueError


def _number(kind: Callable[[str], float], least: float, most: float) -> Callable[[str], float]:
    def read(text: str) -> float:
        _require(least <= kind(text) <= most)
        return kind(text)

    return read


def _url(text: str) -> str:
    parts = urlsplit(text)
    _require(parts.scheme in ("http", "https") and parts.hostname and parts.port != 0)
    # A name is written to the run's log, so it must have no place for a password.
    _require(text.isprintable() and not re.search(r"[\s?#]", text) and "@" not in parts.netloc)
    return text.rstrip("/").removesuffix("/chat/completions")


def _variable(text: str) -> str:
    _require(_KEY_ENV.fullmatch(text))
    return text


def _output(text: str) -> str:
    _require(text in get_args(OutputMode))
    return text


def _thinking(text: str) -> bool | str:
    _require(text in ("on", "off", *get_args(Effort)))
    return {"on": True, "off": False}.get(text, text)


def _price(text: str) -> tuple[float, ...]:
    prices = tuple(map(float, text.split("/")))
    _require(len(prices) in (2, 3) and all(0 <= price < math.inf for price in prices))
    return prices


_OPTIONS: dict[str, tuple[Callable[[str], Any], str]] = {
    "url": (_url, "an address such as http://localhost:11434/v1, with no password or query"),
    "key_env": (_variable, "the name of a variable, in capitals, that ends in KEY, TOKEN or SECRET"),
    "temperature": (_number(float, 0, 2), "a number from 0 to 2"),
    "max_tokens": (_number(int, 1, 10**7), "a whole number from 1 to 10000000"),
    "timeout": (
        _number(float, 0.001, MAX_SECONDS),
        f"a number of seconds above 0, and at most {MAX_SECONDS:g}",
    ),
    "tries": (_number(int, 1, 10), "a whole number from 1 to 10"),
    "output": (_output, "schema, tool, json or text"),
    "thinking": (_thinking, f"on, off or an effort: {', '.join(get_args(Effort))}"),
    "price": (
        _price,
        "US dollars for a million tokens in, out and perhaps cached, as in price=0.15/0.60/0.02",
    ),
}
