"""The rename example through the real command, and its tracing of names on its own."""

import json
import os
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

from manual.pages import snippets

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "rename"
BIN = Path(sys.executable).parent


def contents(tree):
    return {str(path.relative_to(tree)): path.read_bytes() for path in tree.rglob("*.py")}


def run_tests(tree):
    command = [sys.executable, "-B", "-m", "unittest", "discover"]
    return subprocess.run(command, cwd=tree, capture_output=True, text=True)


@pytest.fixture
def tree(tmp_path):
    shutil.copy(EXAMPLE / "grant.yaml", tmp_path)
    return shutil.copytree(EXAMPLE / "tree", tmp_path / "tree")


@pytest.fixture
def rename(nats, tree, tmp_path):
    def rename(**inputs):
        inputs = {"root": tree, "file": "shop/prices.py", "old": "total", "new": "order_total"} | inputs
        command = [BIN / "planbus", "run", "rename", "--app", EXAMPLE / "app.py", "--json"]
        command += ["--grant", tmp_path / "grant.yaml", *(f"--input={k}={v}" for k, v in inputs.items())]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        assert done.stdout, done.stderr
        return json.loads(done.stdout)

    return rename


@pytest.fixture
def lib(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    return import_module("rename_lib.tracing")


@pytest.mark.slow
def test_the_readme_renames_a_copy_whose_tests_then_pass(tmp_path):
    before = contents(EXAMPLE / "tree")
    script = "".join(snippets("examples/rename/README.md", "sh"))
    env = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}", "TMPDIR": str(tmp_path)}
    done = subprocess.run(
        ["bash", "-ec", script], cwd=ROOT, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert 'Renamed "total" to "order_total" in 7 places.\n5 tests pass.' in done.stdout
    assert run_tests(next(tmp_path.glob("*/tree"))).returncode == 0
    assert contents(EXAMPLE / "tree") == before


def test_a_namesake_stops_the_edits_and_gets_its_name_back(rename, tree):
    before, untouched = contents(tree), (tree / "tests" / "test_stock.py").stat().st_mtime_ns
    report = rename()
    assert (report["status"], report["plan_version"]) == ("succeeded", 2)
    replaced = [step["attempts"] for name, step in report["steps"].items() if name.startswith("replace[")]
    assert replaced == [1, 1, 1, 1, 0, 0, 0]
    assert report["steps"]["trace"]["why"] == 'stock.py:1 defines another "total"'
    assert (tree / "tests" / "test_stock.py").stat().st_mtime_ns == untouched
    after = contents(tree)
    assert after["shop/stock.py"] == before["shop/stock.py"]
    assert b"def order_total(order)" in after["shop/prices.py"]
    assert b"{stock.total(shelves)} things, worth {prices.order_total(shelves)}" in after["shop/summary.py"]
    assert {name: text.replace(b"order_total", b"total") for name, text in after.items()} == before


def test_the_first_plan_left_to_finish_would_have_broken_the_tree(lib, tree):
    for path in tree.rglob("*.py"):
        source = lib.Source(path)
        source.respell("total", "order_total", range(len(source.mentions("total"))))
    assert "def order_total(shelves)" in (tree / "shop" / "stock.py").read_text()
    assert "module 'shop.stock' has no attribute 'total'" in run_tests(tree).stderr


def test_tests_that_fail_afterwards_have_every_edit_undone(rename, tree):
    before = contents(tree)
    report = rename(file="shop/stock.py", new="count_things")
    assert report["steps"]["tests_after"]["error"]["code"] == "contradiction"
    assert "has no attribute 'total'" in report["error"]["message"]
    assert contents(tree) == before


def test_a_tree_outside_the_grant_is_not_touched(rename, tree, tmp_path):
    other = shutil.copytree(tree, tmp_path / "other")
    assert rename(root=other)["steps"]["files"]["error"]["code"] == "not_granted"
    assert contents(other) == contents(tree)


def test_a_new_name_that_is_taken_is_refused(rename, tree):
    assert '"scarcest" is already a name in' in rename(new="scarcest")["error"]["message"]
    assert contents(tree) == contents(EXAMPLE / "tree")


@pytest.mark.parametrize(
    "code",
    [
        "from pkg.home import FN as g; g(); fn = 1",
        "from pkg.home import FN as FN; FN()",
        "import pkg.home; pkg.home.FN(); pkg.FN(); pkg.other.fn()",
        "import pkg.home as h, os; h.FN(); os.fn(); h.FN.fn; (h\n  .FN)",
        "from . import home, other; home.FN(fn=other.fn)",
        "from .home import *; FN()",
        "from pkg import *; FN()",
        "from .other import *; fn()",
        "from .home import FN\ndef g(fn=FN): return fn\nh = lambda fn: fn",
        "from .home import FN\nx = [fn for fn in FN()]",
        "from .home import FN\nclass C:\n  def fn(self): return FN(self.fn)\n  alias = fn",
        "from .home import FN\nclass C:\n  fn = staticmethod(FN)",
        "def g():\n  from .home import FN\n  return lambda: FN\ndef h(): return fn",
        "from .home import FN\ndef g():\n  global FN\n  FN = None",
        "from .home import FN\r\nx = 'é fn', f'é {FN()}'  # fn\r\n",
        "\ufefffrom .home import FN\n\x0c\nFN()",
    ],
)
def test_only_what_means_the_function_is_renamed(lib, tmp_path, code):
    """`FN` marks each `fn` that is to be renamed."""
    files = {
        "__init__.py": "from .user import *\nfrom .home import FN\n__all__ = ['FN']",
        "home.py": "def FN(): return FN",
        "other.py": "def fn(): pass",
        "user.py": code,
    }
    package = tmp_path / "src" / "pkg"
    package.mkdir(parents=True)
    for name, text in files.items():
        (package / name).write_bytes(text.replace("FN", "fn").encode())
    for name, text in files.items():
        mentions = lib.Tracer(tmp_path, package / "home.py", "fn", "longer").mentions(package / name)
        lib.Source(package / name).respell(
            "fn", "longer", [n for n, (_, meant) in enumerate(mentions) if meant]
        )
        assert (package / name).read_bytes() == text.replace("FN", "longer").encode()
