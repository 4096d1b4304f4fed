"""Empties the database quickly after each transactional test."""

from contextlib import contextmanager
from unittest.mock import patch

from django.contrib.auth.management import create_permissions
from django.db import connection
from django.db.models.signals import post_migrate


def build_delete_statements(_style, tables, **_):
    """PostgreSQL's TRUNCATE creates a file for every table and index. Foreign keys are checked at the commit."""
    return [f"DELETE FROM {connection.ops.quote_name(table)}" for table in tables]


@contextmanager
def speed_up_flush():
    # The tracker has roles of its own, and never reads Django's permissions.
    post_migrate.disconnect(create_permissions, dispatch_uid="django.contrib.auth.management.create_permissions")
    with patch.object(type(connection.ops), "sql_flush", staticmethod(build_delete_statements)):
        yield
