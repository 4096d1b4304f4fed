/** Admits a step: checks for a stop and for `maxSteps`, and for a paid step acquires its hold from the tracker. */

import { client, type Tracker } from "../client.ts";
import { BudgetExceeded, buildHoldError, buildOutageError } from "../errors.ts";
import { MAX_ANCESTORS } from "../generated/constants.ts";
import type { HoldRequest, HoldResponse } from "../generated/protocol.ts";
import type { Scope, StepData } from "../step-data.ts";
import { importContext } from "../tracing/propagation.ts";
import { isTransientStatus, type TrackerResponse } from "../transport.ts";
import { findBudgets, findStopError } from "./policy.ts";
import { admitUntrackedCall } from "./untracked.ts";

const REQUEST_TIMEOUT_MS = 10_000;
const OPTIONAL_REQUEST_TIMEOUT_MS = 2000; // for a call that proceeds even if the request fails
const MAX_POLICY_WAIT_MS = 10_000; // from the first failed poll, for a tracker that is starting
// The tracker times a pause out.
const TIMEOUT_MS_BY_CAUSE = { wait: 300_000, outage: 60_000, paused: Infinity };
const MAX_RETRY_DELAY_MS_BY_CAUSE = { wait: 300, outage: 500, paused: 1000 };
const MIN_RETRY_DELAY_MS = 40;
const RETRY_DELAY_MS_PER_WAITER = 20; // bounds the rate of a process's requests, however many calls wait
const MAX_RETRY_DELAY_MS = 1500; // the tracker forgets a waiter after 2 s

/** Sends one hold request. The caller fills in its `call`. */
export type HoldRequester = (
  tracker: Tracker,
  hold: HoldRequest,
  options: { timeoutMs: number; keepsAlive: true },
) => Promise<TrackerResponse<HoldResponse>>;

/** The hold should be requested again later. `error` is thrown if the delay lasts too long. */
interface Delay {
  cause: keyof typeof TIMEOUT_MS_BY_CAUSE;
  error: BudgetExceeded;
}

/** Counts a step against `maxSteps`. Throws BudgetExceeded if it may not begin. */
export function admitFreeStep(scope: Scope): void {
  throwIfStopped(scope);
  for (const { agent, maxSteps, stepCount } of scope.stepLimits) {
    if (stepCount < maxSteps) continue;
    const budget = `${maxSteps} steps (maxSteps) for ${agent}`;
    const details = { budget, unit: "steps", limit: maxSteps, spent: stepCount, needed: 1 };
    throw new BudgetExceeded(`The budget of ${budget} cannot cover this call: all of its steps are spent.`, details);
  }
  for (const limit of scope.stepLimits) limit.stepCount++;
}

/** Resolves when a paid step may begin. Rejects with BudgetExceeded, or with the reason of `signal`. */
export async function admitPaidStep(
  step: StepData,
  requestHold: HoldRequester,
  { signal, costNanos }: { signal?: AbortSignal; costNanos?: number },
): Promise<void> {
  admitFreeStep(step.scope);
  const admission = new Admission(step, requestHold);
  try {
    if (client.tracker) await admission.acquire(client.tracker, signal);
    else admitUntrackedCall(step.scope, costNanos);
    step.isPaid = true;
  } catch (error) {
    for (const limit of step.scope.stepLimits) limit.stepCount--;
    throw error;
  } finally {
    if (admission.mayHaveHold) client.tracker?.holds.renewUntilAcknowledged(step);
  }
}

class Admission {
  /** It was granted, or a request for it had no response. */
  mayHaveHold = false;
  readonly #step: StepData;
  readonly #requestHold: HoldRequester;
  readonly #createdAtMs = performance.now();
  #approvalId: number | undefined;

  constructor(step: StepData, requestHold: HoldRequester) {
    this.#step = step;
    this.#requestHold = requestHold;
  }

