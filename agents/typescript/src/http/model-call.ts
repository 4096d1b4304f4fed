/** One attempt at a model call: turns its request into a hold, and its response into a step. */

import { hash } from "node:crypto";

import { admitPaidStep, type HoldRequester } from "../budgets/admission.ts";
import { client } from "../client.ts";
import { buildHoldError, describeError, type BudgetExceeded } from "../errors.ts";
import type * as protocol from "../generated/protocol.ts";
import { suppressInternalErrors } from "../internal-errors.ts";
import type { JsonObject } from "../json.ts";
import type { StepData } from "../step-data.ts";
import { beginStep, createStep, endStep, failStep, recordError } from "../tracing/step.ts";
import { normalizeName } from "../validation.ts";
import { maskContent, selectNewInput } from "./content.ts";
import type { BodyField, FetchRequest } from "./request.ts";
import { ResponseReader } from "./response-reader.ts";
import { ShapeBuilder } from "./shape.ts";

const COUNT_TIMEOUT_MS = 30_000;
const MAX_ACCOUNT_TIERS = 1024;
const MAX_URL_LENGTH = 1900;
const PREMIUM_TIER = /^(?:priority|fast|ultrafast)$/;
// Amazon's binary events are not decoded, so a reply that a cap truncated would pass as complete.
const BINARY_STREAM_PATH = /\/(?:converse-stream|invoke-with-response-stream)$/;
// The response headers that can affect the price.
const BILLING_HEADER = /^(?:content-type|x-gemini-service-tier|x-amzn-bedrock-.*)$/;

export class ModelCall {
  readonly step: StepData;
  readonly reader = new ResponseReader();
  readonly #request: FetchRequest;
  readonly #shapeBuilder = new ShapeBuilder();
  readonly #shape: protocol.RequestShape;
  readonly #accountTierKey: string;
  #grant: protocol.ExchangeHoldResponse | undefined;
  #canCount: boolean;
  #countedTokens: number | undefined;
  #responseHeaders: Record<string, string> | undefined;

