"""Loads a web process's caches in the background, so that no request waits for them.

Only a large project has segments. Without one, nothing is loaded, and NumPy is not imported.
"""

import logging
import time
from functools import cache
from importlib import import_module

from django.db import connection
from django.template.loader import get_template
from genai_prices.data_snapshot import get_snapshot

from tracker import ASSETS_DIR
from tracker.accounts.project_lock import get_project_state
from tracker.columnar.cache import MAX_CACHE_BYTES, get_cache
from tracker.columnar.segments import list_built_segments
from tracker.statements.models import Statement
from tracker.statements.services import load_issued_lines

logger = logging.getLogger(__name__)

INTERVAL_S = 30
MAX_PRELOADED_BYTES = MAX_CACHE_BYTES * 2 // 3  # the rest is left for the older columns that queries read
PRELOADED_STATEMENT_COUNT = 5


def warm_caches() -> None:
    """Evict the deleted segments. Load the latest that fit in `MAX_PRELOADED_BYTES`, and the latest statements."""
    segments = list_built_segments()
    column_cache = get_cache()
    column_cache.evict_other_segments(segments)
    if not segments:
        return
    _load_page_dependencies()
    for segment in segments:
        if column_cache.estimate_bytes() >= MAX_PRELOADED_BYTES:
            break
        column_cache.load_segment(*column_cache.open_segments([segment]))
    statements = Statement.objects.defer("lines_json").select_related("project").order_by("-issued_us")
    for statement in statements[:PRELOADED_STATEMENT_COUNT]:
        load_issued_lines(get_project_state(statement.project), statement, column_cache)


@cache
def _load_page_dependencies() -> None:
    """Compile the templates, and load the price catalog and the module of `/metrics`."""
    template_directory = ASSETS_DIR / "templates"
    for path in template_directory.rglob("*.html"):
        get_template(path.relative_to(template_directory).as_posix())
    get_snapshot()
    import_module("tracker.operations.metrics")


def run_warmer_loop() -> None:
    while True:
        try:
            warm_caches()
        except Exception as error:
            logger.info("Warming the caches failed, and will be retried in %d s: %s", INTERVAL_S, error)
        finally:
            connection.close()
        time.sleep(INTERVAL_S)
