import json

import pytest

from runtab.core.redaction import MASK, mask_json, mask_text, serialize_value

HEX_SECRET = "9f86d081884c7d659a2feaa0c55ad015"  # fake
OBJECT_BUILDERS = [
    lambda value, name: {"value": value, "name": name},
    lambda value, name: [{"value": "db", "name": "HOST"}, {"value": value, "secure": True, "key": name}],
    lambda value, name: [{"name": "HOST", "value": "db"}, {"type": "text", "name": name, "value": value}],
    lambda value, name: {"ParameterValue": value, "ParameterKey": name},
    lambda value, name: {"id": "f1", "label": name, "value": value},
    lambda value, name: {"selector": f"#{name}", "value": value},
    lambda value, name: {"value": value, "selector": f'form > input[name="{name}"]'},
    lambda value, name: {"element": f"{name} field", "ref": "e5", "text": value},
]
TEXT_TEMPLATES = [
    "- value: db\n  name: HOST\n- value: {value}\n  name: {name}\n",
    "name: HOST\nvalue: db\nname: {name}\nvalue: {value}",
    '<add value="{value}" key="{name}"/><add value="db" key="HOST"/>',
    "Env(value='db', name='HOST'), Env(value='{value}', name='{name}')",
    "ParameterKey={name},ParameterValue={value}",
]
NAMES_AND_SECRETS = [("DB_PASSWORD", "hunter"), ("DB_PASS", "hunter2"), ("GITHUB_PAT", HEX_SECRET)]


def serialize_and_mask(value):
    return json.loads(mask_json(serialize_value(value)))


@pytest.mark.parametrize("build_object", OBJECT_BUILDERS)
@pytest.mark.parametrize("encode", [lambda value: value, repr, json.dumps])
def test_value_is_masked_by_the_name_in_another_field_of_its_object(build_object, encode):
    for name, secret in NAMES_AND_SECRETS:
        assert serialize_and_mask(encode(build_object(secret, name))) == encode(build_object(MASK, name))
    ordinary_value = encode(build_object(HEX_SECRET, "checksum"))
    assert serialize_and_mask(ordinary_value) == ordinary_value


@pytest.mark.parametrize("template", TEXT_TEMPLATES)
def test_value_field_is_masked_in_any_syntax(template):
    for name, secret in NAMES_AND_SECRETS:
        text = template.format(value=secret, name=name)
        assert mask_text(text) == serialize_and_mask(text) == template.format(value=MASK, name=name)


def test_document_inside_an_ordinary_value_field_is_masked():
    def encode_result(secret):
        return json.dumps({"type": "text", "text": json.dumps({"value": secret, "name": "DB_PASSWORD"})})

    assert mask_text(encode_result("hunter")) == encode_result(MASK)


@pytest.mark.parametrize(
    "value",
    [
        {"label": "Forgot password", "text": "Follow the link."},
        {"selector": "#password-hint", "value": "first pet"},
        {"name": "next_page_token", "value": HEX_SECRET},
        {"name": "api_key_id", "value": HEX_SECRET},
    ],
)
def test_field_that_only_mentions_a_secret_leaves_the_value_unchanged(value):
    assert serialize_and_mask([value, json.dumps(value)]) == [value, json.dumps(value)]


@pytest.mark.parametrize("fragment", ["value:", "value='", 'name:"key '])
def test_long_sequence_of_fields_is_masked_in_linear_time(fragment):
    """A rule that takes quadratic time would need many minutes."""
    assert "hunter" not in mask_text(f"{fragment * (2**17 // len(fragment))}\n\nvalue: hunter\nname: DB_PASSWORD")
