/** The only error that the SDK throws from a recorded call, and the functions that build it. */

import type { HoldResponse } from "./generated/protocol.ts";

const MAX_CAUSE_DEPTH = 8; // a chain of causes can be cyclic
const CONTINUE_ADVICE = "To make paid calls regardless, set RUNTAB_ON_OUTAGE=continue.";
// The tracker's messages name the options as the Python SDK spells them.
const PYTHON_OPTION = /\b(?:budget_usd|budget_tokens|max_steps|hold_output_tokens)\b/g;

type BudgetDetails = Partial<
  Pick<BudgetExceeded, "reason" | "budget" | "budgetId" | "unit" | "limit" | "spent" | "needed" | "resetsAt">
>;

/** Thrown in place of a call that would exceed a budget, or whose run was stopped. */
export class BudgetExceeded extends Error {
  override readonly name = "BudgetExceeded";
  /** `limit`, `denied`, `timeout`, `busy`, `unpriced`, `outage`, `stopped`, `suspended`, `loop` or `rejected`. */
  readonly reason: string = "limit";
  /** The description of the budget. */
  declare readonly budget?: string;
  declare readonly budgetId?: number;
  /** The unit of `limit`, `spent` and `needed`. An amount in `usd` is a decimal string. */
  declare readonly unit?: string;
  declare readonly limit?: string | number;
  declare readonly spent?: string | number;
  declare readonly needed?: string | number;
  declare readonly resetsAt?: Date;

  constructor(message: string, details: BudgetDetails = {}) {
    super(message);
    Object.assign(this, Object.fromEntries(Object.entries(details).filter(([, value]) => value !== undefined)));
  }
}

/** Returns the `BudgetExceeded` that `error` is, or that a library wrapped in it. */
export function findBudgetExceeded(error: unknown): BudgetExceeded | undefined {
  let candidates = [error];
  for (let depth = 0; depth < MAX_CAUSE_DEPTH && candidates.length; depth++) {
    const found = candidates.find((candidate) => candidate instanceof BudgetExceeded);
    if (found) return found;
    candidates = candidates
      .filter(Error.isError)
      .flatMap((wrapper) => [wrapper.cause, "errors" in wrapper ? wrapper.errors : undefined].flat());
  }
  return undefined;
}

export function buildHoldError(response: HoldResponse, message = response.message ?? ""): BudgetExceeded {
  if (response.reason === "unpriced") message = rewordUnpricedAdvice(message);
  return new BudgetExceeded(convertOptionNames(message), {
    reason: response.reason,
    budget: response.budget && convertOptionNames(response.budget),
    budgetId: response.budget_id,
    unit: response.unit,
    limit: response.limit,
    spent: response.spent,
    needed: response.needed,
    resetsAt: response.resets_at ? new Date(response.resets_at) : undefined,
  });
}

/** Returns the error for a call that cannot be checked against its budgets, because of `cause`. */
export function buildOutageError(cause: string): BudgetExceeded {
  const message = `runtab cannot check this call against its budgets, because ${cause}. ${CONTINUE_ADVICE}`;
  return new BudgetExceeded(message, { reason: "outage" });
}

/** Returns the type and message of a thrown value. */
export function describeError(error: unknown): { type: string; message: string } {
  try {
    if (!Error.isError(error)) return { type: "Error", message: String(error) };
    return { type: String(error.name === "Error" ? error.constructor.name : error.name), message: `${error.message}` };
  } catch {
    return { type: "Error", message: "" };
  }
}

function convertOptionNames(text: string): string {
  return text.replace(PYTHON_OPTION, (name) => name.replace(/_(.)/g, (_, letter: string) => letter.toUpperCase()));
}

/** This SDK has no `model_call`, which the tracker's advice names. */
function rewordUnpricedAdvice(message: string): string {
  return message
    .replace(/inside runtab\.model_call.*/, "inside a tool that has a costUsd.")
    .replace(" pass max_cost_usd to model_call,", "");
}
