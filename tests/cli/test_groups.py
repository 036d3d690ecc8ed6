from dataclasses import dataclass
from typing import Annotated

import pytest
import typer

from planbus.cli.groups import Commands, Without


@dataclass
class Inner:
    host: str = "here"
    port: int = 1


@dataclass
class Outer:
    inner: Inner
    quiet: bool = False


def received(hint, *arguments):
    cli = Commands()

    @cli.command()
    def command(name: str, group: hint):
        return name, group

    return typer.main.get_command(cli).main(list(arguments), "test", standalone_mode=False)


def test_each_field_of_a_group_and_of_its_groups_is_a_flag():
    assert received(Outer, "x", "--port", "7", "--quiet") == ("x", Outer(Inner("here", 7), True))


def test_a_field_that_is_left_out_has_no_flag_and_keeps_its_default():
    hint = Annotated[Annotated[Outer, Without(["port"])], Without(["quiet"])]
    assert received(hint, "x", "--host", "there") == ("x", Outer(Inner("there", 1), False))
    for flag in ("--port=7", "--quiet"):
        with pytest.raises(typer.TyperException, match="No such option"):
            received(hint, "x", flag)
