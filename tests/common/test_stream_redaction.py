"""However a text is cut into pieces, its secrets are masked as in the whole."""

import base64
import html
import json
import random
from itertools import pairwise
from urllib.parse import quote

import pytest

from planbus.common.redact import Redactor, StreamRedactor

SECRETS = ["hunter2", "abcabcabc", 'pa ss"wö&rd/😀', "first line of a key\nsecond line of a key", 48151623]
FORMS = [str, json.dumps, lambda it: quote(it, safe=""), html.escape, lambda it: quote(json.dumps(it))]


def streamed(redactor, pieces):
    stream = StreamRedactor(redactor)
    return "".join([*(stream.feed(piece, last=False) for piece in pieces), stream.feed("", last=True)])


@pytest.mark.parametrize("secret", SECRETS)
def test_every_cut_gives_the_whole_texts_result(secret):
    (redactor := Redactor()).include(secret)
    chance = random.Random(1)
    for form in FORMS:
        for text in f"It is {form(str(secret))}, 100% & so\\on: abc hunt", form(str(secret)) * 2:
            whole = redactor.text(text)
            cuts = [[text[:at], text[at:]] for at in range(len(text))] + [list(text)]
            for _ in range(20):
                at = [0, *sorted(chance.sample(range(len(text)), 4)), len(text)]
                cuts.append([text[start:end] for start, end in pairwise(at)])
            assert {streamed(redactor, pieces).replace("******", "***") for pieces in cuts} == {
                whole.replace("******", "***")
            }


def test_wrapped_base64_is_masked_letter_by_letter():
    (redactor := Redactor()).include("correct horse battery")
    text = base64.encodebytes(b"x" * 48 + b"correct horse battery" + b"y" * 30).decode()
    # The letter before the secret is given out before anything shows that one follows.
    assert streamed(redactor, text) == redactor.text(text).replace("***", f"{text[63]}***") != text


def test_only_what_may_start_a_secret_is_held_back():
    (redactor := Redactor()).include("hunter2")
    stream = StreamRedactor(redactor)
    assert [stream.feed(piece, last=False) for piece in ("Go hunt", "ing!")] == ["Go ", "hunting!"]
