/** Decides which requests are paid calls to a provider. The tracker parses them. */

import * as constants from "../generated/constants.ts";
import type { JsonObject } from "../json.ts";

// The providers' own libraries, and the providers of the Vercel AI SDK, identify a provider behind any base URL.
const PROVIDER_USER_AGENT = /(?:OpenAI|Anthropic\w*)\/JS|google-genai-sdk\/|ai-sdk[-/](?!provider-utils|mcp)/;

export interface Endpoint {
  /** Whether the path is that of a wire format. If not, the call is unpriced. */
  isReadable: boolean;
  /** Returns whether a request with `body` is a model call. */
  isModelCall(body: JsonObject): boolean;
}

/** Returns undefined unless a POST to `url` may be a paid call. */
export function findEndpoint(url: URL, headers: Headers): Endpoint | undefined {
  const path = url.pathname.replace(/%3A/gi, ":").replace(/\/$/, "");
  const isProvider =
    constants.PROVIDER_HOST_PATTERN.test(url.hostname) || PROVIDER_USER_AGENT.test(headers.get("user-agent") ?? "");
  const route = constants.PAID_ROUTES.find((pattern) => pattern.test(path));
  if (route) {
    const hasProviderLayout = headers.has("anthropic-version") || path.includes("/openai/deployments/");
    const isSignedForBedrock = headers.get("authorization")?.includes(constants.BEDROCK_SIGNATURE_SCOPE) ?? false;
    const isCertain = isProvider || hasProviderLayout || isSignedForBedrock;
    return { isReadable: true, isModelCall: (body) => isCertain || isModelRequest(path, route, body) };
  }
  return isProvider && !constants.FREE_URL_PATTERN.test(url.hostname + path)
    ? { isReadable: false, isModelCall: () => true }
    : undefined;
}

/** Returns whether `body` is input for a model, unlike a survey's POST to /responses. `path` matches `route`. */
function isModelRequest(path: string, route: RegExp, body: JsonObject): boolean {
  const fields = new Set(Object.keys(body));
  if (route.exec(path)?.groups?.model) {
    const model = constants.BEDROCK_PATH.exec(path)?.groups?.model;
    return !model || constants.BEDROCK_MODEL.test(model) || !fields.isDisjointFrom(constants.BEDROCK_FIELDS);
  }
  if (fields.isDisjointFrom(constants.INPUT_FIELDS)) return false;
  return typeof body.model === "string" || constants.OPTIONAL_MODEL_PATH.test(path);
}
