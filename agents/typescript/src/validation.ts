/** Validates and normalizes the arguments of the public functions. */

import { inspect } from "node:util";

import { MAX_NAME_LENGTH } from "./generated/constants.ts";
import { isObject } from "./json.ts";

export type Tags = Record<string, string | number | boolean | undefined> | readonly string[];
/** The `key:value` form of each tag, by its key. */
export type TagMap = ReadonlyMap<string, string>;

export const NANOS_PER_USD = 1e9;

/** Returns `text` as the tracker stores it. */
export function normalizeName(text: string): string {
  const prefix = text.length > MAX_NAME_LENGTH ? Array.from(text).slice(0, MAX_NAME_LENGTH).join("") : text;
  return prefix.toWellFormed().replaceAll("\0", "\ufffd").trim();
}

export function parseName(parameter: string, value: unknown): string {
  const name = typeof value === "string" && normalizeName(value);
  if (!name) throw buildTypeError(parameter, "a string that is not blank", value);
  return name;
}

export function parseLabel(parameter: string, value: unknown): string | undefined {
  if (value === undefined || value === null) return undefined;
  if (typeof value === "object") throw buildTypeError(parameter, "a string or a number", value);
  return normalizeName(String(value)) || undefined;
}

/** Parses a dollar amount, and returns it in nanodollars. */
export function parseUsd(parameter: string, value: unknown, maxUsd: number): number | undefined {
  if (value === undefined) return undefined;
  const amount = typeof value === "string" && value.trim() ? Number(value) : value;
  if (typeof amount === "number" && amount >= 0 && amount <= maxUsd) return Math.round(amount * NANOS_PER_USD);
  throw buildTypeError(parameter, `a number of dollars from 0 to ${maxUsd.toLocaleString("en-US")}`, value);
}

export function formatUsd(nanos: number): string {
  return (nanos / NANOS_PER_USD).toFixed(9).replace(/\.?0+$/, "");
}

export function parseCount(parameter: string, value: unknown, minimum = 0, maximum = 2 ** 53): number | undefined {
  if (value === undefined) return undefined;
  if (typeof value === "number" && Number.isInteger(value) && value >= minimum && value <= maximum) return value;
  throw buildTypeError(parameter, `an integer from ${minimum} to ${maximum}`, value);
}

/** Returns `inherited` with `tags` added. Of the tags with one key, the last is kept. */
export function mergeTags(inherited: TagMap, tags: Tags | undefined): TagMap {
  if (tags === undefined) return inherited;
  if (!Array.isArray(tags) && (!isObject(tags) || Symbol.iterator in tags)) {
    throw buildTypeError("tags", "a plain object or an array of strings", tags);
  }
  const texts = Array.isArray(tags)
    ? tags.map(String)
    : Object.entries(tags).flatMap(([key, value]) => ((value ?? "") === "" ? [] : [`${key}:${value}`]));
  const merged = new Map(inherited);
  for (const text of texts.map((tag) => normalizeName(tag).replaceAll("\n", " ")).filter(Boolean)) {
    const [, key, value] = /^([^:]+?)\s*:\s*(.+)$/s.exec(text) ?? [];
    merged.set(key ?? `:${text}`, key ? `${key}:${value}` : text);
  }
  return merged;
}

/** A misspelled limit would otherwise be ignored silently. */
export function rejectUnknownOptions(owner: string, options: unknown, names: readonly string[]): void {
  if (!isObject(options)) throw buildTypeError(`The options of ${owner}`, "an object", options);
  for (const name in options) {
    if (!names.includes(name)) throw new TypeError(`${owner} has no option "${name}". It has ${names.join(", ")}.`);
  }
}

export function buildTypeError(parameter: string, expected: string, value: unknown): TypeError {
  return new TypeError(`${parameter} must be ${expected}, not ${inspect(value, { depth: 0, maxStringLength: 50 })}.`);
}
