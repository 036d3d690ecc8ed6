"""The redactor, against what real encoders make of a secret."""

import base64
import html
import json
import shlex
import textwrap
from urllib.parse import quote, quote_plus, urlencode
from xml.sax.saxutils import escape

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from planbus.common import redact
from planbus.common.redact import Redactor, keys_in

SECRET = "zqj/a+b=é'\"\\ <&>%41😀?~" + "0123456789abcdef" * 3 + "xvkw"
ESCAPES = {
    "plain": str,
    "repr": lambda text: repr(text)[1:-1],
    "ascii": lambda text: ascii(text)[1:-1],
    "bytes": lambda text: repr(text.encode())[2:-1],
    "json": lambda text: json.dumps(text)[1:-1],
    "json in UTF-8": lambda text: json.dumps(text, ensure_ascii=False)[1:-1],
    "PHP's json": lambda text: json.dumps(text)[1:-1].replace("/", "\\/"),
    "Go's json": lambda text: json.dumps(text)[1:-1].replace("<", "\\u003c").replace("&", "\\u0026"),
    "path": quote,
    "component": lambda text: quote(text, safe=""),
    "JavaScript's URI": lambda text: quote(text, safe="!'()*/?=&+"),
    "every byte": lambda text: "".join(f"%{byte:02x}" for byte in text.encode()),
    "html": html.escape,
    "xml": lambda text: (
        escape(text, {"'": "&apos;", '"': "&#34;"}).encode("ascii", "xmlcharrefreplace").decode()
    ),
}


def holding(*secrets):
    redactor = Redactor()
    for secret in secrets:
        redactor.include(secret)
    return redactor


@pytest.mark.parametrize("outer", ESCAPES)
def test_escapes_may_be_nested_and_the_text_around_them_stays(outer):
    for inner in (*ESCAPES.values(), quote_plus):
        form = ESCAPES[outer](inner(SECRET))
        assert holding(SECRET).text(f"a%20\\n&lt; {form} \\u00e9 {form}") == "a%20\\n&lt; *** \\u00e9 ***"


@settings(max_examples=150, derandomize=True)
@given(
    st.text(st.characters(codec="utf-8") | st.sampled_from("\\%&;#'\"nux41 +\n"), max_size=30),
    st.lists(st.sampled_from(list(ESCAPES)), max_size=3),
    st.integers(0, 400),
)
def test_any_secret_is_hidden_under_any_escapes_and_any_cut(middle, escapes, cut):
    form = secret = f"zqjw{middle}wvkq"
    for name in escapes:
        form = ESCAPES[name](form)
    redactor = holding(secret)
    assert redactor.text(f"({form})") == "(***)"
    assert "zqjw" not in redactor.text(f"({form[:cut]}…)") + redactor.text(f"({form})", cut)


@pytest.mark.parametrize("user", ["a", "an", "ann"])
@pytest.mark.parametrize("encode", [base64.b64encode, base64.urlsafe_b64encode, base64.encodebytes])
@pytest.mark.parametrize("inner", [str, quote_plus, json.dumps])
def test_base64_is_found_at_any_alignment(user, encode, inner):
    header = encode(f"{user}:{inner(SECRET)}".encode()).decode().strip()
    for written in (header, quote(header, safe=""), json.dumps(header)[1:-1]):
        before, after = holding(SECRET).text(f"Basic {written} refused").split("***")
        # What is left encodes no more than the user's name and the quotes.
        assert before == f"Basic {header}"[: len(before)] and len(before) <= 12
        assert after.endswith(" refused") and len(after) <= len("g%3D%3D refused")


def test_other_quoting_and_single_lines_are_hidden():
    assert holding("it's mine").text(shlex.join(["-p", "it's mine"])) == "-p '***'"
    assert holding("a b&c").text(urlencode({"p": "a b&c"})) == "p=***"
    assert holding("hunter22").text(b"hunter22".hex()) == "***"
    key = "first line of the key\nsecond line of the key"
    assert holding(key).text(textwrap.indent(key, "| ")) == "| ***\n| ***"


def test_what_a_cut_leaves_is_hidden():
    assert holding(SECRET).text(f"said {SECRET[:30]} (app.py)") == "said *** (app.py)"
    with pytest.raises(pydantic.ValidationError) as caught:
        pydantic.TypeAdapter(int).validate_python({"a long name for a user": "ann", "key": SECRET})
    assert "xvkw" in str(caught.value) and "...***'}" in holding(SECRET).text(str(caught.value))


@pytest.mark.parametrize("outer", ["component", "html", "json"])
@pytest.mark.parametrize("inner", ["component", "xml", "ascii"])
def test_a_cut_may_go_through_an_escape_of_an_escape(inner, outer):
    form, redactor = ESCAPES[outer](ESCAPES[inner](secret := "zqjw&😀é\n'wvkq")), holding(secret)
    assert not [cut for cut in range(len(form)) if "zqjw" in redactor.text(f"{form[:cut]}…")]


def test_text_that_only_resembles_a_secret_stays():
    text = "https://hooks.example.com/docs, a password, 912345, wait... then 100% \\d+ &c"
    assert holding("https://hooks.example.com/T0/zqjx", "password123", 12345).text(text) == text


def test_a_secret_that_starts_another_is_found():
    assert holding("sk-0123456789", "sk-0123456789abcdef").text("sk-0123456789abX") == "***abX"


def test_thousands_of_secrets_are_all_found():
    secrets = [f"{'eyJhbGciOiJIUzI1NiJ9.' * (n % 2)}{n * 7919:x}-key" for n in range(1000)]
    text = holding(*secrets).text(" ".join(f"k={quote(secret)}" for secret in secrets))
    assert text == " ".join(["k=***"] * 1000)


@pytest.mark.parametrize(("secret", "unit"), [("a" * 20 + "b", "a"), ("aaaa", "a"), ("a" * 20 + "b", "a...")])
def test_a_text_full_of_near_misses_costs_a_bounded_search_and_shows_no_secret(secret, unit, monkeypatch):
    monkeypatch.setattr(redact, "_MAX_CANDIDATES", 100)
    shown = holding(secret).text(text := unit * 20_000 + secret)
    assert shown.endswith("***") and len(shown) < len(text) // 8


def test_a_long_log_is_shown_whole(monkeypatch):
    monkeypatch.setattr(redact, "_MAX_CANDIDATES", 100)
    text = f"12:00:00 INFO fetching https://hooks.example.com/docs/{'x' * 50} ...\n"
    assert holding("https://hooks.example.com/T0/zqjx").text(text * 1000) == text * 1000


def test_a_key_in_the_environment_is_shown_as_its_name():
    keys = keys_in(
        {"SHOP_KEY": "sk/0123456789\n", "DB_PASSWORD": "hunter22", "NO_KEY": "none", "HOME": "/home/ann"}
    )
    assert keys.text("sk%2F0123456789 hunter22 none /home/ann") == "<SHOP_KEY> <DB_PASSWORD> none /home/ann"
