"""The query parameters of grouped usage, which the API and the pages share."""

from pydantic import Field

from tracker.common.schemas import Name
from tracker.runs.dimension_filters import NO_VALUE, DimensionParams
from tracker.usage.groups import NAME_FIELDS
from tracker.usage.queries import UsageFilter


class UsageFilterParams(DimensionParams):
    agent: Name = Field(default="", description="The agent that made the call")

    def build_filter(self) -> UsageFilter:
        values = {name: value for name in NAME_FIELDS if (value := getattr(self, name))}
        no_filter = UsageFilter(tags=self.get_tags())
        return no_filter._replace(**{name: "" if value == NO_VALUE else value for name, value in values.items()})  # type: ignore[arg-type]


class PagedUsageParams(UsageFilterParams):
    cursor: str = Field(default="", pattern=r"^[0-9]{0,9}$", description="The `next` value of the previous page")

    @property
    def offset(self) -> int:
        return int(self.cursor or 0)
