/**
 * Intercepts the requests of a client that stored the built-in `fetch` before this package was imported.
 *
 * That `fetch` sends through undici's global dispatcher. A model call is taken from there and sent again by the
 * interceptor, whose response is passed to the original request's handler.
 */

import { client } from "../client.ts";
import { BudgetExceeded } from "../errors.ts";
import { findInterception, sendIntercepted, type Interception } from "../http/interceptor.ts";
import { buildDispatchedRefusal } from "../http/refusal.ts";
import { logInternalError } from "../internal-errors.ts";
import { isObject } from "../json.ts";

const GLOBAL_DISPATCHER = Symbol.for("undici.globalDispatcher.2");
// The interceptor's response is decoded, and may be shorter than the server's.
const OMITTED_HEADERS = new Set(["content-encoding", "content-length", "transfer-encoding"]);
const builtInFetch = globalThis.fetch;

interface DispatchOptions {
  origin: string | URL;
  path: string;
  method: string;
  headers?: unknown;
  body?: RequestInit["body"];
}

interface DispatchHandler {
  onRequestStart?(controller: object, context: unknown): void;
  onResponseStart?(controller: object, status: number, headers: Record<string, string>, statusText: string): void;
  onResponseData?(controller: object, chunk: Buffer): void;
  onResponseEnd?(controller: object, trailers: object): void;
  onResponseError?(controller: object, error: unknown): void;
}

type Dispatch = (options: DispatchOptions, handler: DispatchHandler) => boolean;

interface Dispatcher {
  compose?(interceptor: (dispatch: Dispatch) => Dispatch): Dispatcher;
}

let installedDispatcher: Dispatcher | undefined;

/** Wraps the global dispatcher, unless it is the wrapped one. */
export function installDispatcher(): void {
  void new Headers(); // Node.js loads undici, which creates the dispatcher, on first use
  const dispatcher = Reflect.get(globalThis, GLOBAL_DISPATCHER) as Dispatcher | undefined;
  if (dispatcher === installedDispatcher || !dispatcher?.compose) return;
  installedDispatcher = dispatcher.compose(interceptDispatch);
  Reflect.set(globalThis, GLOBAL_DISPATCHER, installedDispatcher);
}

function interceptDispatch(dispatch: Dispatch): Dispatch {
  return (options, handler) => {
    const isEnabled = new Set(["fetch", "dispatcher"]).isDisjointFrom(client.config.disabledIntegrations);
    if (!isEnabled || options.method !== "POST" || !isObject(options.headers)) return dispatch(options, handler);
    const abortController = new AbortController();
    const interception = findInterception(builtInFetch, `${String(options.origin).replace(/\/$/, "")}${options.path}`, {
      method: "POST",
      headers: options.headers as Record<string, string>,
      body: options.body,
      duplex: "half",
      redirect: "manual",
      signal: abortController.signal,
    });
    if (!interception) return dispatch(options, handler);
    relayResponse(interception, handler, abortController).catch(logInternalError);
    return true;
  };
}

async function relayResponse(interception: Interception, handler: DispatchHandler, abortController: AbortController) {
  const controller = {
    rawHeaders: [] as Buffer[],
    get aborted() {
      return abortController.signal.aborted;
    },
    abort: (reason: unknown) => abortController.abort(reason),
    pause() {},
    resume() {},
  };
  try {
    handler.onRequestStart?.(controller, undefined);
    const response = await sendIntercepted(interception).catch((error: unknown) => {
      if (error instanceof BudgetExceeded) return buildDispatchedRefusal(error);
      throw error;
    });
    const headers = [...response.headers].filter(([name]) => !OMITTED_HEADERS.has(name));
    controller.rawHeaders = headers.flat().map((text) => Buffer.from(text, "latin1"));
    handler.onResponseStart?.(controller, response.status, Object.fromEntries(headers), response.statusText);
    for await (const chunk of response.body ?? []) handler.onResponseData?.(controller, Buffer.from(chunk));
    handler.onResponseEnd?.(controller, {});
  } catch (error) {
    // The outer `fetch` adds its own "fetch failed" or "terminated" around the cause.
    handler.onResponseError?.(controller, error instanceof TypeError && error.cause ? error.cause : error);
  }
}
