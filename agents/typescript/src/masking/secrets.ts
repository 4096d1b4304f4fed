/** Masks API keys, tokens and passwords: text by its patterns, and JSON also by its keys. */

import * as tables from "../generated/masking.ts";
import { MASK, NAME_SUFFIX_LENGTH } from "../generated/patterns.ts";
import { isObject, type JsonObject } from "../json.ts";
import { findSiblingName, maskNamedFields } from "./named-fields.ts";
import { hasSecretLikeName, maskNamedTokens } from "./named-tokens.ts";
import { mayContainSecret } from "./prefilter.ts";
import { applyRules, isSecretValue } from "./rules.ts";

export function maskText(text: string): string {
  return mayContainSecret(text) ? maskNamedTokens(maskNamedFields(applyRules(text))) : text;
}

/**
 * Returns a masked copy of parsed JSON.
 *
 * `secretName` is the enclosing key that makes any value a secret. `label` is the secret-like text that names `value`
 * for the general rule, such as its key or the previous item of its array.
 */
export function maskValue(value: unknown, secretName = "", label = ""): unknown {
  if (Array.isArray(value)) return maskArray(value, secretName, label);
  if (isObject(value)) return maskObject(value, secretName, label);
  if (secretName && isSecretValue(secretName, String(value))) return MASK;
  if (typeof value !== "string") return value;
  const text = maskText(value);
  return label && text.length >= tables.MIN_LABELED_LENGTH
    ? maskAfterPrefix(`${label}: "`, text, maskNamedTokens)
    : text;
}

function maskObject(members: JsonObject, secretName: string, label: string): JsonObject {
  const entries = Object.entries(members).map(([key, item]) => {
    const siblingName = findSiblingName(key, members);
    const name = siblingName || key;
    const itemSecretName = matchSecretKey(name) || (tables.METADATA_KEYS.has(name) ? "" : secretName);
    const itemLabel = tables.VALUE_KEYS.has(key) && !siblingName ? label : matchLabel(name);
    return [maskText(key), maskValue(item, itemSecretName, itemLabel)];
  });
  return Object.fromEntries(entries);
}

function maskArray(items: unknown[], secretName: string, label: string): unknown[] {
  return items.map((_, index) => {
    const previousItem = items[index - 1];
    const name = typeof previousItem === "string" ? previousItem : "";
    const isOption = name.length <= NAME_SUFFIX_LENGTH && tables.OPTION_OR_HEADER.test(name);
    const itemSecretName = (isOption && matchSecretKey(name)) || secretName;
    return maskValue(maskShortOption(items, index), itemSecretName, matchLabel(name) || label);
  });
}

/** Returns `items[index]`, masked if it is the password in an argument list such as ["mysql", "-pSECRET"]. */
function maskShortOption(items: unknown[], index: number): unknown {
  const item = items[index];
  const followsOption = items[index - 1] === "-p" || items[index - 1] === "-a";
  if (!index || typeof item !== "string" || !(item.startsWith("-p") || followsOption)) return item;
  const words = [items[0], ...items.slice(Math.max(1, index - tables.MAX_PRECEDING_ARGUMENTS), index)].filter(
    (word): word is string => typeof word === "string" && word.length <= tables.MAX_LABEL_LENGTH,
  );
  return maskAfterPrefix(words.map((word) => `${word} `).join(""), item, maskText);
}

/** Returns `text` as `mask` leaves it when it follows `prefix`. */
function maskAfterPrefix(prefix: string, text: string, mask: (text: string) => string): string {
  const masked = mask(prefix + text);
  return masked.startsWith(prefix) ? masked.slice(prefix.length) : MASK;
}

function matchLabel(name: string): string {
  return name.length <= tables.MAX_LABEL_LENGTH && hasSecretLikeName(name) ? name : "";
}

function matchSecretKey(key: string): string {
  const suffix = key.slice(-NAME_SUFFIX_LENGTH);
  return tables.SECRET_KEY.test(suffix) ? suffix : "";
}
