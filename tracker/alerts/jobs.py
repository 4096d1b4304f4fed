"""The periodic jobs of alerts. When idle, `evaluate_changes` and `dispatch_deliveries` each run one lock-free query."""

from tracker.accounts.models import Project
from tracker.accounts.project_lock import get_project_state, lock_project
from tracker.alerts import delivery, outbox, resolution
from tracker.alerts.evaluation import commit_evaluation, evaluate_project, find_projects_to_evaluate
from tracker.alerts.models import RuleSettings
from tracker.alerts.rules import run_rules
from tracker.alerts.rules.base import Trigger
from tracker.alerts.rules.context import RuleContext
from tracker.common.timestamps import now_us


def evaluate_changes() -> bool:
    """Raise alerts for changed runs, counters and approvals. Return whether more changes are pending."""
    has_more = False
    for project_id in find_projects_to_evaluate():
        result = evaluate_project(project_id)
        commit_evaluation(result)
        has_more |= result.has_more
    return has_more


def evaluate_trends() -> None:
    """Run the trend rules for every project, and resolve their alerts."""
    for project in Project.objects.all():
        context = RuleContext(
            project=get_project_state(project), settings=RuleSettings.get_for_project(project.id), now_us=now_us()
        )
        if new_alerts := outbox.filter_new_alerts(project.id, run_rules(Trigger.TREND, context)):
            with lock_project(project.id) as locked_project:
                outbox.save_alerts(locked_project, new_alerts)
    while resolution.resolve_alerts(Trigger.TREND):
        pass


def resolve_alerts() -> bool:
    """Resolve the alerts of change-triggered rules whose cause has ended. Return whether more may have ended."""
    return resolution.resolve_alerts(Trigger.CHANGE)


def dispatch_deliveries() -> None:
    delivery.start_delivery_threads()
