/** Sends a request that may be a model call: admits it, sends it, and records its response. */

import { AsyncLocalStorage } from "node:async_hooks";

import { client } from "../client.ts";
import { buildOutageError, describeError } from "../errors.ts";
import { UNKNOWN_OUTCOME_STATUSES } from "../generated/constants.ts";
import { logInternalError } from "../internal-errors.ts";
import { isObject } from "../json.ts";
import { failStep } from "../tracing/step.ts";
import { findEndpoint, type Endpoint } from "./endpoints.ts";
import { relayStream } from "./event-stream.ts";
import { ModelCall } from "./model-call.ts";
import { FetchRequest, type BodyField, type Fetch, type FetchInput } from "./request.ts";
import { convertToWebResponse } from "./response-copy.ts";

const MAX_SERVERS = 1024;
const USAGE_OPTION: BodyField = [["stream_options", "include_usage"], true];
// The system calls and error codes of a request that never reached the provider.
const NOT_SENT_CAUSE =
  /^(?:connect|getaddrinfo|ECONNREFUSED|ENOTFOUND|UND_ERR_CONNECT_TIMEOUT|UNABLE_TO_\w+|.*CERT.*)$/;

/** Set while an intercepted request passes through the patches below the one that intercepted it. */
const isInsideInterception = new AsyncLocalStorage<true>();

export interface Interception {
  request: FetchRequest;
  endpoint: Endpoint;
}

/** Returns undefined if the request must pass unobserved. */
export function findInterception(fetch: Fetch, input: FetchInput, init?: RequestInit): Interception | undefined {
  if (isInsideInterception.getStore()) return undefined;
  if (!client.tracker && !client.config.isUrlInvalid && !client.currentStep.getStore()) return undefined;
  try {
    if ((init?.method ?? (input as Request).method)?.toUpperCase() !== "POST") return undefined;
    const request = new FetchRequest((...args) => isInsideInterception.run(true, fetch, ...args), input, init);
    const endpoint = findEndpoint(request.url, request.headers);
    return endpoint && (endpoint.isReadable || !isInsidePaidTool()) ? { request, endpoint } : undefined;
  } catch {
    return undefined; // `fetch` reports its invalid arguments
  }
}

/** Rejects with BudgetExceeded if the call is refused, or if runtab's cap truncated its reply. */
export async function sendIntercepted({ request, endpoint }: Interception): Promise<Response> {
  if (endpoint.isReadable) await request.readBody();
  const call = endpoint.isModelCall(request.document) ? createCall(request) : undefined;
  if (!call) return request.send();
  await call.begin();
  let sent;
  try {
    sent = await sendWithUsageOption(request, call.bodyFields);
  } catch (error) {
    call.end({ error, isBillable: wasSent(error) });
    throw error;
  }
  const { response, hasUsageOption } = sent;
  if (!response.ok) {
    failStep(call.step, `HTTP ${response.status}`, await readCopy(response).catch(() => ""));
    call.end({ isBillable: UNKNOWN_OUTCOME_STATUSES.includes(response.status) });
    return response;
  }
  call.recordHeaders(response.headers);
  const contentType = response.headers.get("content-type") ?? "";
  const isBinary = /^(?:audio|image|video)\/|octet-stream|vnd\.amazon/.test(contentType);
  if (!endpoint.isReadable || !response.body || isBinary) {
    // Amazon's binary events are not decoded, so their usage is unknown.
    call.reader.isStream = contentType.includes("vnd.amazon");
    call.end();
    return response;
  }
  if (contentType.includes("event-stream") || request.document.stream === true) {
    return relayStream(response, response.body, call, hasUsageOption);
  }
  return recordBody(response, call);
}

/** An internal error fails closed if a budget could cover the call. */
function createCall(request: FetchRequest): ModelCall | undefined {
  try {
    return new ModelCall(request);
  } catch (error) {
    logInternalError(error);
    if (client.config.onOutage === "continue") return undefined;
    throw buildOutageError(`of an internal ${describeError(error).type}`);
  }
}

/**
 * A chat stream reports usage only if its request asks for that.
 *
 * Servers word their rejection of the option in too many ways to recognize, so after any possible rejection the
 * request is sent without it.
 */
async function sendWithUsageOption(request: FetchRequest, fields: BodyField[]) {
  const { url, document } = request;
  const server = `${url.origin}${url.pathname} ${String(document.model)}`;
  const needsOption =
    document.stream === true &&
    url.pathname.endsWith("/completions") &&
    !(isObject(document.stream_options) && document.stream_options.include_usage) &&
    request.canRewriteBody &&
    !client.serversWithoutUsageOption.has(server);
  if (needsOption) {
    const response = convertToWebResponse(await request.send([...fields, USAGE_OPTION]));
    const mayBeRejection = [400, 422].includes(response.status) && url.hostname !== "api.openai.com";
    if (!mayBeRejection) return { response, hasUsageOption: true };
    await readCopy(response).catch(() => "");
  }
  const response = convertToWebResponse(await request.send(fields));
  if (needsOption && response.ok && client.serversWithoutUsageOption.size < MAX_SERVERS) {
    client.serversWithoutUsageOption.add(server);
  }
  return { response, hasUsageOption: false };
}

/** If the body cannot be read, the caller gets the same error when it reads its own copy. */
async function recordBody(response: Response, call: ModelCall): Promise<Response> {
  try {
    call.reader.readBody(await readCopy(response));
  } catch (error) {
    call.reader.isStream = true; // with no events, so that its outcome is unknown
    call.end({ error });
    return response;
  }
  const error = call.findTruncationError();
  call.end({ error });
  if (error) throw error;
  return response;
}

async function readCopy(response: Response): Promise<string> {
  return response.clone().text();
}

/** The built-in `fetch` has the system's error as its `cause`, and node-fetch copies that error's `code`. */
function wasSent(error: unknown): boolean {
  const cause = ((error as Error | undefined)?.cause ?? error) as NodeJS.ErrnoException | undefined;
  return !NOT_SENT_CAUSE.test(String(cause?.syscall)) && !NOT_SENT_CAUSE.test(String(cause?.code));
}

/** The `costUsd` of a tool stands for the calls in it that the tracker cannot read. */
function isInsidePaidTool(): boolean {
  let step = client.currentStep.getStore();
  while (step && !(step.isPaid && !step.endUs)) step = step.parent;
  return step !== undefined;
}
