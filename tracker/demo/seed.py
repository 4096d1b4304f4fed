"""Fills the demo's empty database with an account, budgets and sample runs."""

import json
from itertools import batched
from random import Random

from django.conf import settings
from django.contrib.auth.models import User

from runtab.core.money import to_nanos
from tracker.accounts.api_keys import create_key
from tracker.accounts.login_tokens import create_login_link
from tracker.accounts.members import add_owners_to_all_projects
from tracker.accounts.models import ApiKey, Project
from tracker.accounts.project_lock import get_project_state
from tracker.budgets import services
from tracker.common.timestamps import DAY_US, get_period_start, now_us
from tracker.demo import ACCESS_FILE_NAME
from tracker.demo.sample_runs import generate_steps
from tracker.ingest.pipeline import ingest_steps
from tracker.runs.models import SDK_SOURCE
from tracker.server.startup import migrate_database
from tracker.usage.rollups import merge_pending_deltas

USERNAME = "demo"
HISTORY_MONTH_COUNT = 3  # this month, last month, and the one that last month is compared with
INGEST_BATCH_SIZE = 2000
BUDGETS = (
    {"agent": "research-bot", "period": "run", "limit": to_nanos("0.10"), "action": "alert"},
    {"agent": "code-reviewer", "period": "week", "limit": to_nanos("6"), "action": "alert"},
    {"agent": "*", "period": "day", "limit": to_nanos("25"), "action": "stop"},
    {"agent": "", "period": "month", "limit": to_nanos("250"), "action": "alert"},
)


def prepare_demo() -> None:
    """Create and fill the database, then write the example agents' key and a login link to the access file."""
    migrate_database()
    project = Project.objects.get()
    user = User.objects.create_superuser(USERNAME)
    add_owners_to_all_projects()
    for fields in BUDGETS:
        services.create_budget(project.id, USERNAME, unit="usd", **fields)
    start_us = now_us()
    for _ in range(HISTORY_MONTH_COUNT):
        start_us = get_period_start("month", start_us - 1, project.zone)
    seed_history(project, days=(now_us() - start_us) // DAY_US + 1)
    access = {"key": create_key(project, ApiKey.Scope.INGEST, "example agents"), "link": create_login_link(user)}
    (settings.DATA_DIR / ACCESS_FILE_NAME).write_text(json.dumps(access))


def seed_history(project: Project, days: int) -> None:
    """Ingest the sample runs of the last `days`, and update the rollups."""
    for steps in batched(generate_steps(Random(project.id), now_us(), days), INGEST_BATCH_SIZE, strict=False):
        rejections = ingest_steps(get_project_state(project), ((step, SDK_SOURCE) for step in steps))
        assert not rejections, rejections
    while merge_pending_deltas():
        pass
