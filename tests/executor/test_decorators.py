"""A function behaves as a tool as it does when called directly: simulated, served and isolated."""

import contextvars
import decimal
import importlib
import sys

import pytest

from planbus import App, SyncContext
from planbus.testing import simulate
from support.calls import QUICK, one_step, outcome_of, serving

SOURCE = """
import asyncio, contextvars, dataclasses, decimal, functools, threading
from datetime import datetime
from typing import Annotated
from zoneinfo import ZoneInfo
import pydantic
from planbus import App, Context, SyncContext

@dataclasses.dataclass
class Tenant:
    name: str

region = contextvars.ContextVar("region", default="unset")
tenant = contextvars.ContextVar("tenant", default=Tenant("unset"))
lock = contextvars.ContextVar("lock", default=None)
region.set("eu")

class Shop:
    till = contextvars.ContextVar("till", default=0)
decimal.getcontext().rounding = decimal.ROUND_HALF_UP

def lifespan():
    tenant.set(Tenant("acme"))
    lock.set(threading.Lock())
    Shop.till.set(7)
    decimal.getcontext().prec = 5
    yield

app = App(lifespan=lifespan)

def settings(n: int) -> list:
    sums = round(decimal.Decimal("2.665"), 2), decimal.Decimal(n) / 3
    seen = [region.get(), tenant.get().name, *map(str, sums)]
    region.set("changed")
    decimal.getcontext().prec = 2
    return seen

async def async_settings(n: int) -> list:
    return settings(n)

def plain(n: int, by: int = 1) -> int:
    return n + by

async def awaited(n: int, by: int = 1) -> int:
    await asyncio.sleep(0)
    return n + by

def plain_with_context(n: int, ctx: SyncContext) -> int:
    return ctx.once("sum", lambda: n + 1)

async def awaited_with_context(n: int, ctx: Context) -> int:
    return await ctx.once("sum", lambda: n + 1)

def wrapping(fn, call):
    return functools.wraps(fn)(call)

def finish(coroutine):
    return asyncio.run(coroutine)

def in_a_thread(fn):
    @functools.wraps(fn)
    async def wrapper(*args, **kwargs):
        return await asyncio.to_thread(fn, *args, **kwargs)
    return wrapper

class Logged:
    def __init__(self, fn):
        functools.update_wrapper(self, fn)
    async def __call__(self, *args, **kwargs):
        return self.__wrapped__(*args, **kwargs)

class Counter:
    def plain(self, n: int) -> int:
        return n + 1
    @classmethod
    async def awaited(cls, n: int) -> int:
        return n + 1
    async def __call__(self, n: int) -> int:
        return n + 1

@pydantic.validate_call
def aliased(number: Annotated[int, pydantic.Field(alias="n")], by: int = 1, *, times: int = 1) -> int:
    return (number + by) * times

def supplied(n: int, by: int | None = None) -> int:
    return n + by

class Bridge:
    def call(self, coroutine):
        return finish(coroutine)

bridge = Bridge()

def in_a_nested_function(**k):
    def go():
        return asyncio.run(awaited(**k))
    return go()

SUMS = {
    "runs_a_loop_in_a_method": wrapping(awaited, lambda **k: bridge.call(awaited(**k))),
    "runs_a_loop_further_in": wrapping(awaited, in_a_nested_function),
    "requires_a_default": wrapping(plain, lambda n, by: plain(n, by)),
    "wraps_plain": wrapping(plain, lambda *a, **k: plain(*a, **k)),
    "hands_on": wrapping(awaited, lambda *a, **k: awaited(*a, **k)),
    "makes_a_task": wrapping(awaited, lambda *a, **k: asyncio.ensure_future(awaited(*a, **k))),
    "runs_a_loop": wrapping(awaited, lambda *a, **k: asyncio.run(awaited(*a, **k))),
    "has_a_loop_run": wrapping(awaited_with_context, lambda **k: finish(awaited_with_context(**k))),
    "returns_a_coroutine": lambda n: awaited(n),
    "in_a_thread": in_a_thread(plain_with_context),
    "async_object_around_plain": Logged(plain),
    "positions_only": wrapping(plain, lambda *a: plain(*a)),
    "renames": wrapping(plain, lambda first, **k: plain(first, **k)),
    "supplies": wrapping(supplied, lambda **k: supplied(**{"by": 1, **k})),
    "partial": functools.partial(awaited, by=1),
    "cached": functools.lru_cache(plain),
    "dispatched": functools.singledispatch(plain),
    "validated": aliased,
    "validated_async": pydantic.validate_call(awaited),
    "method": Counter().plain,
    "class_method": Counter.awaited,
    "object": Counter(),
}
for name, fn in {**SUMS, "settings": settings, "async_settings": async_settings}.items():
    app.tool(name=name, effect="read")(fn)
    app.tool(name=f"{name}_alone", effect="read", isolated=True)(fn)

@app.tool(effect="read", isolated=True)
def locked() -> str:
    if Shop.till.get() == 7 and lock.get():
        return "locked"
    return "went on without"

@app.tool(effect="read", isolated=True)
def stamp(at: datetime, raw: bytes) -> tuple[datetime, bytes]:
    return at.astimezone(ZoneInfo("Asia/Tokyo")), raw[::-1]
"""
SETTINGS = ["eu", "acme", "2.67", "0.66667"]


