"""A project's Prometheus metrics. All are read from the database, so every web process reports the same values."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

from django.db.models import Count, Sum
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric

from runtab.core.money import NANOS_PER_USD
from tracker.accounts.project_lock import ProjectState
from tracker.alerts.models import Alert, Delivery
from tracker.budgets import status
from tracker.budgets.models import Budget, Hold
from tracker.columnar.models import Segment
from tracker.common.timestamps import SECOND_US
from tracker.db.transactions import read_snapshot
from tracker.ingest.models import Drop
from tracker.operations import job_health
from tracker.operations.usage_metrics import render_usage_metrics
from tracker.runs.models import Step
from tracker.usage.models import UsageDelta

CONTENT_TYPE = CONTENT_TYPE_PLAIN_0_0_4


def render_metrics(project: ProjectState) -> Iterator[bytes]:
    """Query the metrics of `project`, and return them as chunks of the Prometheus text format."""
    with read_snapshot():
        return chain(render_usage_metrics(project), [generate_latest(_ProjectCollector(project))])


@dataclass(frozen=True)
class _ProjectCollector:
    project: ProjectState

    def collect(self) -> Iterator[Metric]:
        for collect_metrics in (_collect_budgets, _collect_ingest, _collect_background_work):
            yield from collect_metrics(self.project)


def _collect_budgets(project: ProjectState) -> Iterator[Metric]:
    label_names = ("budget", "agent", "period", "action", "unit")
    used = _build_gauge(
        "budget_used_ratio", "Spent over limit, in the most used partition of this period.", *label_names
    )
    for budget_status in status.list_most_used_partitions(
        Budget.objects.filter(project_id=project.id).order_by("id"), project.zone
    ):
        budget = budget_status.budget
        labels = [str(budget.id), budget.agent, budget.period, budget.action, budget.unit]
        used.add_metric(labels, budget_status.percent / 100)
    yield used
    holds = Hold.objects.filter(project_id=project.id).aggregate(count=Count("id"), nanos=Sum("cost_nanos", default=0))
    yield _build_unlabeled_gauge("holds", "Calls in flight under a blocking budget.", holds["count"])
    yield _build_unlabeled_gauge("held_usd", "Dollars held for calls in flight.", holds["nanos"] / NANOS_PER_USD)


def _collect_ingest(project: ProjectState) -> Iterator[Metric]:
    latest = Step.objects.filter(project_id=project.id).order_by("-billed_us").values_list("billed_us", flat=True)
    yield _build_unlabeled_gauge(
        "last_step_timestamp_seconds", "When the newest step began.", (latest.first() or 0) / SECOND_US
    )
    dropped = CounterMetricFamily(
        "runtab_sdk_dropped", "Items that SDKs dropped or OTLP rejected.", labels=["what", "reason"]
    )
    drops = Drop.objects.filter(project_id=project.id).values_list("what", "reason").annotate(total=Sum("count"))
    for category, reason, total in drops:
        dropped.add_metric([category, reason], total)
    yield dropped


def _collect_background_work(project: ProjectState) -> Iterator[Metric]:
    lag = _build_gauge("worker_lag_seconds", "How long each background job is overdue.", "task")
    for job, seconds in job_health.get_job_lags_s(job_health.PROCESS_STARTED_US).items():
        lag.add_metric([job], seconds)
    yield lag
    pending_deltas = UsageDelta.objects.filter(project_id=project.id)
    yield _build_unlabeled_gauge("rollups_pending", "Usage deltas not yet merged into rollups.", pending_deltas.count())
    pending_segments = Segment.objects.filter(project_id=project.id, is_built=False)
    yield _build_unlabeled_gauge("segments_pending", "Column store segments not yet built.", pending_segments.count())
    yield _build_unlabeled_gauge(
        "alerts_open",
        "Alerts not acknowledged or resolved.",
        Alert.objects.open().filter(project_id=project.id).count(),
    )
    outbox = Delivery.objects.filter(channel__project_id=project.id)
    deliveries = _build_gauge("deliveries", "Deliveries of alerts to channels.", "status")
    deliveries.add_metric(["pending"], outbox.pending().count())
    deliveries.add_metric(["failed"], outbox.failed().count())
    deliveries.add_metric(["sent"], outbox.filter(message__status="sent").count())
    yield deliveries


def _build_gauge(name: str, description: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"runtab_{name}", description, labels=labels)


def _build_unlabeled_gauge(name: str, description: str, value: float) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"runtab_{name}", description, value)
