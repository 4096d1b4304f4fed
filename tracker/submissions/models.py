from django.db import models


class Submission(models.Model):
    """One POST of a form. Like a session, it is temporary, and is not exported."""

    digest = models.CharField(max_length=64, primary_key=True)
    created_us = models.BigIntegerField(db_index=True)
    encrypted_result = models.TextField(blank=True)  # empty while the view is running
