/** `run`: the function whose steps make up a run. */

import { client } from "../client.ts";
import { findBudgetExceeded } from "../errors.ts";
import { MAX_COST_USD } from "../generated/constants.ts";
import type { SharedLimit } from "../generated/protocol.ts";
import { generateId, Scope, StepData } from "../step-data.ts";
import * as validation from "../validation.ts";
import { importContext, parseTraceparent, publishContext } from "./propagation.ts";
import { beginStep, endStep, recordError, serializeContent } from "./step.ts";

const MAX_BUDGET_USD = 1_000_000; // so that its nanodollars are a safe integer

export interface RunOptions {
  /** The end user. A sub-agent inherits it. */
  user?: string | number;
  conversation?: string | number;
  /** A sub-agent inherits the tags whose keys it does not set. */
  tags?: validation.Tags;
  /** Limits in code, which also cover sub-agents. */
  budgetUsd?: number | string;
  budgetTokens?: number;
  maxSteps?: number;
  /** Continues a run that began in another process. */
  traceparent?: string | null;
  /** Recorded as the run's input. */
  input?: unknown;
}

const OPTION_NAMES = [
  "user",
  "conversation",
  "tags",
  "budgetUsd",
  "budgetTokens",
  "maxSteps",
  "traceparent",
  "input",
] satisfies (keyof RunOptions)[];

/** Gives the code inside a run its id and its signal. */
export class RunHandle {
  readonly #step: StepData;

  constructor(step: StepData) {
    this.#step = step;
  }

  /** The run's W3C trace id. */
  get id(): string {
    return this.#step.scope.traceId;
  }

  /** Aborts, with a `BudgetExceeded` as its reason, when the run is stopped or its agent is suspended. */
  get signal(): AbortSignal {
    return client.getStopSignal(this.#step.scope);
  }

  /** Returns the value to pass as `traceparent` to `run` in another process, to continue the run there. */
  getTraceparent(): Promise<string> {
    this.#step.fields = { ...this.#step.fields, has_handoff: true };
    return publishContext(this.#step);
  }
}

type RunFunction<Result> = (run: RunHandle) => Result | PromiseLike<Result>;

/**
 * Records `fn` as a run of the agent `name`, and returns its result. Inside another run, it is a sub-agent.
 *
 * If `fn` throws an error that wraps a `BudgetExceeded`, the `BudgetExceeded` is thrown in its place.
 */
export function run<Result>(name: string, options: RunOptions, fn: RunFunction<Result>): Promise<Result>;
export function run<Result>(name: string, fn: RunFunction<Result>): Promise<Result>;
export async function run<Result>(
  name: string,
  optionsOrFunction: RunOptions | RunFunction<Result>,
  lastArgument?: RunFunction<Result>,
): Promise<Result> {
  const [options, fn] =
    typeof optionsOrFunction === "function" ? [{}, optionsOrFunction] : [optionsOrFunction ?? {}, lastArgument];
  if (typeof fn !== "function") throw validation.buildTypeError("The last argument of run", "a function", fn);
  const step = createRunStep(validation.parseName("name", name), options);
  if (step.remoteParentId && client.tracker) await importContext(client.tracker, step.scope);
  beginStep(step);
  try {
    const result = await client.currentStep.run(step, fn, new RunHandle(step));
    step.output = serializeContent(result);
    return result;
  } catch (error) {
    recordError(step, error);
    throw findBudgetExceeded(error) ?? error;
  } finally {
    endStep(step);
  }
}

/** Returns the run that the calling code is inside, if there is one. */
export function currentRun(): RunHandle | undefined {
  const step = client.currentStep.getStore();
  return step && new RunHandle(step);
}

function createRunStep(agent: string, options: RunOptions): StepData {
  validation.rejectUnknownOptions("run", options, OPTION_NAMES);
  const currentStep = client.currentStep.getStore();
  const traceparent = parseTraceparent(options.traceparent);
  const remoteParent = traceparent?.traceId === currentStep?.scope.traceId ? undefined : traceparent;
  const parent = remoteParent ? undefined : currentStep;
  const tags = validation.mergeTags(parent?.scope.tags ?? client.config.tags, options.tags);
  const scope = new Scope(agent, tags, parent?.scope, remoteParent?.traceId);
  scope.user = validation.parseLabel("user", options.user) ?? scope.user;
  const pending = remoteParent ? { parent: remoteParent, runTags: new Map() } : parent?.scope.pendingContext;
  scope.pendingContext = pending && { ...pending, runTags: validation.mergeTags(pending.runTags, options.tags) };

  const budgetNanos = validation.parseUsd("budgetUsd", options.budgetUsd, MAX_BUDGET_USD);
  addLimit(scope, "usd", budgetNanos);
  addLimit(scope, "tokens", validation.parseCount("budgetTokens", options.budgetTokens));
  const maxSteps = validation.parseCount("maxSteps", options.maxSteps);
  if (maxSteps !== undefined) scope.stepLimits = [...scope.stepLimits, { agent, maxSteps, stepCount: 0 }];

  const step = new StepData("agent", agent, scope, parent);
  step.remoteParentId = remoteParent?.spanId;
  step.input = serializeContent(options.input);
  step.fields = { conversation: validation.parseLabel("conversation", options.conversation) };
  if (traceparent) step.fields.is_continuation = true;
  if (budgetNanos && budgetNanos <= MAX_COST_USD * validation.NANOS_PER_USD) {
    step.fields.limit_usd = validation.formatUsd(budgetNanos);
  }
  return step;
}

function addLimit(scope: Scope, unit: SharedLimit["unit"], amount: number | undefined): void {
  if (amount === undefined) return;
  scope.limits = [...scope.limits, { id: generateId(16), agent: scope.agent, unit, amount, spent: 0 }];
}
