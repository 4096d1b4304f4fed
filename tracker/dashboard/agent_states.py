"""The states of agents that lists show as badges."""

from typing import NamedTuple

from tracker.budgets.approvals import list_pending_approvals
from tracker.runs.models import Agent


class AgentStates(NamedTuple):
    suspended: set[str]
    paused: set[str]  # they have a call that waits for an approval


def load_agent_states(project_id: int) -> AgentStates:
    return AgentStates(
        suspended=set(Agent.objects.filter(project_id=project_id, suspended=True).values_list("name", flat=True)),
        paused={approval.call_agent for approval in list_pending_approvals(project_id)},
    )
