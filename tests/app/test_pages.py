import re
import sys
from pathlib import Path

from planbus.hosting.app import definition_of
from planbus.hosting.loading import load_app
from planbus.policy.files import load_grant, load_policy
from planbus.policy.policy import Policy
from planbus.policy.rule import Rule, RuleInput
from planbus.policy.settings import Retries
from support.calls import invoke

DOCS = Path(__file__).parents[2] / "docs"


def snippets(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.S)


def test_the_tools_of_the_manual_work(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "manual_tools.py").write_text("\n".join(snippets("tools.md", "python")))
    tools = definition_of(load_app(str(tmp_path / "manual_tools.py"))).tools
    note, folder = {"path": str(tmp_path / "note"), "text": "hi"}, {"path": str(tmp_path / "new")}
    assert invoke(tools["save_note"], note).value == 2
    assert invoke(tools["save_note"], note).text.startswith("Overwrite")
    assert invoke(tools["create"], folder, settle=True).failure.code == "tool_error"
    assert invoke(tools["create"], folder).value == invoke(tools["create"], folder, settle=True).value


def test_the_policy_and_the_grant_of_the_manual_load(tmp_path):
    policy, tenants, grant, keys = (
        tmp_path / f"{name}.yaml" for name in ("policy", "tenants", "grant", "keys")
    )
    for file, text in zip((policy, tenants, grant, keys), snippets("policy.md", "yaml"), strict=True):
        file.write_text(text)
    assert len(load_policy(policy).rules) == 3
    assert len(load_policy(tenants).rules) == 2
    assert len(load_grant(grant)._entries) == 3
    assert load_grant(keys).keys.write == ("stock/*",)


def test_every_setting_is_documented_with_its_default():
    rows = re.findall(r"^\| (`.*?) \|(.*)", (DOCS / "policy.md").read_text(), re.M)
    documented = {name: rest for names, rest in reversed(rows) for name in re.findall(r"`(\w+)`", names)}
    defaults = {name: Policy().setting(name, RuleInput({}))[0] for name in Rule.model_fields}
    defaults |= Retries().model_dump()
    assert defaults.keys() <= documented.keys()
    for name, value in defaults.items():
        if type(value) in (int, float) and value < 1_000_000:
            assert f" {value:g} |" in documented[name].replace(",", ""), name
