"""Builds the column store's segments, whatever the size of a project."""

from itertools import pairwise
from unittest.mock import patch

from tracker.columnar.models import Segment
from tracker.common.timestamps import now_us
from tracker.usage import segment_builder


def build_segments(project, *boundaries_us):
    """Build a segment between each two consecutive boundaries, which are the starts of slots."""
    for start_us, end_us in pairwise(boundaries_us):
        Segment.objects.get_or_create(
            project=project, start_us=start_us, end_us=end_us, defaults={"created_us": now_us()}
        )
    with patch.multiple(segment_builder, BUILD_DELAY_US=0, _insert_missing_segments=lambda project: None):
        while segment_builder.build_next_segment():
            pass
