/** `collectTools`: a set of tools with valid, unique names, their definitions for a provider, and dispatch. */

import { admitFreeStep } from "../budgets/admission.ts";
import { describeError, findBudgetExceeded } from "../errors.ts";
import { VALID_TOOL_NAME } from "../generated/constants.ts";
import { parseJson, type JsonObject } from "../json.ts";
import { maskAndTruncate, serializeValue } from "../masking/serialization.ts";
import { createStep, endStep, failStep, serializeContent } from "../tracing/step.ts";
import { buildTypeError } from "../validation.ts";
import { findFailureMessage, type Tool } from "./define-tool.ts";
import type { CallOptions } from "./execution-context.ts";

// Calls to unknown tools are all recorded under this name, which bounds the number of tool names in the tracker.
const UNKNOWN_TOOL_NAME = "(unknown)";
const MAX_ERROR_LENGTH = 2000;

export interface ToolOutcome {
  isError: boolean;
  /** The result or the error, as the text to send to the model. */
  text: string;
  /** What the handler returned, if it did. */
  value?: unknown;
  /** `UnknownTool`, `InvalidJSON`, `InvalidArguments`, `ToolTimeout`, `FlaggedResult`, or a thrown error's name. */
  errorType?: string;
}

export class Toolbox {
  readonly #tools = new Map<string, Tool>();

  constructor(tools: Iterable<Tool>) {
    for (const tool of tools) {
      if (typeof tool !== "function" || !tool.validate) throw buildTypeError("A tool", "made by defineTool", tool);
      if (!VALID_TOOL_NAME.test(tool.name)) {
        const expected = "up to 64 ASCII letters, digits, _ and -, starting with a letter or _";
        throw buildTypeError("A tool's name", expected, tool.name);
      }
      if (this.#tools.has(tool.name)) throw new TypeError(`Duplicate tool name: two tools are named "${tool.name}".`);
      this.#tools.set(tool.name, tool);
    }
  }

  get size(): number {
    return this.#tools.size;
  }

  get(name: string): Tool | undefined {
    return this.#tools.get(name);
  }

  [Symbol.iterator](): Iterator<Tool> {
    return this.#tools.values();
  }

  /** Returns the `tools` of a Chat Completions request. */
  toOpenAIChat() {
    return [...this].map(({ name, description, parameters }) => ({
      type: "function" as const,
      function: { name, description, parameters: parameters as JsonObject },
    }));
  }

  /** Returns the `tools` of a Responses request. */
  toOpenAIResponses() {
    return this.toOpenAIChat().map((tool) => ({ type: tool.type, ...tool.function, strict: false }));
  }

  /** Returns the `tools` of an Anthropic Messages request. */
  toAnthropic() {
    return [...this].map(({ name, description, parameters }) => ({
      name,
      description,
      input_schema: { ...(parameters as JsonObject), type: "object" as const },
    }));
  }

  /**
   * Validates a model's arguments, which are an object or its JSON, and calls the tool `name`.
   *
   * A failure is returned as an outcome for the model to read. Only `BudgetExceeded`, and the reason of an aborted
   * `options.abortSignal`, are thrown.
   */
  async call(name: string, rawArguments: unknown = {}, options?: CallOptions): Promise<ToolOutcome> {
    const tool = this.#tools.get(name);
    if (!tool) {
      const message = `There is no tool named "${name}". The tools are: ${[...this.#tools.keys()].join(", ")}.`;
      return recordInvalidCall(UNKNOWN_TOOL_NAME, rawArguments, "UnknownTool", message);
    }
    const input = typeof rawArguments === "string" ? parseJson(rawArguments.trim() || "{}") : rawArguments;
    if (input === undefined) return recordInvalidCall(name, rawArguments, "InvalidJSON", "The arguments are not JSON.");
    const result = await tool.validate(input).catch((error: unknown) => ({ issues: [describeError(error).message] }));
    if (result.issues) return recordInvalidCall(name, input, "InvalidArguments", result.issues.join("; "));
    try {
      const value = await tool(result.value as never, options);
      const isError = findFailureMessage(value) !== undefined;
      return { isError, text: formatResult(value), value, ...(isError && { errorType: "FlaggedResult" }) };
    } catch (error) {
      const budgetError = findBudgetExceeded(error);
      if (budgetError) throw budgetError;
      options?.abortSignal?.throwIfAborted();
      const { type, message } = describeError(error);
      return buildFailure(type, message);
    }
  }
}

/** Collects tools, and arrays or toolboxes of them. Throws a TypeError for a duplicate or invalid name. */
export function collectTools(...tools: (Tool | Iterable<Tool>)[]): Toolbox {
  return new Toolbox(tools.flatMap((item) => (isIterable(item) ? [...item] : [item])));
}

function isIterable(item: Tool | Iterable<Tool>): item is Iterable<Tool> {
  return typeof item === "object" && item !== null && Symbol.iterator in item;
}

function recordInvalidCall(name: string, input: unknown, errorType: string, message: string): ToolOutcome {
  const step = createStep("tool", name);
  admitFreeStep(step.scope);
  step.input = serializeContent(input);
  failStep(step, errorType, message);
  endStep(step);
  return buildFailure(errorType, message);
}

/** The message is masked, because an error can quote a connection string that the model must not read. */
function buildFailure(errorType: string, message: string): ToolOutcome {
  return { isError: true, text: `${errorType}: ${maskAndTruncate(message, MAX_ERROR_LENGTH)}`, errorType };
}

function formatResult(value: unknown): string {
  try {
    return typeof value === "string" ? value : (JSON.stringify(value) ?? "null");
  } catch {
    return serializeValue(value);
  }
}
