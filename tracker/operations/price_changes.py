"""Changes a project's prices, and records each change in the audit log. `actor` is the name that it records."""

from tracker.accounts.project_lock import LockedProject, lock_project_for_policy_change
from tracker.audit.actions import Action
from tracker.audit.log import record_action
from tracker.prices import services
from tracker.prices.descriptions import describe_price, describe_scope, describe_start
from tracker.prices.models import PriceRule


def set_rule(rule: PriceRule, actor: str) -> None:
    """Save a `rule` from `services.build_rule`, in place of any for the same models and start."""
    with lock_project_for_policy_change(rule.project_id) as project:
        replaced_rule = services.save_rule(project, rule)
        summary = f"set the price of {_describe_rule(project, rule)}"
        if replaced_rule:
            summary += f" (was {describe_price(replaced_rule)})"
        record_action(project.id, actor, Action.PRICE_SET, summary)


def delete_rule(rule: PriceRule, actor: str) -> None:
    with lock_project_for_policy_change(rule.project_id) as project:
        rule.delete()
        services.schedule_repricing(project)
        summary = f"removed the price of {_describe_rule(project, rule)}"
        record_action(project.id, actor, Action.PRICE_REMOVED, summary)


def reprice_history(project_id: int, actor: str) -> None:
    """Schedule a repricing without changing a rule, for example after the catalog has changed."""
    with lock_project_for_policy_change(project_id) as project:
        services.schedule_repricing(project)
        record_action(project.id, actor, Action.HISTORY_REPRICED, "repriced all past calls")


def _describe_rule(project: LockedProject, rule: PriceRule) -> str:
    start = describe_start(rule, project.zone.key)
    return f"{describe_scope(rule)} {f'from {start}' if start else 'for all time'}: {describe_price(rule)}"
