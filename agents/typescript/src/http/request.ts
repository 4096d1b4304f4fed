/** The arguments of one call to `fetch`, which can be sent with another body. */

import { DIGEST_HEADERS, SIGNATURE_SCHEME_PATTERN } from "../generated/constants.ts";
import { isObject, parseJson, type JsonObject } from "../json.ts";

export type Fetch = typeof globalThis.fetch;
export type FetchInput = Parameters<Fetch>[0];

/** A value to set in the body, and the keys that lead to it. */
export type BodyField = [path: string[], value: unknown];

declare global {
  interface JSON {
    rawJSON(text: string): unknown;
  }
}

export class FetchRequest {
  readonly url: URL;
  readonly headers: Headers;
  readonly signal: AbortSignal | undefined;
  /** The fields of a JSON or form body, once `readBody` has found them. */
  document: JsonObject = {};
  readonly #fetch: Fetch;
  readonly #input: FetchInput;
  #init: RequestInit | undefined;
  #json = "";

  /** Throws a TypeError for an invalid URL or header. */
  constructor(fetch: Fetch, input: FetchInput, init: RequestInit | undefined) {
    const request = typeof input === "object" && "url" in input ? input : undefined;
    this.url = new URL(request?.url ?? (input as string | URL));
    this.headers = new Headers(init?.headers ?? request?.headers);
    this.signal = init?.signal ?? request?.signal;
    this.#fetch = fetch;
    this.#input = input;
    this.#init = init;
  }

  /** False if the body is not JSON, or if a header depends on it. */
  get canRewriteBody(): boolean {
    const hasSignature = (this.headers.get("authorization") ?? "").search(SIGNATURE_SCHEME_PATTERN) === 0;
    return Boolean(this.#json) && !hasSignature && !this.headers.keys().some((name) => DIGEST_HEADERS.has(name));
  }

  /** Sets `document`. A body that can be read only once is replaced by its bytes. */
  async readBody(): Promise<void> {
    const body = this.#init?.body;
    if (typeof body === "string") return this.#parseJsonBody(body);
    if (body instanceof FormData) return this.#parseForm(body);
    const request = new Request(this.#input, this.#init);
    const bytes = await request.bytes();
    this.#init = { ...this.#init, headers: request.headers, body: bytes };
    const copy = new Response(bytes, { headers: request.headers });
    if (!request.headers.get("content-type")?.startsWith("multipart/")) return this.#parseJsonBody(await copy.text());
    this.#parseForm(await copy.formData().catch(() => new FormData()));
  }

  /** Sends the request, with `fields` set in its body. */
  send(fields: BodyField[] = []): Promise<Response> {
    if (!fields.length) return this.#fetch(this.#input, this.#init);
    const document = JSON.parse(this.#json, preserveNumber) as JsonObject;
    for (const [path, value] of fields) setNestedField(document, path, value);
    return this.#fetch(this.#input, { ...this.#init, ...this.#buildBodyOptions(JSON.stringify(document)) });
  }

  /** Posts `json` to another `path` of the same server, with the same credentials. */
  postJson(path: string, json: string, signal: AbortSignal): Promise<Response> {
    const url = new URL(this.url);
    url.pathname = path;
    url.searchParams.delete("alt"); // Gemini's option for a stream
    const options = this.#buildBodyOptions(json);
    options.headers.delete("idempotency-key");
    return this.#fetch(url, { ...this.#init, ...options, method: "POST", redirect: "manual", signal });
  }

  #buildBodyOptions(body: string): { body: string; headers: Headers } {
    const headers = new Headers(this.headers);
    headers.delete("content-length");
    return { body, headers };
  }

  #parseJsonBody(text: string): void {
    const document = parseJson(text);
    if (!isObject(document)) return;
    this.document = document;
    this.#json = text;
  }

  #parseForm(form: FormData): void {
    const entries = [...new Set(form.keys())].map((name) => [name, form.getAll(name)] as const);
    this.document = Object.fromEntries(entries.map(([name, values]) => [name, values.length > 1 ? values : values[0]]));
  }
}

/** Keeps the digits of a number, such as a 64-bit `seed`, that a double cannot represent. */
function preserveNumber(_key: string, value: unknown, context?: { source?: string }): unknown {
  return typeof value === "number" && context?.source ? JSON.rawJSON(context.source) : value;
}

function setNestedField(document: JsonObject, [key = "", ...nestedKeys]: string[], value: unknown): void {
  if (!nestedKeys.length) {
    document[key] = value;
    return;
  }
  const child = isObject(document[key]) ? document[key] : {};
  setNestedField(child, nestedKeys, value);
  document[key] = child;
}