  constructor(request: FetchRequest) {
    const { url, headers, document, canRewriteBody } = request;
    const model = typeof document.model === "string" ? document.model : /models?\/([^/:]+)/.exec(url.pathname)?.[1];
    this.step = createStep("model", normalizeName(model ?? "") || "unknown");
    this.#request = request;
    const account = [url.origin, headers.get("authorization"), headers.get("openai-project")];
    this.#accountTierKey = hash("sha256", JSON.stringify([...account, this.step.name]));
    this.#canCount = canRewriteBody;
    this.#shape = {
      // A query string may have a key. Only this parameter is kept, because it identifies Azure.
      url:
        (url.origin + url.pathname).slice(0, MAX_URL_LENGTH) +
        (url.searchParams.has("api-version") ? "?api-version=" : ""),
      body: this.#shapeBuilder.buildShape(document),
      is_signed: !canRewriteBody || BINARY_STREAM_PATH.test(url.pathname),
    };
  }

  /** The fields to set in the request, so that it cannot cost more than its hold. */
  get bodyFields(): BodyField[] {
    const limit = this.#grant?.output_limit;
    const fields: BodyField[] = limit ? [[limit.path, limit.tokens]] : [];
    if (this.#grant?.service_tier) fields.push([["service_tier"], this.#grant.service_tier]);
    return fields;
  }

  /** Waits for the call's hold, and begins its step. If the request may not be sent, ends the step and throws. */
  async begin(): Promise<void> {
    try {
      await admitPaidStep(this.step, this.#requestHold, { signal: this.#request.signal });
    } catch (error) {
      recordError(this.step, error);
      if (this.step.status !== "stopped") this.step.kind = "other"; // a model step would count as a call
      endStep(this.step);
      throw error;
    }
    beginStep(this.step);
    client.pendingCalls.add(this.#endAtExit);
  }

  /** Records that the provider accepted the request. */
  recordHeaders(headers: Headers): void {
    this.#responseHeaders = Object.fromEntries(headers.entries().filter(([name]) => BILLING_HEADER.test(name)));
  }

  /** Returns the error to throw if the reply has reached the cap that runtab set. */
  findTruncationError(): BudgetExceeded | undefined {
    const grant = this.#grant;
    if (!grant?.output_limit?.truncation_message) return undefined;
    // Some servers report a truncated tool call with the finish reason of a complete one.
    const hasReachedCap = this.reader.outputTokens >= (grant.held_call?.usage?.output_tokens ?? Infinity);
    if (!this.reader.isTruncated && !hasReachedCap) return undefined;
    return buildHoldError(grant.hold, grant.output_limit.truncation_message);
  }

  /** Ends the step with the response as far as it was read, unless it has ended. */
  end({ error, isBillable = true }: { error?: unknown; isBillable?: boolean } = {}): void {
    if (!client.pendingCalls.delete(this.#endAtExit)) return;
    const { step, reader } = this;
    if (error) recordError(step, error);
    const exchange: protocol.Exchange = {
      request: this.#shape,
      is_billable: isBillable,
      held_call: this.#grant?.held_call,
      first_token_us: reader.firstTokenAtUs ? Math.max(0, reader.firstTokenAtUs - step.startUs) : undefined,
    };
    step.exchange = exchange;
    suppressInternalErrors(() => this.#recordResponse(exchange));
    if (client.tracker && client.config.captureContent) this.#recordContent(exchange);
    endStep(step);
  }

  readonly #endAtExit = (): void => {
    failStep(this.step, "ProcessExit", "The process exited during the call.", "cancelled");
    this.end();
  };

  readonly #requestHold: HoldRequester = async (tracker, hold, options) => {
    const request: protocol.ExchangeHoldRequest = {
      hold,
      request: this.#shape,
      can_count: this.#canCount,
      counted_tokens: this.#countedTokens,
      account_tier: client.accountTiers.get(this.#accountTierKey),
      hold_output_tokens: client.config.holdOutputTokens,
    };
    const json = JSON.stringify(request);
    const response = await tracker.transport.request<protocol.ExchangeHoldResponse>("/holds/exchange", {
      ...options,
      json,
    });
    if (response.body?.count_request && this.#canCount) {
      this.#canCount = false;
      this.#countedTokens = await this.#countInput(response.body.count_request);
      return this.#requestHold(tracker, hold, options);
    }
    if (response.body?.held_call) this.#grant = response.body;
    return { ...response, body: response.body?.hold };
  };

  /** Returns the provider's count of the input tokens, or undefined if it gives none. */
  async #countInput({ path, body, count_field: countField }: protocol.CountRequest): Promise<number | undefined> {
    const signals = [AbortSignal.timeout(COUNT_TIMEOUT_MS), this.#request.signal].filter((signal) => !!signal);
    try {
      const json = this.#shapeBuilder.restoreContent(body);
      const response = await this.#request.postJson(path, json, AbortSignal.any(signals));
      const count = ((await response.json()) as JsonObject)[countField];
      return response.ok && Number.isSafeInteger(count) && Number(count) > 0 ? Number(count) : undefined;
    } catch {
      return undefined;
    }
  }

  #recordResponse(exchange: protocol.Exchange): void {
    if (!this.#responseHeaders) return;
    const shapeBuilder = new ShapeBuilder();
    const events = this.reader.events.map((event) => shapeBuilder.buildShape(event));
    exchange.response = { headers: this.#responseHeaders, is_stream: this.reader.isStream, events };

    // A premium tier is never replaced, because the account may get it again.
    const tiers = client.accountTiers;
    const key = this.#accountTierKey;
    const isTierChosenByAccount =
      (this.#grant?.service_tier ?? this.#request.document.service_tier ?? "auto") === "auto";
    if (!isTierChosenByAccount || !events.length || PREMIUM_TIER.test(tiers.get(key) ?? "")) return;
    const reportedTiers = JSON.stringify(events).match(/(?<="service_tier":")(?!auto)\w+/g);
    const tier = reportedTiers?.at(-1) ?? (this.step.status === "running" ? "default" : undefined);
    if (tier && (tiers.size < MAX_ACCOUNT_TIERS || tiers.has(key))) tiers.set(key, tier);
  }

  #recordContent(exchange: protocol.Exchange): void {
    const dropCounter = client.tracker?.exporter.dropCounter;
    try {
      const input = selectNewInput(this.#request.document);
      exchange.content = maskContent(input.body, this.reader.events);
      if (!exchange.content) dropCounter?.increment("content", "too_large", "a model call has too many parts");
      if (exchange.content && exchange.response) input.markRecorded();
      if (input.earlierMessageCount) this.step.fields = { attributes: { earlier_messages: input.earlierMessageCount } };
    } catch (error) {
      dropCounter?.increment("content", "unreadable", `masking failed with ${describeError(error).type}`);
    }
  }
}
