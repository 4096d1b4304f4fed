"""Records when the tracker was able to renew holds, so that an outage does not expire them.

A worker cannot distinguish a dead caller from one that could not reach the web processes or the database. So while any
hold exists, each web process records a heartbeat, and a hold expires only after going unrenewed for its whole TTL
within one continuous range of heartbeats.
"""

import logging
import time

from django.db import connection
from django.db.models import QuerySet

from tracker.budgets.models import Hold, ServerHeartbeat
from tracker.common.timestamps import SECOND_US, now_us
from tracker.db import sql
from tracker.db.transactions import write_transaction

logger = logging.getLogger(__name__)

INTERVAL_S = 1
MAX_GAP_US = 5 * SECOND_US  # a longer gap between heartbeats starts a new range


def record_heartbeat() -> None:
    """Extend the current range to now, or start a new one after a gap. Writes nothing while there are no holds."""
    if not sql.run_query("SELECT 1 FROM budgets_hold LIMIT 1"):
        return
    with write_transaction():
        current_us = now_us()
        sql.run_query(
            "INSERT INTO budgets_serverheartbeat AS stored (id, since_us, until_us) VALUES (1, %s, %s) "
            "ON CONFLICT (id) DO UPDATE SET until_us = excluded.until_us, since_us = CASE "
            "WHEN ABS(excluded.until_us - stored.until_us) > %s THEN excluded.since_us ELSE stored.since_us END",
            [current_us, current_us, MAX_GAP_US],
        )


def find_expired_holds() -> QuerySet[Hold]:
    """Return the holds that went unrenewed for their whole TTL within the latest range of heartbeats."""
    heartbeat = ServerHeartbeat.objects.first()
    if heartbeat is None:
        return Hold.objects.none()
    return Hold.objects.filter(expires_us__lt=heartbeat.until_us, ttl_us__lt=heartbeat.until_us - heartbeat.since_us)


def run_heartbeat_loop() -> None:
    while True:
        time.sleep(INTERVAL_S)
        try:
            record_heartbeat()
        except Exception as error:
            logger.info("The server heartbeat failed, so holds will not expire until it succeeds: %s", error)
            connection.close()
