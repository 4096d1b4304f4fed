/** Begins and ends steps. */

import { client } from "../client.ts";
import { describeError, findBudgetExceeded } from "../errors.ts";
import type { Step } from "../generated/protocol.ts";
import { logInternalError } from "../internal-errors.ts";
import { serializeValue } from "../masking/serialization.ts";
import { Scope, StepData } from "../step-data.ts";
import { getTimeUs } from "../timers.ts";

/** Returns a step below the current one. Outside any run, it is a run of the default agent. */
export function createStep(kind: Step["kind"], name: string): StepData {
  const parent = client.currentStep.getStore();
  return new StepData(kind, name, parent?.scope ?? new Scope(client.config.defaultAgent, client.config.tags), parent);
}

export function beginStep(step: StepData): void {
  step.startUs = getTimeUs();
  client.openSteps.add(step);
}

/** Ends `step` and queues it, unless it has ended. */
export function endStep(step: StepData): void {
  if (step.endUs) return;
  step.endUs = Math.max(getTimeUs(), step.startUs);
  step.startUs ||= step.endUs;
  if (step.status === "running") step.status = "ok";
  client.openSteps.delete(step);
  try {
    client.tracker?.exporter.addStep(step);
  } catch (error) {
    logInternalError(error);
  }
}

export function failStep(step: StepData, type: string, message: string, status: StepData["status"] = "error"): void {
  step.status = status;
  step.errorType = type;
  step.errorMessage = message;
}

/** Sets the status of `step` from a thrown value. */
export function recordError(step: StepData, error: unknown): void {
  const budgetError = findBudgetExceeded(error);
  const { type, message } = describeError(budgetError ?? error);
  failStep(step, type, message, budgetError ? "stopped" : type.endsWith("AbortError") ? "cancelled" : "error");
}

/** Returns `value` as JSON for a step's `input` or `output`, or "" if no tracker is attached. */
export function serializeContent(value: unknown): string {
  return client.tracker ? serializeValue(value) : "";
}
