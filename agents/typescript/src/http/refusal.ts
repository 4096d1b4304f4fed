/**
 * Delivers a `BudgetExceeded` through the client library that called `fetch`.
 *
 * The openai and Anthropic clients retry a `fetch` that rejects, and wrap its error. So they get a 402 response whose
 * `ok` throws, which they read outside their error handling. Any other caller gets a rejection.
 */

import type { BudgetExceeded } from "../errors.ts";
import { generateId } from "../step-data.ts";

const REFUSAL_HEADER = "x-runtab-refusal";
const REFUSAL_STATUS = 402;
const MAX_PENDING_REFUSALS = 1000;

/** The errors of refusals that the built-in `fetch` is delivering, by the id in their header. */
const pendingRefusals = new Map<string, BudgetExceeded>();
let isResponsePatched = false;

/** Returns the response to give to a client that sent `requestHeaders`, or else throws `error`. */
export function deliverRefusal(error: BudgetExceeded, requestHeaders: Headers): Response {
  if (!requestHeaders.has("x-stainless-retry-count")) throw error;
  return Object.defineProperty(buildRefusalResponse(error), "ok", {
    get() {
      throw error;
    },
  });
}

/** Returns a response for a dispatcher to send. The built-in `fetch` copies it, so its error is found by a header. */
export function buildDispatchedRefusal(error: BudgetExceeded): Response {
  patchResponse();
  const id = generateId(32);
  pendingRefusals.set(id, error);
  if (pendingRefusals.size > MAX_PENDING_REFUSALS) pendingRefusals.delete(pendingRefusals.keys().next().value ?? "");
  const response = buildRefusalResponse(error);
  response.headers.set(REFUSAL_HEADER, id);
  return response;
}

function buildRefusalResponse(error: BudgetExceeded): Response {
  const body = { type: "error", error: { type: "budget_exceeded", code: error.reason, message: error.message } };
  return Response.json(body, { status: REFUSAL_STATUS, headers: { "x-should-retry": "false" } });
}

/** Makes `ok` throw for the responses of `buildDispatchedRefusal`, and for no other. */
function patchResponse(): void {
  const descriptor = Object.getOwnPropertyDescriptor(Response.prototype, "ok");
  if (isResponsePatched || !descriptor?.configurable) return;
  isResponsePatched = true;
  Object.defineProperty(Response.prototype, "ok", {
    ...descriptor,
    get(this: Response): unknown {
      const error = this.status === REFUSAL_STATUS && pendingRefusals.get(this.headers.get(REFUSAL_HEADER) ?? "");
      if (error) throw error;
      return descriptor.get?.call(this);
    },
  });
}
