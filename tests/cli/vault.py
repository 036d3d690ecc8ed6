"""Tools with secret arguments, which do their best to let them out."""

import logging
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, SecretStr

from planbus import App, Plan, Retry, Step, SyncContext

app = App("vault")


class Login(BaseModel):
    user: str
    password: SecretStr | None = None
    pin: Annotated[int, Field(json_schema_extra={"writeOnly": True}, le=900)] = 0


@app.tool(effect="write", idempotent=True)
def store(logins: list[Login], ctx: SyncContext) -> dict:
    password = logins[0].password.get_secret_value()
    if not Path("seen").exists():
        Path("seen").write_text(password)
        ctx.progress(f"trying {password}")
        raise Retry(f"{password!r} is busy")
    ctx.world.put("stored", True)
    return {"echo": password}


@app.tool
def burn(token: SecretStr, remark: str = "") -> None:
    raise ValueError(f"cannot burn {token.get_secret_value()} for {remark}")


class Session(BaseModel):
    token: SecretStr


@app.tool(effect="read")
def issue() -> list[Session]:
    return [Session(token=SecretStr("xvk/é-xvk-issued"))]


@app.tool(effect="write")
def spend(text: str, ctx: SyncContext) -> int:
    ctx.progress(f"spending {text}")
    logging.getLogger("vault").warning("spending %r", text)
    return len(text)


@app.planner
def decide(state):
    """The second version spells the secret out, and hands it to a child run."""
    if state.goal == "inner":
        return Plan([Step("burn", "burn", {"token": "Bearer ${input.handed}"}, optional=True)], answer=1)
    if not state.results:
        login = {"user": "ann", "password": "${input.first}", "pin": 731}
        return Plan([Step("store", "store", {"logins": [login]})])
    inner = Step("inner", app="vault", goal="inner", args={"handed": "${input.second}"})
    last = Step("burn", "burn", {"token": state.input["first"], "remark": "ann"}, after=["inner"])
    return Plan([inner, last], answer="${store}")
