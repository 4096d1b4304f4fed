/** Serializes any value to size-bounded JSON, without throwing, consuming an iterator or mutating the value. */

import * as limits from "../generated/serialization.ts";
import { isObject } from "../json.ts";
import { maskText } from "./secrets.ts";

type Limits = typeof limits.DEFAULT_LIMITS;

// What `JSON.stringify` makes of a Map, a Set, an Error and binary data.
const LOSSY_JSON = /\{(?:\}|"0":\d|"type":"Buffer")/;
// The tracker rejects JSON that is nested 200 levels deep.
const SAFE_DEPTH = 150;
const MIN_VALUE_LENGTH = 2;

/** Returns `value` as JSON of at most `MAX_CONTENT_BYTES` characters, or "" for undefined. */
export function serializeValue(value: unknown): string {
  let json = "";
  try {
    if (!ArrayBuffer.isView(value)) {
      json = JSON.stringify(value) ?? "";
      if (json.length <= limits.MAX_CONTENT_BYTES && !LOSSY_JSON.test(json) && !mayBeTooDeep(json)) return json;
    }
  } catch {
    // It has a cycle, a BigInt or a getter that throws.
  }
  const candidates = limits.TRUNCATING_LIMITS;
  return serializeWithLimits(
    value,
    json.length > limits.MAX_CONTENT_BYTES ? candidates : [limits.DEFAULT_LIMITS, ...candidates],
  );
}

/** Masks `text`, then truncates it to `maxLength` plus a marker. In that order, no partial secret remains. */
export function maskAndTruncate(text: string, maxLength: number): string {
  const examinedLength = maxLength + limits.SECRET_LOOKAHEAD_CHARS;
  const masked = maskText(text.slice(0, examinedLength));
  if (text.length > examinedLength) {
    maxLength = Math.max(0, Math.min(maxLength, masked.length - limits.SECRET_LOOKAHEAD_CHARS));
  } else if (masked.length <= maxLength) {
    return masked;
  }
  return `${masked.slice(0, maxLength)}… [cut: ${formatCount(text.length)} characters in all]`;
}

function mayBeTooDeep(json: string): boolean {
  return json.length > 2 * SAFE_DEPTH && json.split(/[[{]/, SAFE_DEPTH + 1).length > SAFE_DEPTH;
}

function serializeWithLimits(value: unknown, candidates: Limits[]): string {
  for (const candidate of candidates) {
    try {
      const json = JSON.stringify(new BoundedCopier(candidate).copyValue(value, []));
      if (json.length <= limits.MAX_CONTENT_BYTES) return json;
    } catch {
      // The copy is too large, or a getter threw.
    }
  }
  return `"<${typeof value}>"`;
}

/** Copies a value to JSON types within its limits. Throws a RangeError once the copy exceeds `MAX_CONTENT_BYTES`. */
class BoundedCopier {
  readonly #limits: Limits;
  #remainingLength = limits.MAX_CONTENT_BYTES;

  constructor(copyLimits: Limits) {
    this.#limits = copyLimits;
  }

  copyValue(value: unknown, ancestors: unknown[]): unknown {
    this.#consumeLength(MIN_VALUE_LENGTH);
    if (ancestors.includes(value)) return "… [cut: it contains itself]";
    const converted = convertTopLevel(value);
    if (typeof converted === "string") return this.#copyText(converted, this.#limits.max_chars);
    if (typeof converted !== "object" || converted === null) return converted;
    if (ancestors.length >= this.#limits.max_depth) return "… [cut: nested too deeply]";
    const path = [...ancestors, value];
    return Array.isArray(converted) ? this.#copyArray(converted, path) : this.#copyObject(converted, path);
  }

  #copyText(text: string, maxLength: number): string {
    const copy = text.length > maxLength ? maskAndTruncate(text, maxLength) : text;
    this.#consumeLength(copy.length);
    return copy;
  }

  #copyObject(value: object, ancestors: unknown[]): object {
    const entries = Object.entries(value);
    const copies = entries
      .slice(0, this.#limits.max_items)
      .map(([key, item]) => [this.#copyText(key, limits.MAX_KEY_CHARS), this.copyValue(item, ancestors)]);
    const omittedCount = entries.length - copies.length;
    if (omittedCount) copies.push(["…", `[cut: ${formatCount(omittedCount)} more keys]`]);
    return Object.fromEntries(copies);
  }

  #copyArray(items: unknown[], ancestors: unknown[]): unknown[] {
    const omittedCount = items.length - this.#limits.max_items;
    if (omittedCount > 0) {
      const halfCount = this.#limits.max_items / 2;
      items = [...items.slice(0, halfCount), `… [cut: ${formatCount(omittedCount)} items]`, ...items.slice(-halfCount)];
    }
    return items.map((item) => this.copyValue(item, ancestors));
  }

  #consumeLength(length: number): void {
    this.#remainingLength -= length;
    if (this.#remainingLength < 0) throw new RangeError("The copy exceeds MAX_CONTENT_BYTES.");
  }
}

function convertTopLevel(value: unknown): unknown {
  if (typeof value === "bigint") return String(value);
  if (ArrayBuffer.isView(value) || value instanceof ArrayBuffer) return `<${formatCount(value.byteLength)} bytes>`;
  if (value instanceof Map) return Object.fromEntries(value.entries().map(([key, item]) => [String(key), item]));
  if (value instanceof Set) return [...value];
  if (Error.isError(value)) return `${value.name}: ${value.message}`;
  return isObject(value) && typeof value.toJSON === "function" ? value.toJSON() : value;
}

function formatCount(count: number): string {
  return count.toLocaleString("en-US");
}
