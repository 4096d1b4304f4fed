/** `defineTool`: a function with the name, description and schema that a model receives, whose calls are recorded. */

import { admitFreeStep, admitPaidStep, type HoldRequester } from "../budgets/admission.ts";
import { client } from "../client.ts";
import { MAX_COST_USD } from "../generated/constants.ts";
import { isObject } from "../json.ts";
import type { StepData } from "../step-data.ts";
import { beginStep, createStep, endStep, failStep, recordError, serializeContent } from "../tracing/step.ts";
import * as validation from "../validation.ts";
import { CallContext, type CallOptions, type ExecutionContext } from "./execution-context.ts";
import { createValidator, type ToolParameters, type ValidationResult } from "./schema.ts";

const MAX_TIMEOUT_MS = 2 ** 31 - 1;
const DEFINITION_NAMES = ["name", "description", "parameters", "costUsd", "timeoutMs"];

export interface ToolDefinition<Input = unknown> {
  name: string;
  description: string;
  parameters: ToolParameters<Input>;
  /** The price of a call. It is held against budgets first, and charged once the handler starts. */
  costUsd?: number | string;
  /** The call then rejects with `ToolTimeout`, and its signal aborts. A wait for a budget does not count. */
  timeoutMs?: number;
}

export type ToolHandler<Input, Output> = (input: Input, context: ExecutionContext) => Output | PromiseLike<Output>;

export interface Tool<Input = never, Output = unknown> {
  (input: Input, options?: CallOptions): Promise<Output>;
  readonly name: string;
  readonly description: string;
  readonly parameters: ToolParameters;
  /** Checks a model's arguments, and returns the handler's input or the reasons why they are invalid. */
  readonly validate: (value: unknown) => Promise<ValidationResult>;
}

export class ToolTimeout extends Error {
  override readonly name = "ToolTimeout";
}

// oxlint-disable-next-line typescript/no-explicit-any -- a JSON Schema literal gives no type for the handler's input
export function defineTool<Input = any, Output = unknown>(
  definition: ToolDefinition<Input>,
  handler: ToolHandler<Input, Output>,
): Tool<Input, Output> {
  validation.rejectUnknownOptions("defineTool", definition, DEFINITION_NAMES);
  const { name, description, parameters } = definition;
  if (typeof name !== "string") throw validation.buildTypeError("name", "a string", name);
  if (typeof description !== "string") throw validation.buildTypeError("description", "a string", description);
  if (typeof handler !== "function") throw validation.buildTypeError("handler", "a function", handler);
  const stepName = validation.normalizeName(name);
  const costNanos = validation.parseUsd("costUsd", definition.costUsd, MAX_COST_USD);
  const timeoutMs = validation.parseCount("timeoutMs", definition.timeoutMs, 1, MAX_TIMEOUT_MS);
  const validate = createValidator(parameters);

  async function callTool(input: Input, options?: CallOptions): Promise<Output> {
    const step = createStep("tool", stepName);
    step.input = serializeContent(input);
    const timeoutController = timeoutMs ? new AbortController() : undefined;
    const context = new CallContext(step, input, options, timeoutController?.signal);
    try {
      if (costNanos) {
        await admitPaidTool(step, costNanos, options?.abortSignal);
      } else {
        if (client.tracker?.poller.checkStale()) await client.tracker.poller.refresh();
        admitFreeStep(step.scope);
      }
      beginStep(step);
      const result = client.currentStep.run(step, handler, input, context);
      const output = await (timeoutController ? rejectAfterTimeout(result, timeoutController) : result);
      step.output = serializeContent(output);
      const failureMessage = findFailureMessage(output);
      if (failureMessage) failStep(step, "FlaggedResult", failureMessage);
      return output;
    } catch (error) {
      recordError(step, error);
      throw error;
    } finally {
      if (step.errorType) context.releaseKey();
      endStep(step);
    }
  }

  async function rejectAfterTimeout(result: Output | PromiseLike<Output>, controller: AbortController) {
    const timeout = Promise.withResolvers<never>();
    const timer = setTimeout(() => {
      const error = new ToolTimeout(`${name} did not finish in ${timeoutMs} ms.`);
      timeout.reject(error);
      controller.abort(error);
    }, timeoutMs);
    try {
      return await Promise.race([result, timeout.promise]);
    } finally {
      clearTimeout(timer);
    }
  }

  Object.defineProperty(callTool, "name", { value: name });
  return Object.assign(callTool, { description, parameters, validate });
}

/** Returns the message of a result that reports a failure: it has an `error`, or MCP's `isError` flag. */
export function findFailureMessage(result: unknown): string | undefined {
  if (!isObject(result)) return undefined;
  // Own data properties only, so that no getter runs.
  const error: unknown = "error" in result && Object.getOwnPropertyDescriptor(result, "error")?.value;
  const message = isObject(error) ? error.message : error;
  if (typeof message === "string" && message) return message;
  const isFlagged = "isError" in result && Object.getOwnPropertyDescriptor(result, "isError")?.value === true;
  return isFlagged || error === true ? "The result is flagged as an error." : undefined;
}

async function admitPaidTool(step: StepData, costNanos: number, signal: AbortSignal | undefined): Promise<void> {
  const call = { cost_usd: validation.formatUsd(costNanos) };
  const requestHold: HoldRequester = ({ transport }, hold, options) =>
    transport.request("/holds", { ...options, json: JSON.stringify({ ...hold, call }) });
  await admitPaidStep(step, requestHold, { signal, costNanos });
  step.fields = { call };
}
