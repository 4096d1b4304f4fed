/** Reads the tracker's policy: which runs are stopped, and which calls need a hold. */

import { BudgetExceeded } from "../errors.ts";
import { STOP_MESSAGES } from "../generated/constants.ts";
import type { Policy, PolicyBudget } from "../generated/protocol.ts";
import type { Scope } from "../step-data.ts";
import { mergeTags, type TagMap } from "../validation.ts";

/** Returns the error to throw if the run is stopped, or its agent or an enclosing one is suspended. */
export function findStopError(policy: Policy | undefined, scope: Scope): BudgetExceeded | undefined {
  const reason = policy?.stopped_runs[scope.traceId];
  if (reason) return new BudgetExceeded(STOP_MESSAGES[reason], { reason });
  if (!policy?.suspended_agents.length) return undefined;
  const agent = (policy.bound_agent ? [policy.bound_agent] : [scope.agent, ...scope.enclosingAgents]).find((name) =>
    policy.suspended_agents.includes(name),
  );
  if (agent === undefined) return undefined;
  return new BudgetExceeded(
    STOP_MESSAGES.suspended.replace("{agent}", () => agent),
    { reason: "suspended" },
  );
}

/** Returns the blocking budgets that may cover a call in `scope`. The tracker decides which of them do. */
export function findBudgets(policy: Policy | undefined, scope: Scope, usesTokens: boolean): PolicyBudget[] {
  if (!policy?.budgets.length) return [];
  const tags = mergeTags(scope.tags, policy.bound_tags);
  return policy.budgets.filter((budget) => {
    if (!usesTokens && budget.unit !== "usd") return false;
    // Only the tracker knows how a run began in another process.
    if (scope.isJoined && (budget.period === "run" || budget.sub_agents || budget.tag)) return true;
    const owner = budget.period === "run" ? scope.root : scope;
    const agents = budget.sub_agents ? [scope.agent, ...scope.enclosingAgents] : [owner.agent];
    const user = policy.bound_user || (owner.user ?? scope.user);
    return (
      (!budget.user || (budget.user === "*" ? Boolean(user) : budget.user === user)) &&
      matchesTags(budget, tags) &&
      (policy.bound_agent ? [policy.bound_agent] : agents).some((agent) => matchesAgent(budget, agent))
    );
  });
}

function matchesTags({ tag }: PolicyBudget, tags: TagMap): boolean {
  if (!tag) return true;
  const key = tag.slice(0, tag.indexOf(":"));
  return tags.has(key) && [`${key}:*`, tags.get(key)].includes(tag);
}

function matchesAgent(budget: PolicyBudget, agent: string): boolean {
  return budget.matches_prefix ? agent.startsWith(budget.agent.slice(0, -1)) : ["", "*", agent].includes(budget.agent);
}
