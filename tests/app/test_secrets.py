"""Secrets that no call carries: those in defaults, and those behind a serialiser."""

import json
import logging
from typing import Annotated, Any

import pytest
from pydantic import BaseModel, Field, SecretStr, model_serializer

from planbus import App, ToolError
from planbus.common.jsonschema.marks import marked_values
from planbus.testing import simulate
from support.calls import invoke, one_step, tool_of

KEY = "made-up-key"
SECRET = SecretStr(KEY)


class Database(BaseModel):
    host: str = "db"
    password: SecretStr = SecretStr("made-up-password")


DATABASE = Database()


def test_a_default_that_holds_a_secret_is_not_published_and_reaches_the_tool(monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", "made-up-variable")

    def pay(
        wrapped: SecretStr = SECRET,
        text: SecretStr = KEY,
        marked: Annotated[int, Field(json_schema_extra={"writeOnly": True})] = 737,
        variable: str = "Bearer made-up-variable",
        database: Database = DATABASE,
        untyped=SECRET,
        optional: SecretStr | None = None,
        default: int = 1,
    ) -> bool:
        return (wrapped, text, marked, database) == (SECRET, KEY, 737, DATABASE)

    schema = tool_of(pay).spec.args
    stated = {name: each["default"] for name, each in schema["properties"].items() if "default" in each}
    assert stated == {"optional": None, "default": 1}
    assert schema["$defs"]["Database"]["properties"]["host"]["default"] == "db"
    assert "made-up" not in json.dumps(schema) and "***" not in json.dumps(schema)
    assert invoke(pay).value is True


def test_a_secret_default_is_masked_in_failures_and_logs(caplog):
    app = App()

    @app.tool(effect="read")
    def fetch(
        made: Annotated[SecretStr, Field(default_factory=lambda: SecretStr("made-up-later"))],
        key: SecretStr = SECRET,
        database: Database = DATABASE,
    ) -> None:
        used = " ".join(each.get_secret_value() for each in (made, key, database.password))
        logging.getLogger("shop").warning("using %s", used)
        raise ToolError(f"401 at {database.host} for {used}")

    assert simulate(app, plan=one_step("fetch")).error.message.endswith("401 at db for *** *** ***")
    assert "using *** *** ***" in caplog.messages


class Session(BaseModel):
    user: str = "ada"
    token: SecretStr = SECRET

    @model_serializer(mode="wrap")
    def written(self, write) -> dict[str, Any]:
        return write(self)


class Renamed(BaseModel):
    token: SecretStr = SECRET

    @model_serializer(mode="wrap")
    def written(self, write):
        return {"access": write(self)["token"]}


@pytest.mark.parametrize(
    ("annotation", "value"), [(Session, Session()), (tuple[Session, Session], (Session(), Session()))]
)
def test_a_serialisers_return_type_does_not_unmark_a_secret(annotation, value):
    def login() -> annotation:
        return value

    assert set(marked_values(tool_of(login).spec.result, invoke(login).value)) == {KEY}


def test_a_secret_that_a_serialiser_moves_is_refused():
    def login() -> Renamed:
        return Renamed()

    failure = invoke(login).failure
    assert (failure.code, "does not mark" in failure.message) == ("invalid_result", True)
    assert KEY not in failure.message
