"""An app whose calls are worth correcting, and the policy that bounds the corrections."""

from typing import Literal

from pydantic import BaseModel, SecretStr

from planbus import App, Plan, Step

POLICY = {
    "rules": [
        {"tool": "refund", "args": {"properties": {"usd": {"minimum": 10_000}}}, "review": "deny"},
        {"tool": "refund", "args": {"properties": {"usd": {"minimum": 1000}}}, "approvers": ["finance"]},
    ]
}

app = App("till")


@app.tool
async def refund(usd: int, to: Literal["card", "credit"] = "card", note: str = "") -> dict:
    return {"usd": usd, "to": to, "note": note}


class Login(BaseModel):
    user: str
    password: SecretStr | None = None


@app.tool
async def connect(host: str, login: Login, key: SecretStr, url: str) -> dict:
    """Its result tells the secrets apart without showing them."""
    password = login.password.get_secret_value() if login.password else ""
    sizes = [len(password), len(key.get_secret_value()), len(url)]
    return {"host": host, "user": login.user, "sizes": sizes}


@app.planner
def plan(state):
    return Plan([Step("pay", "refund", {"usd": int(state.goal)})], answer="${pay}")
