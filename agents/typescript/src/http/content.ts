/** Selects and masks the content of a model call. The tracker reads the step's input and output from it. */

import { hash } from "node:crypto";

import { client } from "../client.ts";
import { INPUT_FIELDS } from "../generated/constants.ts";
import type { ExchangeContent } from "../generated/protocol.ts";
import { MAX_CONTENT_BYTES, TRUNCATING_LIMITS } from "../generated/serialization.ts";
import type { JsonObject } from "../json.ts";
import { applyCustomMasking, maskJson } from "../masking/masker.ts";
import { maskAndTruncate, serializeValue } from "../masking/serialization.ts";
import { convertContent } from "./shape.ts";

const MAX_RECORDED_CONVERSATIONS = 4096;
const MAX_CONTENT_LENGTH = 4 * MAX_CONTENT_BYTES; // of a request and its response, which may repeat its text
const CONVERSATION_FIELDS = ["messages", "input", "contents"];
const SYSTEM_FIELDS = new Set(["system", "instructions", "systemInstruction", "system_instruction"]);

export interface NewInput {
  /** The request's model, and the input that no earlier request had. */
  body: JsonObject;
  earlierMessageCount: number;
  /** Call this once the provider has accepted the request. */
  markRecorded(): void;
}

/** An agent resends its history with every call, and a step records only what is new. */
export function selectNewInput(requestBody: JsonObject): NewInput {
  const field = CONVERSATION_FIELDS.find((name) => Array.isArray(requestBody[name]));
  const messages = field ? (requestBody[field] as unknown[]) : [];
  const recorded = client.recordedConversations;
  let conversationHash = "";
  let earlierMessageCount = 0;
  for (const [index, message] of messages.entries()) {
    if (recorded.has(conversationHash)) earlierMessageCount = index;
    conversationHash = hash("sha1", conversationHash + JSON.stringify(message));
  }
  const entries = Object.entries(requestBody).filter(
    ([name]) => name === "model" || INPUT_FIELDS.has(name) || (SYSTEM_FIELDS.has(name) && !earlierMessageCount),
  );
  return {
    body: { ...Object.fromEntries(entries), ...(field && { [field]: messages.slice(earlierMessageCount) }) },
    earlierMessageCount,
    markRecorded() {
      if (conversationHash) recorded.add(conversationHash);
      if (recorded.size > MAX_RECORDED_CONVERSATIONS) recorded.delete(recorded.values().next().value ?? "");
    },
  };
}

/** Returns masked copies, with each text truncated until they fit. Throws if the `mask` option fails. */
export function maskContent(body: JsonObject, events: JsonObject[]): ExchangeContent | undefined {
  for (const { max_chars: maxLength } of TRUNCATING_LIMITS) {
    const content = {
      body: maskDocument(body, maxLength),
      events: events.map((event) => maskDocument(event, maxLength)),
    };
    if (JSON.stringify(content).length <= MAX_CONTENT_LENGTH) return content;
  }
  return undefined;
}

function maskDocument(document: JsonObject, maxLength: number): JsonObject {
  return convertContent(document, (content) => {
    if (content instanceof Blob) return "";
    if (typeof content === "string") return applyCustomMasking(maskAndTruncate(content, maxLength), client.config);
    return JSON.parse(maskJson(serializeValue(content), client.config));
  });
}
