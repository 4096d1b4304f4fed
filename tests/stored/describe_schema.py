"""Prints the schema of an install as JSON, so that an upgraded install can be compared with a new one."""

import json
import sys

import django
from django.apps import apps
from django.db import connection


def describe_schema():
    """Return each model's columns, constraints and indexes, without the order and the names that Django generates."""
    introspection = connection.introspection
    schema = {}
    with connection.cursor() as cursor:
        for table in (model._meta.db_table for model in apps.get_models()):
            columns = [
                [column.name, str(column.type_code).lower(), column.display_size, column.null_ok, column.default]
                for column in introspection.get_table_description(cursor, table)
            ]
            constraints = introspection.get_constraints(cursor, table).values()
            schema[table] = {"columns": sorted(columns), "constraints": sorted(map(str, constraints))}
        if connection.vendor == "postgresql":
            cursor.execute("SELECT attname, attoptions FROM pg_attribute WHERE attoptions IS NOT NULL")
            schema["column options"] = cursor.fetchall()
    return schema


if __name__ == "__main__":
    django.setup()
    json.dump(describe_schema(), sys.stdout)
