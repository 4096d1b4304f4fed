"""Reads an upgraded install for test_stored.py: the expected data comes on stdin, and the actual data goes to stdout.

It runs without a server or a worker, so that the stored outbox is not delivered.
"""

import json
import sys

import django
from django.apps import apps
from django.db.migrations import AlterModelTable, RenameModel
from django.db.migrations.loader import MigrationLoader
from django.test import Client

from tests.stored.describe_schema import describe_schema


def find_current_model(table, applied_migrations):
    """Return the model that had `table` after `applied_migrations`, following later renames of either."""
    app_label, _, model_name = table.partition("_")
    graph = MigrationLoader(None).graph
    for label, name in graph.forwards_plan(graph.leaf_nodes(app_label)[0]):
        if label != app_label or f"{label}.{name}" in applied_migrations:
            continue
        for operation in graph.nodes[label, name].operations:
            if isinstance(operation, RenameModel) and operation.old_name_lower == model_name:
                model_name = operation.new_name_lower
            elif isinstance(operation, AlterModelTable) and operation.name_lower == model_name:
                return find_current_model(operation.table, applied_migrations)
    return apps.get_model(app_label, model_name)


def read_install(expected):
    api = Client(headers={"Authorization": f"Bearer {expected['key']}"})
    runs = [api.get(f"/api/v1/runs/{run['id']}").json() for run in api.get("/api/v1/runs").json()["results"]]
    step_paths = [f"/api/v1/runs/{run['id']}/steps/{step['id']}" for run in runs for step in run["steps"]]
    models = {table: find_current_model(table, expected["migrations"]) for table in expected["rows"]}
    return {
        "reports": {path: api.get(path).json() for path in expected["reports"]},
        "rows": {table: len(model.objects.all()) for table, model in models.items()},  # `len` loads every column
        "steps": [api.get(path).json() for path in step_paths],
        "schema": describe_schema(),
        "login_status": Client().post("/login", {"username": "owner", "password": expected["password"]}).status_code,
    }


if __name__ == "__main__":
    django.setup()
    json.dump(read_install(json.load(sys.stdin)), sys.stdout)
