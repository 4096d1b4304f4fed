from datetime import UTC, datetime

import pytest
import time_machine


@pytest.fixture
def clock():
    """A frozen clock, set to a Wednesday evening."""
    with time_machine.travel(datetime(2026, 6, 17, 20, 30, tzinfo=UTC), tick=False) as traveler:
        yield traveler
