"""The shop that all three agents work for. It knows nothing of any framework, or of planbus."""

import os
from dataclasses import dataclass
from pathlib import Path

MODEL = os.environ.get("MODEL", "gpt-5-mini")
INSTRUCTIONS = "You are a shop's support agent. Look an order up before you refund it. Reply in one sentence."

_ORDERS = {17: ("acme", "a teapot, 40 dollars, arrived broken"), 18: ("globex", "a kettle, 25 dollars")}
_LEDGER = Path("refunds.txt")


@dataclass
class Shop:
    tenant: str

    def describe(self, order: int) -> str:
        owner, text = _ORDERS.get(order, (None, ""))
        return text if owner == self.tenant else "no such order"

    def refund(self, order: int) -> str:
        if self.describe(order) == "no such order":
            return "no such order"
        with _LEDGER.open("a") as ledger:
            print(self.tenant, order, file=ledger)
        return f"order {order} is refunded"
