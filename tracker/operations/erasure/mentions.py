"""Replaces an end user's id where it is a part of a name or of a sentence."""

import re
from collections.abc import Collection
from functools import cached_property

from tracker.accounts.models import ApiKey
from tracker.alerts.outbox import replace_unprintable
from tracker.budgets.models import Budget
from tracker.operations.models import Erasure
from tracker.runs.models import Run, RunUser

# A shorter id, such as `1` or `day`, also occurs in amounts and as an ordinary word.
MIN_DISTINCTIVE_LENGTH = 8
_END_USER_PREFIX = "(?<=[Ee]nd user )"
# Sentences quote a budget's name in parentheses, and a key's before its prefix.
_QUOTED_NAME = re.compile(r"(?<=\()[^()]+(?=\))|(?<= key )[^()]+(?= \()")


def is_distinctive(user: str) -> bool:
    return len(user) >= MIN_DISTINCTIVE_LENGTH and not user.isdigit()


def is_unambiguous(user: str) -> bool:
    """Return whether the id is distinctive, and is also not a single word, such as `production`."""
    return is_distinctive(user) and not user.isalpha()


class MentionReplacer:
    """Matches the id between characters that are not letters or digits, but not within another end user's id."""

    def __init__(self, erasure: Erasure) -> None:
        self._erasure = erasure
        self._spellings = {erasure.user, replace_unprintable(erasure.user)} - {""}
        self._is_distinctive = is_distinctive(erasure.user)

    def replace_in_name(self, name: str) -> str:
        """Replace every match in the name of an object that belongs to the end user."""
        return self._replace_mentions(name, prefix="")

    def replace_in_sentence(self, text: str) -> str:
        """Replace the matches after "end user", in a tag and, if the id is distinctive, in a quoted name.

        Any other match is a member, an agent or a word with the same spelling.
        """
        text = self._replace_in_quoted_tags(self._replace_mentions(text, prefix=_END_USER_PREFIX))
        return _QUOTED_NAME.sub(lambda name: self.replace_in_name(name[0]), text) if self._is_distinctive else text

    def is_mentioned_in(self, message: str) -> bool:
        """Return whether `message` has a match. An id that is not distinctive must be in a tag or after "end user"."""
        return (self.replace_in_name if self._is_distinctive else self.replace_in_sentence)(message) != message

    def _replace_in_quoted_tags(self, text: str) -> str:
        if is_unambiguous(self._erasure.user):
            value_pattern = rf"(?<=\S:)\S*{re.escape(self._erasure.user)}\S*"
            return re.sub(value_pattern, lambda value: self.replace_in_name(value[0]), text)
        for tag in self._erasure.ambiguous_tags:
            if key_prefix := tag.removesuffix(self._erasure.user):
                text = self._replace_mentions(text, prefix=f"(?<= {re.escape(key_prefix)})")
        return text

    def _replace_mentions(self, text: str, prefix: str) -> str:
        if not any(spelling in text for spelling in self._spellings):
            return text
        candidates = self._spellings | {user for user in self._longer_ids if user in text}
        alternatives = "|".join(map(re.escape, sorted(candidates, key=len, reverse=True)))
        return re.sub(
            rf"{prefix}(?<![^\W_])(?:{alternatives})(?![^\W_])",
            lambda match: self._erasure.pseudonym if match[0] in self._spellings else match[0],
            text,
        )

    @cached_property
    def _longer_ids(self) -> Collection[str]:
        """The other ids in which this one would match, such as `ada-2` for `ada`."""
        user = self._erasure.user
        pattern = re.compile(rf"(?<![^\W_]){re.escape(user)}(?![^\W_])")
        querysets = (
            Run.objects.filter(user__contains=user).values_list("user", flat=True),
            RunUser.objects.filter(user__contains=user).values_list("user", flat=True),
            Budget.with_deleted.filter(user__contains=user).values_list("user", flat=True),
            ApiKey.objects.filter(bound_user__contains=user).values_list("bound_user", flat=True),
        )
        other_ids = {
            other_id
            for queryset in querysets
            for other_id in queryset.filter(project_id=self._erasure.project_id).distinct()
        }
        return set(filter(pattern.search, other_ids - self._spellings))
