"""One-time setup before serving: database migrations and the welcome message."""

import fcntl
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from django.conf import settings
from django.core.management import call_command
from django.db import DatabaseError, connection
from django.db.migrations.executor import MigrationExecutor

from tracker import config
from tracker.accounts.api_keys import create_key
from tracker.accounts.login_tokens import create_owner_link, has_owner
from tracker.accounts.models import ApiKey, Project
from tracker.accounts.project_lock import lock_project
from tracker.db import sql
from tracker.db.schema import create_schema, is_database_empty
from tracker.oidc_config import CALLBACK_PATH

MIGRATION_LOCK_ID = int.from_bytes(b"runtab")


def prepare_server() -> None:
    migrate_database()
    config.save_public_url(settings.PUBLIC_URL)
    print_welcome_message()


def migrate_database(*, create: bool = True) -> None:
    """Apply any pending migrations. Unless `create` is true, exit if the database was never set up."""
    name = connection.settings_dict["NAME"]
    try:
        with _lock_migrations():
            executor = MigrationExecutor(connection)
            if not (create or executor.loader.applied_migrations):
                sys.exit(config.NO_INSTALL_MESSAGE.format(name))
            if is_database_empty():
                create_schema()
            elif executor.migration_plan(executor.loader.graph.leaf_nodes()):
                call_command("migrate", verbosity=0, interactive=False, skip_checks=True)
    except DatabaseError as error:
        sys.exit(f"runtab cannot open its database, {name}: {error}")


@contextmanager
def _lock_migrations() -> Iterator[None]:
    """Serialize the processes that migrate this database. On PostgreSQL they can be on different machines."""
    if connection.vendor == "postgresql":
        sql.run_query("SELECT pg_advisory_lock(%s)", [MIGRATION_LOCK_ID])
        try:
            yield
        finally:
            sql.run_query("SELECT pg_advisory_unlock(%s)", [MIGRATION_LOCK_ID])
    else:
        with open(settings.DATA_DIR / "migrate-lock", "ab") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_EX)
            yield


def print_welcome_message() -> None:
    """Print the tracker's URL. On a new install, also print the link that creates the owner, and an ingest key."""
    paragraphs = [f"runtab is at {settings.PUBLIC_URL}"]
    if settings.OIDC:
        paragraphs.append(f"The redirect URI for single sign-on is {settings.PUBLIC_URL}{CALLBACK_PATH}")
    if not has_owner():
        paragraphs.append(f"Create the admin account at this link, which works once:\n\n  {create_owner_link()}")
    if key := _create_first_key():
        paragraphs.append(
            "Connect an agent with these lines. The key is shown only now:\n\n"
            f"  export RUNTAB_URL={settings.PUBLIC_URL}\n  export RUNTAB_API_KEY={key}\n"
            "  export RUNTAB_ON_OUTAGE=stop  # or continue, to make paid calls even if the budgets cannot be fetched"
        )
    else:
        paragraphs.append("For a key to connect an agent, see Settings, or run: runtab create-key")
    print("\n\n".join(paragraphs), flush=True)


def _create_first_key() -> str | None:
    """Create an ingest key if the first project has none.

    Revoked keys count, so that a restart does not restore access to a project whose keys were all revoked.
    """
    project = Project.objects.earliest("id")
    with lock_project(project.id):
        return None if project.keys.exists() else create_key(project, ApiKey.Scope.INGEST, "first start")
