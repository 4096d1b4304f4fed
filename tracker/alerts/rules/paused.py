"""Alerts when a `pause` budget blocks a call until a user grants or denies an increase."""

from collections.abc import Iterator, Sequence

from tracker.accounts.project_lock import ProjectState
from tracker.alerts.models import Alert, Occurrence, Severity
from tracker.alerts.rules import messages
from tracker.alerts.rules.base import Rule, Trigger
from tracker.alerts.rules.context import RuleContext, build_dedup_key
from tracker.budgets.models import Approval
from tracker.budgets.partitions import get_approval_partition
from tracker.common import page_urls
from tracker.common.timestamps import to_datetime
from tracker.db import sql
from tracker.runs.models import Run

KIND = "paused"
APPROVAL_BATCH_SIZE = 500

# Pending approvals that have no alert. The concatenation is `build_dedup_key(KIND, approval.id)` in SQL.
FROM_UNREPORTED_APPROVALS_SQL = (
    "FROM budgets_approval a WHERE status = 'pending' AND NOT EXISTS "
    f"(SELECT 1 FROM alerts_alert WHERE project_id = a.project_id AND dedup_key = '{KIND}:' || a.id)"
)


def find_alerts(context: RuleContext) -> Iterator[Alert]:
    project = context.project
    rows = sql.run_query(
        f"SELECT id {FROM_UNREPORTED_APPROVALS_SQL} AND project_id = %s LIMIT {APPROVAL_BATCH_SIZE}", [project.id]
    )
    approval_ids = [approval_id for (approval_id,) in rows]
    if not approval_ids:
        return
    for approval in Approval.objects.filter(id__in=approval_ids).select_related("budget"):
        budget = approval.budget
        deadline = to_datetime(approval.expires_us, project.zone)
        for_user = f" for end user {approval.end_user}" if budget.user else ""
        for_tag = f" under {approval.tag}" if approval.tag else ""
        yield Alert(
            dedup_key=build_dedup_key(KIND, approval.id),
            severity=Severity.CRITICAL,
            agent=approval.call_agent,
            title=f"{approval.call_agent} is paused{for_user}{for_tag} at {budget.format_amount(approval.spent)} "
            f"of a {budget.format_amount(approval.limit)} {messages.describe_budget(budget)}, and needs a decision",
            detail=f"A call to {approval.call_name} needs up to {budget.format_amount(approval.needed)}. "
            f"With no decision by {deadline:%H:%M %Z}, it is stopped. {_describe_top_cost(project, approval)}",
            link=page_urls.build_approval_url(project.id, approval.id),
            facts={
                "approval_id": approval.id,
                "budget_id": budget.id,
                "run_id": approval.call_trace_id,
                "user": approval.end_user,
                **messages.build_amount_facts(
                    budget.unit, spent=approval.spent, limit=approval.limit, needed=approval.needed
                ),
            },
        )


def _describe_top_cost(project: ProjectState, approval: Approval) -> str:
    """Describe the largest cost in the run or budget period that `approval` applies to."""
    if not approval.trace_id:
        partition = get_approval_partition(approval)
        return messages.describe_top_cost_in_partition(project, approval.budget, partition)
    run_ids = Run.objects.filter_by_trace_ids(project.id, approval.trace_id).values_list("id", flat=True)
    return "".join(messages.describe_top_cost_in_runs(dict.fromkeys(run_ids, approval.budget.unit)).values())


def find_resolved(context: RuleContext, occurrences: Sequence[Occurrence]) -> Iterator[Occurrence]:
    """Yield those whose approval is no longer pending."""
    approvals = Approval.objects.filter(id__in=[occurrence.facts["approval_id"] for occurrence in occurrences])
    pending_ids = set(approvals.filter(status=Approval.Status.PENDING).values_list("id", flat=True))
    return (occurrence for occurrence in occurrences if occurrence.facts["approval_id"] not in pending_ids)


RULE = Rule(
    kind=KIND,
    label="Run paused",
    description="A run is paused, and needs a decision",
    trigger=Trigger.CHANGE,
    find_alerts=find_alerts,
    find_resolved=find_resolved,
)
