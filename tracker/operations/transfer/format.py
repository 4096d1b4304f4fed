"""The export format: a `Header` line, then for each table a `TableHeader` line and one JSON array per row.

Tables and columns are derived from the models, so a new one is exported without a change here.
"""

from collections.abc import Callable
from datetime import datetime
from typing import Annotated, Any, Literal

from django.apps import apps
from django.apps.registry import Apps
from django.db import models
from pydantic import BaseModel, Field

FORMAT_VERSION = 1

type ModelClass = type[models.Model]
type ModelField = models.Field[Any, Any]
# Receives the number of rows processed so far, and the total.
type ProgressCallback = Callable[[int, int], None]

Count = Annotated[int, Field(ge=0, lt=2**63)]


class ImportRejectedError(Exception):
    """The export cannot be imported. The message is shown to the user."""


class Header(BaseModel):
    """The first line of an export."""

    format: Literal["runtab-export"]
    version: int
    release: str
    exported_at: datetime
    # The applied migrations of the exported apps, as `app_label.name`. They define the schema of the rows.
    migrations: list[str] = Field(min_length=1)
    rows: Count


class TableHeader(BaseModel):
    """The line before the rows of one table."""

    table: str
    columns: list[str]
    rows: Count
    last_id: Count  # the highest id ever allocated, so that the id of a deleted row is not reused


def get_exported_app_labels() -> set[str]:
    tracker_labels = {app.label for app in apps.get_app_configs() if app.name.startswith("tracker.")}
    return {"auth"} | tracker_labels - {"submissions"}


def get_exported_models(registry: Apps = apps) -> dict[str, ModelClass]:
    """Return the tracker's models and the user model, by table name.

    Sessions, form submissions and failed logins are not exported.
    `registry` holds the current models by default, or the historical models of a migration state.
    """
    tracker_labels = get_exported_app_labels() - {"auth"}
    return {
        model._meta.db_table: model
        for model in registry.get_models(include_auto_created=True)
        if model._meta.app_label in tracker_labels or model._meta.label == "auth.User"
    }


def get_fields_by_column(model: ModelClass) -> dict[str, ModelField]:
    return {field.attname: field for field in model._meta.concrete_fields}


def has_binary_column(model: ModelClass) -> bool:
    return any(isinstance(field, models.BinaryField) for field in model._meta.concrete_fields)
