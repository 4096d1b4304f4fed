"""The query parameters that filter both usage and runs."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from runtab.core.tags import MAX_TAGS, parse_tags
from tracker.common.schemas import Name
from tracker.runs.time_range import InvalidQueryError, TimeRangeParams

NO_VALUE = "(none)"  # the filter value that selects what has no model, provider, tool, end user or value for a tag key


def _convert_to_list(value: object) -> object:
    """Accept one tag as well as a list, and ignore the blank ones that a form submits."""
    values = [value] if isinstance(value, str) else value
    return [tag for tag in values if tag] if isinstance(values, list) else values


class DimensionParams(TimeRangeParams):
    """A time range, and filters that are combined with AND. A blank filter matches everything."""

    model: Name = ""
    provider: Name = ""
    tool: Name = ""
    user: Name = ""
    tag: Annotated[list[Name], BeforeValidator(_convert_to_list)] = Field(
        default=[], max_length=MAX_TAGS, description=f"`KEY:VALUE`, or `KEY:{NO_VALUE}` for no value. May be repeated"
    )

    def get_tags(self) -> dict[str, str]:
        """Return the tags to match, with "" for `NO_VALUE`. Raise `InvalidQueryError` if a key has two values."""
        tags: dict[str, str] = {}
        for tag in self.tag:
            for key, value in parse_tags([tag]).items():
                if tags.setdefault(key, value) != value:
                    raise InvalidQueryError(
                        f"A call has one value for a tag key, so it cannot match both {key}:{tags[key]} and {tag}."
                    )
        return {key: "" if value == NO_VALUE else value for key, value in tags.items()}
