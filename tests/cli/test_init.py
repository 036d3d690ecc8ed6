"""`planbus init` writes an app that works, and never overwrites. The quickstart's test runs that app."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

FILES = ["app.py", "policy.yaml", "test_app.py"]


@pytest.mark.slow
def test_the_tests_that_it_writes_pass(command, tmp_path):
    said = command("init", "my shop/new")
    assert said.out.splitlines() == [f"my shop/new/{name}" for name in FILES]
    assert f"cd '{tmp_path}/my shop/new'" in said.err
    # If one of them hangs, the failure shows where.
    argv = [sys.executable, "-m", "pytest", "--timeout=60"]
    done = subprocess.run(argv, cwd="my shop/new", capture_output=True, text=True)
    assert "3 passed" in done.stdout, done.stdout


def test_it_writes_here_beside_other_files(command):
    Path("notes.txt").write_text("mine")
    assert json.loads(command("init", "--json").out) == {"files": FILES}
    assert Path("notes.txt").read_text() == "mine"


@pytest.mark.parametrize("name", FILES)
def test_it_writes_nothing_if_one_file_exists(command, name):
    Path(name).write_text("mine")
    assert f"would overwrite {name}" in command("init", code=2).err
    assert {path.name: path.read_text() for path in Path().iterdir()} == {name: "mine"}


def test_it_does_not_write_through_a_dangling_link(command):
    Path("policy.yaml").symlink_to("elsewhere")
    command("init", code=2)
    assert [path.name for path in Path().iterdir()] == ["policy.yaml"]


@pytest.mark.parametrize("folder", ["file", "file/below", "x" * 300])
def test_a_folder_that_cannot_be_made_is_refused(command, folder):
    Path("file").write_text("mine")
    assert f"Cannot write to {folder}" in command("init", folder, code=2).err
