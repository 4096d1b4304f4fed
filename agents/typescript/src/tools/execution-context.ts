/** `ExecutionContext`: what a tool's handler is told about its call. */

import { hash } from "node:crypto";

import { client } from "../client.ts";
import { isObject, type JsonObject } from "../json.ts";
import { serializeValue } from "../masking/serialization.ts";
import type { StepData } from "../step-data.ts";

export interface ExecutionContext {
  readonly agentName: string;
  readonly runId: string;
  readonly user: string | undefined;
  /** The number of tool calls that the run started in this process before this one. */
  readonly stepIndex: number;
  /** "tracked" if a tracker is attached. */
  readonly mode: "local" | "tracked";
  /** Aborts when the run is stopped, the call times out, or the caller's `abortSignal` aborts. */
  readonly signal: AbortSignal;
  /** Equal when a call of this run is retried after a failure, and different for any other call. */
  readonly idempotencyKey: string;
}

/** These have the names of the options that the Vercel AI SDK passes to a tool's `execute`. */
export interface CallOptions {
  /** The provider's id of the call. */
  toolCallId?: string;
  abortSignal?: AbortSignal;
}

/** Computes the signal and the key when they are first read, because most handlers use neither. */
export class CallContext implements ExecutionContext {
  readonly agentName: string;
  readonly runId: string;
  readonly user: string | undefined;
  readonly stepIndex: number;
  readonly mode = client.tracker ? "tracked" : "local";
  readonly #step: StepData;
  readonly #input: unknown;
  readonly #options: CallOptions | undefined;
  readonly #timeoutSignal: AbortSignal | undefined;
  #signal: AbortSignal | undefined;
  #key: string | undefined;

  constructor(step: StepData, input: unknown, options: CallOptions | undefined, timeoutSignal?: AbortSignal) {
    this.agentName = step.scope.agent;
    this.runId = step.scope.traceId;
    this.user = step.scope.user;
    this.stepIndex = step.scope.root.toolCallCount++;
    this.#step = step;
    this.#input = input;
    this.#options = options;
    this.#timeoutSignal = timeoutSignal;
  }

  get signal(): AbortSignal {
    const signals = [client.getStopSignal(this.#step.scope), this.#options?.abortSignal, this.#timeoutSignal];
    this.#signal ??= AbortSignal.any(signals.filter((signal) => signal !== undefined));
    return this.#signal;
  }

  get idempotencyKey(): string {
    this.#key ??= this.#reserveKey();
    return this.#key;
  }

  /** Gives the key to the next equal call, which is the retry of this failed one. */
  releaseKey(): void {
    if (this.#key) this.#step.scope.root.reservedKeys?.delete(this.#key);
  }

  /** Equal calls that have no id get distinct keys, by the order in which they are made. */
  #reserveKey(): string {
    const callId = this.#options?.toolCallId;
    const identity = JSON.stringify([this.runId, this.#step.name, callId, serializeCanonically(this.#input)]);
    let key = hash("sha256", identity).slice(0, 32);
    if (callId) return key;
    const reservedKeys = (this.#step.scope.root.reservedKeys ??= new Set());
    while (reservedKeys.has(key)) key = hash("sha256", key).slice(0, 32);
    reservedKeys.add(key);
    return key;
  }
}

/** Sorts the keys of objects, whose order can differ between equal values. */
function serializeCanonically(value: unknown): string {
  try {
    return JSON.stringify(value, (_, item: unknown) => (isObject(item) ? sortKeys(item) : item));
  } catch {
    return serializeValue(value);
  }
}

function sortKeys(object: JsonObject): JsonObject {
  return Object.fromEntries(Object.entries(object).toSorted(([first], [second]) => (first < second ? -1 : 1)));
}
