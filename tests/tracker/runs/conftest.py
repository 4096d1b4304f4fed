import pytest

from tracker.runs.models import SearchQueueEntry
from tracker.runs.search_index import builder, queue


@pytest.fixture
def update_index(monkeypatch):
    """Return a function that indexes the whole search queue, however short it is."""
    monkeypatch.setattr(builder, "SEGMENT_WEIGHT", 1)
    monkeypatch.setattr(queue, "REBUILD_DELAY_US", 0)

    def update():
        while builder.update_search_index():
            pass
        assert not SearchQueueEntry.objects.exists()

    return update
