/** Applies the generated patterns of secrets, with the checks that reject their false positives. */

import * as patterns from "../generated/patterns.ts";
import { RULES } from "../generated/rules.ts";
import { isAlphabetic, isBasicCredentials, isHighEntropy } from "./entropy.ts";

type Match = RegExpExecArray;

const CHECKS: Record<(typeof RULES)[number]["check"], (match: Match) => boolean> = {
  bool: () => true,
  has_jwt_payload: (match) => Boolean(getGroup(match, "payload")),
  is_basic_credentials: (match) => isBasicCredentials(getGroup(match, "secret")),
  is_named_random_token: (match) => CHECKS.is_named_secret(match) && CHECKS.is_random_token(match),
  is_named_secret: (match) => isSecretValue(getNameSuffix(match), getGroup(match, "secret")),
  is_passphrase: (match) => !patterns.PLACEHOLDER_VALUES.has(getGroup(match, "secret").split(" ", 1).join("")),
  is_password_with_port_syntax: (match) =>
    !/(https?|docker|oci)$/.test(getGroup(match, "scheme")) || isHighEntropy(getGroup(match, "secret")),
  is_random_token: (match) => isHighEntropy(getGroup(match, "secret")),
  is_secret_on_next_line: isSecretOnNextLine,
  is_unquoted_password: (match) => !getGroup(match, "key_quote") && isPassword(getGroup(match, "secret")),
};

/** Replaces the `secret` group of each accepted match of each rule, in order. */
export function applyRules(text: string): string {
  for (const rule of RULES) {
    let masked = "";
    let copiedUntil = 0;
    for (let match = rule.pattern.exec(text); match; match = rule.pattern.exec(text)) {
      if (!CHECKS[rule.check](match)) continue;
      const [start, end] = getSpan(match, "secret");
      masked += text.slice(copiedUntil, start) + patterns.MASK;
      copiedUntil = end;
    }
    text = masked + text.slice(copiedUntil);
  }
  return text;
}

/** Returns whether `value` is a secret, given that its `name` suggests one. */
export function isSecretValue(name: string, value: string): boolean {
  if (/token$/i.test(name)) return !patterns.NON_SECRET_TOKEN_NAME.test(name) && patterns.OPAQUE_TOKEN.test(value);
  return !patterns.PLACEHOLDER_VALUES.has(value.toLowerCase());
}

export function getGroup(match: Match, name: string): string {
  return match.groups?.[name] ?? "";
}

function getSpan(match: Match, name: string): [number, number] {
  return match.indices?.groups?.[name] ?? [match.index, match.index + match[0].length];
}

/** Returns the `name` group with the text before it, so that `page_token` is distinguishable from `token`. */
function getNameSuffix(match: Match): string {
  const [, end] = getSpan(match, "name");
  return match.input.slice(Math.max(0, end - patterns.NAME_SUFFIX_LENGTH), end);
}

/** Distinguishes a multi-word password from a sentence about one, and from code. */
function isPassword(line: string): boolean {
  const [firstWord = "", secondWord = ""] = line.split(" ", 2);
  const hasMoreWords = isAlphabetic(firstWord) && /^[\p{L}\p{N}]/u.test(secondWord);
  const bareWord = firstWord.replace(/(?<![,;])[,;]+$/, "").toLowerCase();
  const isPlaceholder = !hasMoreWords && patterns.PLACEHOLDER_VALUES.has(bareWord);
  return !isPlaceholder && !patterns.SENTENCE_OR_CODE.test(line);
}

function isSecretOnNextLine(match: Match): boolean {
  const name = getNameSuffix(match);
  const line = getGroup(match, "first_line").trim();
  const isPasswordName = /^pass/i.test(getGroup(match, "name"));
  if (getGroup(match, "block")) return line === patterns.MASK || isSecretValue(name, line);
  if (!getGroup(match, "nested")) {
    const isValue = /\d/.test(line) || (isPasswordName && isAlphabetic(line));
    return isValue && !line.includes(" ") && line.length >= 6 && isSecretValue(name, line);
  }
  if (line.includes(" ") && !getGroup(match, "quote")) return isPasswordName && isPassword(line);
  return isSecretValue(name, line);
}
