import re

import pytest
from genai_prices.data_snapshot import get_snapshot

from runtab.core.pricing.corrections import CORRECTIONS
from runtab.core.pricing.units import UNITS


@pytest.mark.parametrize("correction", CORRECTIONS, ids=lambda correction: correction.entries)
def test_correction_has_a_source_and_matches_a_catalog_entry(correction):
    entry_ids = [
        f"{provider_id}/{model.id}"
        for provider in get_snapshot().providers
        for provider_id in ([provider.id, "vertex_ai"] if provider.id == "google" else [provider.id])
        for model in provider.models
    ]
    assert any(re.match(correction.entries, entry_id) for entry_id in entry_ids)
    assert correction.source.startswith("https://")
    assert {*correction.derived_rates, *correction.minimum_counts} <= UNITS.keys()
