"""The masking vectors that the TypeScript SDK runs too."""

import json
from pathlib import Path

from runtab.core.redaction import mask_json, mask_text, personal_data, serialize_value

VECTORS = json.loads((Path(__file__).parents[3] / "vectors" / "masking.json").read_text())


def test_text_vectors_are_masked_as_expected():
    for vector in VECTORS["text"]:
        assert mask_text(vector["input"]) == vector["expected"]


def test_json_vectors_are_masked_as_expected():
    for vector in VECTORS["json"]:
        assert json.loads(mask_json(serialize_value(vector["input"]))) == vector["expected"]


def test_personal_data_vectors_are_masked_as_expected():
    for vector in VECTORS["personal_data"]:
        assert personal_data.mask_text(vector["input"]) == vector["expected"]
