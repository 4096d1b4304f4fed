"""Attributes each step to the agent and the user that it names or, failing that, that its nearest ancestor names.

Each tag key is inherited in the same way. The other agents that its ancestors name are its enclosing agents.
"""

from operator import attrgetter

from runtab.core.tags import merge_tags
from tracker.ledger.step_row import ORIGIN_INHERITED, ORIGIN_OWN, StepRow
from tracker.ledger.unit_of_work import UnitOfWork
from tracker.runs.enclosing_agents import merge_agents

_get_propagated_fields = attrgetter("agent", "agent_origin", "enclosing_agents", "user", "tags")
_NO_OWN_TAGS = "\n"  # an empty `own_tags` would mean that all of `tags` are its own


def attribute_steps(unit_of_work: UnitOfWork, new_steps: list[StepRow]) -> None:
    """Let `new_steps` inherit from their parents, and propagate their own names to descendants that arrived earlier."""
    unit_of_work.load_steps((step.run_id, step.parent_id) for step in new_steps)
    changed_parents = []
    for step in new_steps:
        parent = unit_of_work.get_parent(step)
        has_inherited = parent and _inherit_names(unit_of_work, step, parent)
        # A new child may have inherited from this step before the step itself inherited.
        if has_inherited or _has_names_to_propagate(step, unit_of_work.dirty_steps[step]):
            changed_parents.append(step)

    # Only spans that are their own ancestors can need more rounds, and two values could circulate among those forever.
    round_count = 0
    while changed_parents and round_count <= 2 * len(unit_of_work.dirty_steps):
        round_count += 1
        unit_of_work.load_children(changed_parents)
        changed_parents = [
            child
            for parent in changed_parents
            for child in unit_of_work.get_children(parent)
            if _inherit_names(unit_of_work, child, parent)
        ]


def _has_names_to_propagate(step: StepRow, stored: StepRow | None) -> bool:
    """Return whether the step has an agent, a user or tags that its stored version has not already propagated."""
    if stored and _get_propagated_fields(stored) == _get_propagated_fields(step):
        return False
    return bool(step.agent_origin or step.user_origin or step.enclosing_agents or step.tags)


def _inherit_names(unit_of_work: UnitOfWork, child: StepRow, parent: StepRow) -> bool:
    """Copy the parent's agent and user to a child that names none itself, and extend its enclosing agents and tags.

    Return whether the child changed.
    """
    inherits_agent = (
        parent.agent_origin
        and child.agent_origin != ORIGIN_OWN
        and (child.agent != parent.agent or not child.agent_origin)
    )
    inherits_user = parent.user_origin and child.user_origin != ORIGIN_OWN and child.user != parent.user
    enclosing_agents = child.enclosing_agents
    if child.agent != parent.agent or enclosing_agents != parent.enclosing_agents:
        enclosing_agents = merge_agents(
            enclosing_agents,
            parent.enclosing_agents,
            parent.agent if parent.agent_origin else "",
            parent.agent if inherits_agent else child.agent,
        )
    tags = child.tags if child.tags == parent.tags else merge_tags(parent.tags, child.own_tags or child.tags)
    if not (inherits_agent or inherits_user or enclosing_agents != child.enclosing_agents or tags != child.tags):
        return False
    unit_of_work.mark_dirty(child)
    if tags != child.tags:
        child.own_tags = child.own_tags or child.tags or _NO_OWN_TAGS
        child.tags = tags
    child.enclosing_agents = enclosing_agents
    if inherits_agent:
        child.agent = parent.agent
        child.agent_origin = ORIGIN_INHERITED
    if inherits_user:
        child.user = parent.user
        child.user_origin = ORIGIN_INHERITED
    return True
