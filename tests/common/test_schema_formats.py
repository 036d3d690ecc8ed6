import pytest

from planbus.common.jsonschema.normal_form import forms_of
from planbus.common.jsonschema.validate import evaluate, fits, violations

DRAFTS = [
    "http://json-schema.org/draft-04/schema#",
    "http://json-schema.org/draft-06/schema#",
    "http://json-schema.org/draft-07/schema#",
    "https://json-schema.org/draft/2019-09/schema",
    "https://json-schema.org/draft/2020-12/schema",
]


@pytest.mark.parametrize("draft", DRAFTS)
def test_format_is_an_annotation_unless_a_check_is_asked_for(draft):
    schema = {"$schema": draft, "properties": {"url": {"type": "string", "format": "uri"}}}
    args = {"url": "https://de.wikipedia.org/wiki/Köln"}
    assert fits(schema, args)
    assert violations(schema, args) == []
    assert forms_of(schema)[0].field("url")[0].accepts(args["url"])
    assert not evaluate(schema, args, formats=True)
