from django.db import models

from tracker.accounts.models import Project
from tracker.db.transactions import write_transaction


class JobHeartbeat(models.Model):
    """When a background job last finished without an error."""

    job = models.CharField(max_length=50, unique=True)
    finished_us = models.BigIntegerField()


class Erasure(models.Model):
    """An erasure in progress: the only link from the end user to the pseudonym. It is deleted at the end."""

    project = models.ForeignKey(Project, models.CASCADE, related_name="erasures", db_index=False)
    user = models.TextField()
    pseudonym = models.TextField()
    actor = models.TextField()
    created_us = models.BigIntegerField()
    stage = models.SmallIntegerField(default=0)  # an index into the stages of `erasure.services`
    ambiguous_tags = models.JSONField(default=list)  # see `erasure.tags`
    has_matches = models.BooleanField(default=False)  # some row had the id

    class Meta:
        constraints = [models.UniqueConstraint(fields=["project", "user"], name="one_erasure")]

    def record_match(self) -> None:
        if not self.has_matches:
            self.has_matches = True
            with write_transaction():
                Erasure.objects.filter(id=self.id).update(has_matches=True)
