/** Separates the structure of a provider's JSON from its content. `core/exchange_protocol.py` defines shapes. */

import { MAX_STRUCTURAL_LENGTH, STRUCTURAL_KEYS, TOOL_DATA_KEYS, USAGE_KEYS } from "../generated/constants.ts";
import { isObject, mapValues, type JsonObject } from "../json.ts";

const MAX_DEPTH = 50;
const PLACEHOLDER = /<<(\d+):\d+:\d+>>/g;
// Bulky parts of a response that no parser reads.
const IGNORED_KEYS = new Set(["embedding", "values", "logprobs"]);

/** Takes a text, or a tool's arguments, result or schema. */
type ContentConverter = (content: string | JsonObject | Blob) => unknown;

/** Returns a copy of `document` in which `convert` has replaced all content. */
export function convertContent(document: JsonObject, convert: ContentConverter, depth = 0): JsonObject {
  const isToolObject = "name" in document || "call_id" in document;
  return mapValues(document, (value, rawKey) => {
    const key = rawKey.replace(/[A-Z]/g, (letter) => `_${letter.toLowerCase()}`);
    if (isObject(value) && isToolObject && TOOL_DATA_KEYS.has(key)) return convert(value);
    if (USAGE_KEYS.has(key) && isObject(value)) return value;
    if (IGNORED_KEYS.has(key)) return null;
    const isStructural = isStructuralKey(key, document);
    return convertValue(value, isStructural, convert, depth + 1);
  });
}

function isStructuralKey(key: string, document: JsonObject): boolean {
  // The name of a tool that the provider runs selects its fee.
  if (key === "name") return document.type === "server_tool_use";
  // Outside an error, it is source code that a provider's tool runs.
  if (key === "code") return "message" in document;
  return STRUCTURAL_KEYS.has(key);
}

function convertValue(value: unknown, isStructural: boolean, convert: ContentConverter, depth: number): unknown {
  if (typeof value === "string") {
    return !value || (isStructural && value.length <= MAX_STRUCTURAL_LENGTH) ? value : convert(value);
  }
  if (value instanceof Blob) return convert(value);
  if (typeof value !== "object" || value === null) return value;
  if (depth > MAX_DEPTH) return convert({ value });
  if (isObject(value)) return convertContent(value, convert, depth);
  // An array of numbers is a text as token ids.
  return Object.values(value).map((item) =>
    typeof item === "number" ? 0 : convertValue(item, isStructural, convert, depth + 1),
  );
}

/** Builds shapes, and restores the content of a document that the tracker derived from one. */
export class ShapeBuilder {
  readonly #indexByText = new Map<string, number>();

  buildShape(document: JsonObject): JsonObject {
    return convertContent(document, (content) => {
      if (content instanceof Blob) return { content: `<<0:${content.size}:${content.size}>>` };
      if (typeof content === "string") return this.#buildPlaceholder(content);
      return { "": this.#buildPlaceholder(JSON.stringify(content)) };
    });
  }

  /** Returns `shape` as JSON, with its content in place of its placeholders. */
  restoreContent(shape: JsonObject): string {
    const texts = [...this.#indexByText.keys()];
    const restoreText = (text: string) => text.replace(PLACEHOLDER, (_, index: string) => texts[Number(index)] ?? "");
    return JSON.stringify(shape, (_, value: unknown) => {
      if (typeof value === "string") return restoreText(value);
      return isObject(value) && typeof value[""] === "string" ? JSON.parse(restoreText(value[""])) : value;
    });
  }

  #buildPlaceholder(text: string): string {
    const index = this.#indexByText.getOrInsert(text, this.#indexByText.size);
    const characterCount = text.length - (text.match(/[\ud800-\udbff][\udc00-\udfff]/g)?.length ?? 0);
    return `<<${index}:${characterCount}:${Buffer.byteLength(text)}>>`;
  }
}
