"""Assigns each agent a color that is the same on every page, unless another agent in the same chart has it."""

from collections.abc import Sequence
from functools import cached_property
from zlib import crc32

from tracker.db import sql

SERIES_COLOR_COUNT = 12  # base.css defines --series-0 to --series-11
NEUTRAL_COLOR = "var(--series-other)"
MAX_INDEXED_AGENTS = 300


class Palette:
    """A project's agent colors. They are assigned in creation order, so the first 12 agents have distinct colors."""

    def __init__(self, project_id: int) -> None:
        self._project_id = project_id
        self._chart_colors: dict[str, str] = {}

    @cached_property
    def agent_indexes(self) -> dict[str, int]:
        """The creation index of the project's first `MAX_INDEXED_AGENTS` agents, by name."""
        statement = "SELECT name FROM runs_agent WHERE project_id = %s ORDER BY id LIMIT %s"
        rows = sql.run_query(statement, [self._project_id, MAX_INDEXED_AGENTS])
        return {name: index for index, (name,) in enumerate(rows)}

    def get_color(self, agent_name: str) -> str:
        """Return the agent's CSS color. An agent without an index is colored by a hash of its name."""
        if self._chart_colors:
            return self._chart_colors.get(agent_name, NEUTRAL_COLOR)
        return _get_series_color(self.agent_indexes.get(agent_name, crc32(agent_name.encode())))

    def assign_chart_colors(self, agent_names: Sequence[str]) -> dict[str, str]:
        """Give each agent in a chart its own color, and make every other agent neutral on the rest of the page."""
        own_colors = {name: self.get_color(name) for name in agent_names}
        free_colors = [
            color for color in map(_get_series_color, range(SERIES_COLOR_COUNT)) if color not in own_colors.values()
        ]
        for name, color in own_colors.items():
            self._chart_colors[name] = free_colors.pop(0) if color in self._chart_colors.values() else color
        return self._chart_colors


def assign_series_colors(names: Sequence[str], first_color: str = "var(--series-0)") -> dict[str, str]:
    """Color the series of one chart: the first gets `first_color`, and the rest the other colors from index 1 on."""
    series_colors = (_get_series_color(index) for index in range(1, SERIES_COLOR_COUNT + 1))
    colors = [first_color, *(color for color in series_colors if color != first_color)]
    return dict(zip(names, colors, strict=False))


def _get_series_color(index: int) -> str:
    return f"var(--series-{index % SERIES_COLOR_COUNT})"
