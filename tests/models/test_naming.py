import re

import pytest

from manual.pages import text_of
from planbus.common.model_spec import _OPTIONS, ModelSpec, parse_model_specs
from planbus.policy.policy import Policy
from planbus_schemas.errors import BadInput

PAGE = text_of("docs/models.md")


def test_options_belong_to_the_model_before_them():
    name = "ollama:qwen3:8b,url=http://[::1]:1/v1/chat/completions/,tries=1, gateway/groq:a/b@2,price=1/2.5"
    assert parse_model_specs(name) == [
        ModelSpec("ollama", "qwen3:8b", url="http://[::1]:1/v1", tries=1),
        ModelSpec("gateway/groq", "a/b@2", price=(1, 2.5)),
    ]


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("", "names no model"),
        ("gpt-6", "Give the provider and the model"),
        ("openai:", "names no model"),
        ("openai:a,", "names no model"),
        ("openai:a\x1b", "names no model"),
        ("http://localhost:8080/v1", "address goes after its name"),
        ("openai:a@http://me:SECRET@localhost/v1", "address goes after its name"),
        ("openai:a,url=localhost:8080", "url must be an address"),
        ("openai:a,url=http://localhost:port", "url must be an address"),
        ("openai:a,url=http://me:SECRET@localhost", "no password"),
        ("openai:a,url=http://localhost?key=SECRET", "no password or query"),
        ("openai:a,api_key=SECRET", "Put the key in a variable"),
        ("openai:a,key_env=sk-SECRET", "the name of a variable"),
        ("openai:a,temp=0", "The options are url,"),
        ("openai:a,temperature=nan", "from 0 to 2"),
        ("openai:a,timeout=900", "at most 280"),
        ("openai:a,thinking=hard", "on, off or an effort: minimal"),
        ("openai:a,price=3", "price=0.15/0.60"),
        ("openai:a,price=-1/inf", "price=0.15/0.60"),
        (",".join(["openai:a"] * 9), "at most 8"),
    ],
)
def test_a_bad_name_is_refused_with_the_fix_and_no_secret_is_repeated(name, advice):
    with pytest.raises(BadInput, match=re.escape(advice)) as caught:
        parse_model_specs(name)
    assert "sk-" not in str(caught.value) and not re.search(r"[:=\"]SECRET", str(caught.value))


def test_the_manual_has_every_option_and_policy_takes_each_of_its_names():
    assert set(_OPTIONS) <= set(re.findall(r"^\| `(\w+)` \|", PAGE, re.M))
    names = re.findall(r"(?:--model |_model: \"?|^\| `)([\w-]+:[^\s`\"]+)", PAGE, re.M)
    assert len(names) > 5
    for name in names:
        assert parse_model_specs(Policy(planning_model=name).planning_model)
