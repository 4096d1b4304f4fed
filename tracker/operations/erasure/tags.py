"""Decides which tags identify an end user, and replaces the id in them.

An id such as `ada@example.com` does so in any tag's value. A word or a number can also mean something else, as in
`tier:1`. So it counts only as a whole value, in a tag that their runs have and that no other end user's run has.
"""

from itertools import batched

from runtab.core.tags import decode_tags, encode_tags, format_tags, is_plain_tag, parse_tags
from tracker.db.transactions import write_transaction
from tracker.operations import retention
from tracker.operations.erasure.mentions import MentionReplacer, is_unambiguous
from tracker.operations.models import Erasure
from tracker.runs.labels import LabelSetField
from tracker.runs.models import Run

READ_BATCH_SIZE = 1000


def select_ambiguous_tags(erasure: Erasure) -> bool:
    """Set `erasure.ambiguous_tags`. This stage needs runs that still have the end user's id."""
    user = erasure.user
    if is_unambiguous(user):
        return False
    own_labels = {
        label
        for run_ids in batched(retention.find_user_run_ids(erasure.project_id, user), READ_BATCH_SIZE, strict=False)
        for labels in Run.objects.filter(id__in=run_ids).values_list("labels", flat=True)
        for label in LabelSetField.get_values(labels, "tag")
    }
    runs_of_others = Run.objects.filter(project_id=erasure.project_id).exclude(user__in=[user, ""])
    tags = [
        tag
        for label in own_labels
        for tag in format_tags(parse_tags([label]))
        if user in (tag, tag.partition(":")[2])
        and not runs_of_others.filter(LabelSetField.build_filter("labels", "tag", label)).exists()
    ]
    if tags:  # a concurrent repeat that finds none may be too late
        erasure.ambiguous_tags = sorted(set(tags))
        with write_transaction():
            Erasure.objects.filter(id=erasure.id).update(ambiguous_tags=erasure.ambiguous_tags)
    return False


class TagReplacer:
    """Each method returns its argument itself if that has no tag of the end user."""

    def __init__(self, erasure: Erasure) -> None:
        self._erasure = erasure
        self._mentions = MentionReplacer(erasure)
        self.may_match = is_unambiguous(erasure.user) or bool(erasure.ambiguous_tags)

    def replace_in_tag(self, text: str) -> str:
        """Replace the id in the value of a `key:value` tag, or in a plain tag."""
        if not self.may_match or self._erasure.user not in text:
            return text
        for key, value in parse_tags([text]).items():
            prefix, name = ("", key[1:]) if is_plain_tag(key) else (f"{key}:", value)
            may_identify = is_unambiguous(self._erasure.user) or prefix + name in self._erasure.ambiguous_tags
            if may_identify and (new_name := self._mentions.replace_in_name(name)) != name:
                return format_tags(parse_tags([prefix + new_name]))[0]
        return text

    def replace_in_value(self, key: str, value: str) -> str:
        """Return the new `value` of a tag. The `key` of a plain tag is empty."""
        prefix = key and f"{key}:"
        return self.replace_in_tag(prefix + value).removeprefix(prefix)

    def replace_in_encoded_tags(self, encoded: str) -> str:
        tags = format_tags(decode_tags(encoded))
        new_tags = list(map(self.replace_in_tag, tags))
        return encoded if new_tags == tags else encode_tags(parse_tags(new_tags))

    def replace_in_labels(self, encoded: str) -> str:
        return LabelSetField.replace_values(encoded, "tag", self.replace_in_tag)
