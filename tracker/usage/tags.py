"""The register of a project's tag keys and values, which limits their number."""

from collections import Counter
from collections.abc import Iterable, Set
from functools import lru_cache

from runtab.core.tags import decode_tags, encode_tags, is_plain_tag
from tracker.accounts.project_lock import LockedProject, ProjectState, lock_project
from tracker.common.timestamps import DAY_US, now_us
from tracker.db import bulk, sql
from tracker.db.transactions import cache_per_snapshot
from tracker.usage.models import TagKey, TagValue

# The limit on keys is per day, so that a sender that puts ids in its keys cannot block new keys permanently.
MAX_NEW_KEYS_PER_DAY = 200
MAX_VALUES_PER_KEY = 250_000
OVERFLOW_VALUE = "(other)"  # replaces each new value of a key that has reached its limit
MAX_NARROW_KEY_VALUES = 100  # a key with more values is wide, and the smaller cuboids omit it
MAX_CACHED_TAGS = 20_000  # for each project

_VALUE_COLUMNS = ("project_id", "key", "value")

type _Tag = tuple[str, str]  # an item of `runtab.core.tags.Tags`


def register_tags(
    project: ProjectState, encoded_sets: Iterable[str], exempt_tags: Set[str] = frozenset()
) -> dict[str, str]:
    """Store the new tags of `encoded_sets`, and return a replacement for each set that exceeds a limit.

    A value past the limit becomes `OVERFLOW_VALUE`, and a key past the limit is removed. A tag that is already stored
    is never replaced. Neither is one of the `key:value` tags of `exempt_tags`, and their keys are never removed.
    """
    tags_by_set = {encoded: decode_tags(encoded) for encoded in encoded_sets if encoded}
    if not tags_by_set:
        return {}
    cached_tags = _get_tag_cache(project)
    uncached_tags = {tag for tags in tags_by_set.values() for tag in tags.items()} - cached_tags
    replacements: dict[_Tag, str | None] = {}
    if _find_new_tags(project.id, uncached_tags):
        with lock_project(project.id) as locked_project:
            replacements = _insert_new_tags(locked_project, uncached_tags, exempt_tags)
    if len(cached_tags) < MAX_CACHED_TAGS:
        cached_tags |= uncached_tags - replacements.keys()
    limited_sets = {}
    for encoded, tags in tags_by_set.items():
        if replacements and not replacements.keys().isdisjoint(tags.items()):
            values = {key: replacements.get((key, value), value) for key, value in tags.items()}
            limited_sets[encoded] = encode_tags({key: value for key, value in values.items() if value is not None})
    return limited_sets


def get_registered_key(key: str) -> str:
    """Return the `TagKey.key` that counts the tags with `key`."""
    return "" if is_plain_tag(key) else key


def list_tag_keys(project_id: int) -> list[str]:
    """Return the keys that the project's usage can be grouped by, sorted."""
    return sorted(TagKey.objects.filter(project_id=project_id).exclude(key="").values_list("key", flat=True))


def list_narrow_tags(project_id: int, key_count: int) -> dict[str, list[str]]:
    """Return the sorted values of each of the project's first `key_count` narrow keys."""
    narrow_keys = TagKey.objects.filter(project_id=project_id, value_count__lte=MAX_NARROW_KEY_VALUES).exclude(key="")
    values_by_key: dict[str, list[str]] = {
        key: [] for key in sorted(narrow_keys.order_by("id").values_list("key", flat=True)[:key_count])
    }
    tags = TagValue.objects.filter(project_id=project_id, key__in=values_by_key)
    for key, value in sorted(tags.values_list("key", "value")):
        values_by_key[key].append(value)
    return values_by_key


@cache_per_snapshot
def find_wide_keys(project_id: int) -> frozenset[str]:
    """Return the registered keys that have many values. A key that has become wide stays wide."""
    statement = 'SELECT "key" FROM usage_tagkey WHERE project_id = %s AND value_count > %s'
    return frozenset(key for (key,) in sql.run_query(statement, [project_id, MAX_NARROW_KEY_VALUES]))


@lru_cache(maxsize=64)
def _get_tag_cache(project: ProjectState) -> set[_Tag]:
    """Return the tags that this process knows to be stored. With its policy version, `project` names one database."""
    return set()


def _find_new_tags(project_id: int, tags: Set[_Tag]) -> dict[tuple[int, str, str], _Tag]:
    """Return those of `tags` that are not stored, by their values of `_VALUE_COLUMNS`."""
    tags_by_row = {(project_id, get_registered_key(key), value or key[1:]): (key, value) for key, value in tags}
    for row in bulk.select_by_keys(TagValue, _VALUE_COLUMNS, _VALUE_COLUMNS, tags_by_row):
        del tags_by_row[row]
    return tags_by_row


def _insert_new_tags(project: LockedProject, tags: Set[_Tag], exempt_tags: Set[str]) -> dict[_Tag, str | None]:
    """Insert the new tags that are within the limits. Return the value, or None, that replaces each other's."""
    today = now_us() // DAY_US
    stored_keys = list(TagKey.objects.filter(project_id=project.id).values_list("key", "day", "value_count"))
    value_counts = Counter({key: value_count for key, _, value_count in stored_keys})
    new_key_count = sum(day == today for _, day, _ in stored_keys)
    exempt_keys = {tag.partition(":")[0] for tag in exempt_tags}
    rows = []
    replacements: dict[_Tag, str | None] = {}
    for row, tag in sorted(_find_new_tags(project.id, tags).items()):
        key = row[1]
        if key not in exempt_keys and key not in value_counts and new_key_count >= MAX_NEW_KEYS_PER_DAY:
            replacements[tag] = None
        elif value_counts[key] >= MAX_VALUES_PER_KEY and ":".join(tag) not in exempt_tags:
            replacements[tag] = OVERFLOW_VALUE if key else None
        else:
            new_key_count += key not in value_counts
            value_counts[key] += 1
            rows.append(row)
    bulk.insert_rows(TagValue, _VALUE_COLUMNS, rows)
    days_by_key = {key: day for key, day, _ in stored_keys}
    increments = [
        (project.id, key, 0 if key in days_by_key else today, count)
        for key, count in Counter(key for _, key, _ in rows).items()
    ]
    bulk.increment_rows(TagKey, ("project_id", "key"), ("day", "value_count"), increments)
    return replacements
