"""Segments and their columns. Both are derived from steps and runs, so deleting them only makes queries slower."""

from django.db import models

from tracker.accounts.models import Project, new_version


class Segment(models.Model):
    """The steps that were billed, and the runs that started, in one past hour or day.

    The row is inserted before those are read, and any change to them deletes it. So a built segment is never stale.
    """

    project = models.ForeignKey(Project, models.DO_NOTHING, db_constraint=False, db_index=False)
    start_us = models.BigIntegerField()
    end_us = models.BigIntegerField()
    version = models.TextField(default=new_version)  # a cache key that, unlike the id, no other database has
    created_us = models.BigIntegerField()
    is_built = models.BooleanField(default=False)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["project", "start_us", "end_us"], name="one_segment")]


class Column(models.Model):
    """One column of one of a segment's tables. A column whose values are all 0 or "" is not stored."""

    segment = models.ForeignKey(Segment, models.DB_CASCADE, db_index=False, related_name="columns")
    table = models.TextField()
    name = models.TextField()
    data = models.BinaryField()  # as `arrays.encode_integers` writes it
    strings_json = models.TextField(blank=True)  # for a text column, the strings whose indexes are in `data`

    class Meta:
        constraints = [models.UniqueConstraint(fields=["segment", "table", "name"], name="one_column")]