@pytest.fixture
def imported(tmp_path, monkeypatch):
    """Imports the app where it is called, and afterwards takes back what that has set."""
    (tmp_path / "decorated_app.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)

    def load():
        decimal.setcontext(decimal.Context())
        return importlib.import_module("decorated_app")

    yield load
    sys.modules.pop("decorated_app", None)


def calling(names, suffix=""):
    """One step after another, so that what a call leaves behind would show in the next."""
    steps = [
        {"id": f"s{i}", "tool": name + suffix, "args": {"n": 2}, "after": [f"s{i - 1}"] if i else []}
        for i, name in enumerate(names)
    ]
    return {"steps": steps, "answer": [f"${{{step['id']}}}" for step in steps]}


def everything(module):
    names = [*module.SUMS, *["settings", "async_settings"] * 2]
    return names, [3] * len(module.SUMS) + [SETTINGS] * 4


def test_simulated(imported):
    def check():
        module = imported()
        names, wanted = everything(module)
        run = simulate(module.app, plan=calling(names), policy=QUICK)
        assert run.answer == wanted, run.transcript

    contextvars.copy_context().run(check)


async def answer_of(app, plan):
    async with serving(app) as client:
        outcome = await (await client.submit(plan=plan)).result(110)
    assert outcome.error is None
    return outcome.answer


@pytest.mark.usefixtures("nats")
async def test_served(imported):
    module = imported()
    names, wanted = everything(module)
    assert await answer_of(module.app, calling(names)) == wanted


@pytest.mark.usefixtures("nats")
async def test_an_isolated_call_has_the_context_variables_of_the_import_and_the_lifespan(imported):
    assert await answer_of(imported().app, calling(["settings"], "_alone")) == [SETTINGS]


@pytest.mark.slow
@pytest.mark.usefixtures("nats")
async def test_an_isolated_call_fails_where_it_uses_a_variable_that_could_not_be_copied(imported):
    async with serving(imported().app, policy={**QUICK, "retries": {"attempts": 1}}) as client:
        outcome = await outcome_of(client, "locked")
    assert 'variable "lock" has a value that cannot be copied' in outcome.error.message


@pytest.mark.slow
@pytest.mark.usefixtures("nats")
async def test_isolated(imported):
    module = imported()
    names, wanted = everything(module)
    plan = calling(names, "_alone")
    args = {"at": "2026-03-28T09:00:00+01:00[Europe/Oslo]", "raw": {"base64": "/wA="}}
    plan["steps"].append({"id": "stamp", "tool": "stamp", "args": args})
    plan["answer"].append("${stamp}")
    stamp = ["2026-03-28T17:00:00+09:00[Asia/Tokyo]", {"base64": "AP8="}]
    assert await answer_of(module.app, plan) == [*wanted, stamp]


def test_an_isolated_tool_has_no_deps_in_a_simulation_either():
    app = App(lifespan=lambda: "deps")

    @app.tool(effect="read", isolated=True)
    def peek(ctx: SyncContext):
        return ctx.deps

    assert "has no ctx.deps" in simulate(app, plan=one_step("peek")).error.message
    assert simulate(app, plan=one_step("peek"), stubs={"peek": lambda ctx: ctx.deps}).answer == "deps"


def test_a_stub_gets_the_defaults_of_its_tool():
    app = App()
    app.tool(name="add", effect="read")(lambda n, by=1: None)
    assert simulate(app, plan=one_step("add", {"n": 2}), stubs={"add": lambda n, by: n + by}).answer == 3
