from tracker.demo.seed import seed_history
from tracker.ledger.verify import find_mismatches
from tracker.runs.models import Run


def test_sample_history_is_tagged_priced_and_consistent(api, project):
    seed_history(project, days=5)
    assert Run.objects.filter(labels__contains="tag:sample").count() == Run.objects.count() > 50
    assert api.get_totals()["unpriced_calls"] == 0
    assert {"support-bot", "research-bot", "summarizer", "claude-code"} <= set(api.get_groups("agent"))
    assert len(api.get_groups("agent")) > 20
    assert set(api.get_groups("tag:env")) == {"prod", "staging", "dev"}
    assert "" not in api.get_groups("tag:team")
    assert "acme" in api.get_groups("tag:customer")
    assert list(find_mismatches()) == []
