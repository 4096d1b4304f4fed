/** Enforces limits in code while no tracker is attached. Only a tool's `costUsd` is known then. */

import { client } from "../client.ts";
import { BudgetExceeded, buildOutageError } from "../errors.ts";
import type { Scope } from "../step-data.ts";
import { formatUsd } from "../validation.ts";

/** Charges `costNanos` to the limits of `scope`, or throws BudgetExceeded. A model call has no `costNanos`. */
export function admitUntrackedCall(scope: Scope, costNanos: number | undefined): void {
  const { onOutage, isUrlInvalid } = client.config;
  if (onOutage === "stop" && isUrlInvalid) throw buildOutageError("RUNTAB_URL is not a valid URL");
  if (costNanos !== undefined) return chargeLimits(scope, costNanos);
  // `onOutage` does not apply: with no tracker, the limit would be ignored for every call of the process.
  if (scope.limits.length) {
    const message =
      "budgetUsd and budgetTokens need a tracker to limit a model call. Set RUNTAB_URL and RUNTAB_API_KEY, and call init().";
    throw new BudgetExceeded(message, { reason: "outage" });
  }
}

function chargeLimits(scope: Scope, costNanos: number): void {
  const limits = scope.limits.filter(({ unit }) => unit === "usd");
  const exceeded = limits.find(({ amount, spent }) => spent + costNanos > amount);
  if (exceeded) {
    const [limit, spent, needed] = [exceeded.amount, exceeded.spent, costNanos].map(formatUsd);
    const budget = `$${limit} (budgetUsd) for ${exceeded.agent}`;
    const message = `The budget of ${budget} cannot cover this call: $${spent} is spent, and it needs $${needed}.`;
    throw new BudgetExceeded(message, { budget, unit: "usd", limit, spent, needed });
  }
  for (const limit of limits) limit.spent += costNanos;
}