  async acquire(tracker: Tracker, signal: AbortSignal | undefined): Promise<void> {
    let previousCause: Delay["cause"] | undefined;
    let delayedSinceMs = 0;
    for (let retryCount = 0; ; retryCount++) {
      if (tracker.poller.checkStale()) await tracker.poller.refresh();
      throwIfStopped(this.#step.scope);
      const delay = checkPolicyKnown(tracker) ?? (await this.#tryAcquire(tracker));
      signal?.throwIfAborted();
      if (!delay) return;
      if (delay.cause !== previousCause) delayedSinceMs = performance.now();
      if (delay.cause === "wait") delayedSinceMs = Math.max(delayedSinceMs, tracker.holds.settledAtMs);
      if (performance.now() - delayedSinceMs > TIMEOUT_MS_BY_CAUSE[delay.cause]) throw delay.error;
      previousCause = delay.cause;
      const delayMs = computeRetryDelayMs(delay.cause, retryCount, tracker.holds.waiterCount);
      await tracker.holds.waitForSettlement(delay.cause === "wait" ? this.#createdAtMs : Infinity, delayMs);
      signal?.throwIfAborted();
    }
  }

  async #tryAcquire(tracker: Tracker): Promise<Delay | undefined> {
    const { scope, kind } = this.#step;
    if (scope.pendingContext && !(await importContext(tracker, scope))) {
      return { cause: "outage", error: buildOutageError("the tracker has not returned the continued run's limits") };
    }
    const budgets = findBudgets(tracker.poller.policy, scope, kind === "model");
    if (!budgets.length && !scope.limits.length) return undefined;
    const isRequired =
      budgets.some((budget) => budget.on_outage === "stop") ||
      (scope.limits.length > 0 && client.config.onOutage === "stop");
    if (!isRequired && tracker.poller.failure) return undefined;

    const timeoutMs = isRequired ? REQUEST_TIMEOUT_MS : OPTIONAL_REQUEST_TIMEOUT_MS;
    const response = await this.#requestHold(tracker, this.#buildRequest(), { timeoutMs, keepsAlive: true });
    const hold = response.body;
    if (!hold?.status) {
      const isTransient = isTransientStatus(response.status);
      this.mayHaveHold ||= isTransient;
      if (!isRequired) return undefined;
      const message = `A budget covers this call, and the hold request to the tracker failed: ${response.description}`;
      const error = new BudgetExceeded(message, { reason: "outage" });
      if (isTransient) return { cause: "outage", error };
      throw error;
    }
    if (hold.status === "granted") {
      this.mayHaveHold = true;
      return undefined;
    }
    this.#approvalId = hold.approval_id ?? this.#approvalId;
    if (hold.status === "refused") throw buildHoldError(hold);
    return { cause: hold.status, error: buildHoldError(hold) };
  }

  #buildRequest(): HoldRequest {
    const step = this.#step;
    const scope = step.scope;
    const ancestors = listAncestorsWithHolds(step);
    return {
      trace_id: scope.traceId,
      id: step.id,
      parent_id: step.parent?.id,
      kind: step.kind === "tool" ? "tool" : "model",
      name: step.name,
      agent: scope.agent,
      user: scope.user,
      tags: [...scope.tags.values()],
      call: {},
      enclosing_agents: scope.enclosingAgents,
      limits: scope.limits,
      run_agent: scope.root.agent,
      run_user: scope.root.user,
      joined: scope.isJoined,
      ancestors,
      // The oldest waiter may be waiting for an ancestor's hold, which cannot end until this call has.
      waited_s: ancestors.length ? null : (performance.now() - this.#createdAtMs) / 1000,
      approval_id: this.#approvalId,
    };
  }
}

function throwIfStopped(scope: Scope): void {
  const error = findStopError(client.tracker?.poller.policy, scope);
  if (error) throw error;
}

/** Returns undefined if the cached policy may admit a paid call. Otherwise delays it, or throws BudgetExceeded. */
function checkPolicyKnown({ poller }: Tracker): Delay | undefined {
  if (client.config.onOutage === "continue") return undefined;
  const failure = poller.failure;
  const isKeyRejected = failure?.status === 401 || failure?.status === 403;
  if (!failure || (poller.policy && !isKeyRejected)) return undefined;
  const tracker = `the tracker at ${client.config.url}`;
  if (isKeyRejected) throw buildOutageError(`${tracker} rejected RUNTAB_API_KEY with HTTP ${failure.status}`);
  const error = buildOutageError(`the request for the policy of ${tracker} failed: ${failure.description}`);
  if (!isTransientStatus(failure.status) || performance.now() > failure.sinceMs + MAX_POLICY_WAIT_MS) throw error;
  return { cause: "outage", error };
}

/** Returns the ids of the running paid steps around `step`, and of the remote step that its run continues. */
function listAncestorsWithHolds(step: StepData): string[] {
  const ids = [];
  for (let ancestor = step.parent; ancestor; ancestor = ancestor.parent) {
    if (ancestor.isPaid && !ancestor.endUs) ids.push(ancestor.id);
    if (ancestor.remoteParentId) ids.push(ancestor.remoteParentId);
  }
  return ids.slice(0, MAX_ANCESTORS);
}

function computeRetryDelayMs(cause: Delay["cause"], retryCount: number, waiterCount: number): number {
  const backoffMs = Math.min(MIN_RETRY_DELAY_MS * 2 ** retryCount, MAX_RETRY_DELAY_MS_BY_CAUSE[cause]);
  const delayMs = Math.min(Math.max(backoffMs, waiterCount * RETRY_DELAY_MS_PER_WAITER), MAX_RETRY_DELAY_MS);
  return delayMs * (0.5 + Math.random() / 2);
}
