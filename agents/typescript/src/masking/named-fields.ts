/**
 * Finds a value whose name is in another field of its object, as in {"value": ..., "name": "DB_PASSWORD"}.
 *
 * `runtab/core/redaction/named_fields.py` describes it. The shared test vectors keep the two equal.
 */

import * as patterns from "../generated/named-fields.ts";
import { MASK } from "../generated/patterns.ts";
import type { JsonObject } from "../json.ts";
import { hasSecretLikeName, maskNamedTokens } from "./named-tokens.ts";
import { getGroup, isSecretValue } from "./rules.ts";

/** Returns the secret-like name that another of `members` gives to the value at `key`, or "" if there is none. */
export function findSiblingName(key: string, members: JsonObject): string {
  let nameKeys = patterns.LOCATOR_KEYS;
  if (key !== patterns.TEXT_KEY) {
    if (!/[Vv]alue$/.test(key)) return "";
    const stem = key.slice(0, -"value".length);
    nameKeys = patterns.NAME_KEYS.flatMap((name) => [stem + name, stem + name.charAt(0).toUpperCase() + name.slice(1)]);
  }
  const candidates = nameKeys.map((nameKey) => members[nameKey]).filter((name) => typeof name === "string");
  const names = candidates.map(stripDecoration).filter(hasSecretLikeName);
  return names.find((name) => patterns.SECRET_NAME_END.test(name)) ?? names[0] ?? "";
}

/** Replaces each value field of `text` that a neighboring field names as a secret. */
export function maskNamedFields(text: string): string {
  let masked = "";
  let copiedUntil = 0;
  for (const field of text.matchAll(patterns.VALUE_FIELD)) {
    const end = field.index + field[0].length;
    masked += text.slice(copiedUntil, end - getGroup(field, "secret").length) + maskFieldValue(field);
    copiedUntil = end;
  }
  return masked + text.slice(copiedUntil);
}

function maskFieldValue(field: RegExpExecArray): string {
  const value = getGroup(field, "secret");
  if (findNeighboringNames(field).some((name) => isSecret(name, value))) return MASK;
  return getGroup(field, "quote") ? maskNamedFields(value) : value; // it may be an escaped document
}

/** Returns the names in the object that contains the value `field`. */
function findNeighboringNames(field: RegExpExecArray): string[] {
  const end = field.index + field[0].length;
  let before = field.input.slice(Math.max(0, field.index - patterns.MAX_FIELD_DISTANCE), field.index);
  const previousBoundary = [...before.matchAll(patterns.OBJECT_BOUNDARY)].at(-1);
  if (previousBoundary) before = before.slice(previousBoundary.index + previousBoundary[0].length);
  let after = field.input.slice(end, end + patterns.MAX_FIELD_DISTANCE);
  const [nextBoundary] = after.matchAll(patterns.OBJECT_BOUNDARY);
  if (nextBoundary) after = getGroup(nextBoundary, "value") ? "" : after.slice(0, nextBoundary.index);
  const isText = getGroup(field, "key") === patterns.TEXT_KEY;
  return [...`${before}\n${after}`.matchAll(patterns.NAME_FIELD)]
    .filter((nameField) => !isText || patterns.LOCATOR_KEYS.includes(getGroup(nameField, "key")))
    .map((nameField) => stripDecoration(getGroup(nameField, "name")));
}

function isSecret(name: string, value: string): boolean {
  if (patterns.SECRET_NAME_END.test(name)) return isSecretValue(name, value);
  const assignment = `${name}: "${value.slice(0, patterns.MAX_FIELD_DISTANCE)}`;
  return hasSecretLikeName(name) && maskNamedTokens(assignment).endsWith(`"${MASK}`);
}

function stripDecoration(name: string): string {
  return name.slice(-patterns.MAX_NAME_LENGTH).replace(patterns.NAME_DECORATION, "");
}
