"""The cuboids of the rollups: the same usage, summed by different subsets of its fields.

A query reads the first cuboid that has all of its fields, so that one by team reads no row for each end user.
"""

from collections.abc import Callable, Collection, Set
from functools import lru_cache
from typing import NamedTuple
from zlib import crc32

from runtab.core.tags import decode_tags, encode_tags
from tracker.usage.aggregate import RollupKey
from tracker.usage.tags import get_registered_key

STEP_DIMENSIONS = ("model", "tool")  # together they count every step exactly once


class Cuboid(NamedTuple):
    """`fields` has "model", "tool" or "run" if it keeps the `name` of that dimension's rows.

    Without "dimension", it sums `STEP_DIMENSIONS` as "step". "tags" stands for the narrow tag keys only.
    """

    id: int  # stored, so it must not change
    dimensions: frozenset[str]
    fields: frozenset[str]
    has_slots: bool  # otherwise it has only days and months

    @property
    def is_small(self) -> bool:
        """Whether its size is independent of the number of agents, end users and values of wide tags."""
        return self.fields.isdisjoint(("agent", "user", "wide_tags"))

    def can_answer(self, dimensions: Collection[str], fields: Set[str]) -> bool:
        return self.dimensions.issuperset(dimensions) and fields <= self.fields

    def get_stored_dimensions(self, dimensions: Collection[str]) -> Collection[str]:
        return dimensions if "dimension" in self.fields else ("step",)

    def build_projection(self, wide_keys: frozenset[str]) -> Callable[[RollupKey], RollupKey]:
        """Return a function that empties the columns of a key that this cuboid omits."""
        fields = self.fields
        has_dimension = "dimension" in fields
        has_agent = "agent" in fields
        has_provider = "provider" in fields
        has_user = "user" in fields
        has_tags = "tags" in fields
        omitted_keys = frozenset() if "wide_tags" in fields else wide_keys

        def project_key(key: RollupKey) -> RollupKey:
            dimension, start_us, agent, name, provider, user, tags = key
            if has_tags and tags and omitted_keys:
                tags = _remove_keys(tags, omitted_keys)
            return (
                dimension if has_dimension else "step",
                start_us,
                agent if has_agent else "",
                name if dimension in fields else "",
                provider if has_provider else "",
                user if has_user else "",
                tags if has_tags else "",
            )

        return project_key


def _define_cuboid(cuboid_id: int, fields: str, extra_dimension: str = "", has_slots: bool = False) -> Cuboid:
    dimensions = frozenset((*STEP_DIMENSIONS, *extra_dimension.split()))
    return Cuboid(cuboid_id, dimensions, frozenset(fields.split()), has_slots)


USERS = _define_cuboid(6, "user")
# Has every slot histogram, from which the others are rebuilt.
NAMES_BY_AGENT = _define_cuboid(7, "dimension model tool run provider histogram agent", "run", has_slots=True)
# Lacks only the tool, which would multiply its rows. A query that no cuboid can answer reads the steps.
DETAIL = _define_cuboid(8, "dimension model provider agent user tags wide_tags", "delegated", has_slots=True)

# In ascending order of their expected size.
CUBOIDS = (
    _define_cuboid(1, "dimension model tool run provider histogram", "run", has_slots=True),
    _define_cuboid(2, "tags"),
    _define_cuboid(3, "dimension model tool provider tags"),
    _define_cuboid(4, "agent tags"),
    _define_cuboid(5, "tags wide_tags"),
    USERS,
    NAMES_BY_AGENT,
    DETAIL,
)


def find_cuboid(dimensions: Collection[str], fields: Set[str], needs_slots: bool) -> Cuboid | None:
    candidates = (cuboid for cuboid in CUBOIDS if cuboid.has_slots or not needs_slots)
    return next((cuboid for cuboid in candidates if cuboid.can_answer(dimensions, fields)), None)


def hash_key(key: RollupKey) -> int:
    """Return the `Rollup.key_hash` of `key`, which fits in a signed 32-bit integer."""
    return crc32("\0".join(key[3:]).encode()) >> 1


def hash_user(user: str) -> int:
    """Return the `Rollup.key_hash` of the rows of `user` in `USERS`."""
    return hash_key(("step", 0, "", "", "", user, ""))


@lru_cache(maxsize=4096)
def _remove_keys(encoded: str, keys: frozenset[str]) -> str:
    tags = decode_tags(encoded)
    return encode_tags({key: value for key, value in tags.items() if get_registered_key(key) not in keys})
