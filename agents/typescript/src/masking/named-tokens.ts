/**
 * The general rule: a secret-like name, closely followed by a high-entropy token, in any syntax.
 *
 * `runtab/core/redaction/named_tokens.py` describes it. The shared test vectors keep the two equal.
 */

import { MIN_LONG_LENGTH } from "../generated/entropy.ts";
import * as patterns from "../generated/named-tokens.ts";
import { MASK, NAME_SUFFIX_LENGTH, NON_SECRET_TOKEN_NAME } from "../generated/patterns.ts";
import { NAMED_TOKEN_PREFILTER } from "../generated/rules.ts";
import { isHighEntropy, isIdOrHash, isPasswordLike, isPrefixedId } from "./entropy.ts";
import { getGroup } from "./rules.ts";

type NameKind = "password" | "secret" | "ambiguous" | "bareKey";

interface TokenContext {
  /** Only connecting words lie between the name and the token. */
  isValue: boolean;
  isAssigned: boolean;
  /** The token is quoted or its name is a variable, so it is not a word of a sentence. */
  isExplicit: boolean;
}

export function maskNamedTokens(text: string): string {
  let masked = "";
  let copiedUntil = 0;
  for (let name = findName(text, 0); name; name = findName(text, Math.max(name.index + 1, copiedUntil))) {
    const contextStart = Math.max(0, name.index - patterns.MAX_QUALIFIER_LENGTH);
    const context = text.slice(contextStart, name.index + name[0].length + patterns.MAX_DISTANCE);
    const span = findToken(name);
    if (span && NAMED_TOKEN_PREFILTER.test(context)) {
      masked += text.slice(copiedUntil, span[0]) + MASK;
      copiedUntil = span[1];
    }
  }
  return masked + text.slice(copiedUntil);
}

export function hasSecretLikeName(label: string): boolean {
  return findName(label, 0) !== null;
}

function findName(text: string, start: number): RegExpExecArray | null {
  return matchFrom(patterns.NAME, text, start);
}

/** Returns undefined if the text around the keyword shows that it names no secret. */
function classifyName(name: RegExpExecArray): NameKind | undefined {
  const keyword = getGroup(name, "keyword").toLowerCase();
  const prefix = name.input.slice(Math.max(0, name.index - NAME_SUFFIX_LENGTH), name.index);
  if (keyword === "token" && NON_SECRET_TOKEN_NAME.test(prefix + keyword)) return undefined;
  const kind = patterns.PASSWORD_STEMS.some((stem) => keyword.startsWith(stem)) ? "password" : "secret";
  if (!getGroup(name, "short")) return kind;
  const qualifier = patterns.QUALIFIER.exec(prefix.slice(-patterns.MAX_QUALIFIER_LENGTH));
  const isCompound = qualifier !== null && getGroup(qualifier, "joiner") !== " ";
  if (keyword.startsWith("key")) {
    const qualifierWord = qualifier ? getGroup(qualifier, "word").toLowerCase() : "";
    if (patterns.NON_SECRET_KEY_QUALIFIER_SET.has(qualifierWord)) return undefined;
    const secretQualifiers = [...patterns.SECRET_QUALIFIERS, ...patterns.POSSESSIVES];
    const isSecretKey = isCompound || secretQualifiers.includes(qualifierWord) || name[0] === "KEY";
    return isSecretKey ? "secret" : "bareKey";
  }
  return isCompound ? kind : "ambiguous";
}

/** Returns the span of the secret that follows `name`, if there is one. */
function findToken(name: RegExpExecArray): [number, number] | undefined {
  const suffixWords = splitName(getGroup(name, "suffix"));
  const kind = suffixWords.isDisjointFrom(patterns.METADATA_SET) ? classifyName(name) : undefined;
  if (!kind) return undefined;
  const text = name.input;
  const isVariable = name[0] === name[0].toUpperCase();
  let position = name.index + name[0].length;
  const examinedText = text.slice(0, position + patterns.MAX_DISTANCE);
  let isValue = isVariable || suffixWords.isSubsetOf(patterns.CONNECTOR_SET);
  let isAssigned = false;
  let isStated = false;
  let canState = (kind === "password" || kind === "secret") && suffixWords.isDisjointFrom(patterns.IDENTIFIED_SET);
  let hasCrossedBoundary = false;
  let unrelatedCount = 0;

  for (let index = 0; index < patterns.MAX_WORDS; index++) {
    const match = matchFrom(patterns.WORD, examinedText, position);
    if (!match) return undefined;
    const separator = getGroup(match, "separator");
    if (patterns.END_OF_CONTEXT.test(separator)) return undefined;
    position += match[0].length;
    const word = trimPeriods(getGroup(match, "word"));
    const lowercaseWord = word.toLowerCase();
    const isQuoted = /["']$/.test(separator);
    const hasNewline = patterns.NEWLINE.test(separator);
    const hasAssignment = Boolean(getGroup(match, "assignment"));
    isAssigned ||= isQuoted || /[:=]/.test(separator) || (isVariable && !hasNewline);
    isValue ||= isQuoted && separator.includes(" = ") && !hasCrossedBoundary;
    if (canState && !hasCrossedBoundary) {
      isStated ||= patterns.COPULAS.includes(lowercaseWord) || patterns.STATING_OPERATOR.test(separator);
    }
    if (patterns.FIELD_BOUNDARY.test(separator)) {
      hasCrossedBoundary = true;
      isValue &&= isAssigned;
    }
    if (word.startsWith("//") || patterns.METADATA_SET.has(lowercaseWord)) return undefined;
    if (patterns.CONNECTOR_SET.has(lowercaseWord) || (hasNewline && /^\d{1,6}$/.test(word))) {
      isValue ||= ["value", "default", "string"].includes(lowercaseWord);
      continue;
    }
    if (word === MASK) {
      const followingText = text.slice(position, position + 20).replace(/^["' ]+/, "");
      if (followingText.replaceAll('\\"', "").search(patterns.FIELD_BOUNDARY) === 0) return undefined;
      isValue = hasAssignment || getGroup(name, "keyword").toLowerCase() === "authorization";
      isStated = !isQuoted && matchFrom(patterns.OPENING_QUOTE, text, position) !== null;
      hasCrossedBoundary = true;
      continue;
    }
    if (hasAssignment && hasCrossedBoundary && !isHighEntropy(word)) return undefined;
    const isFunction = word.includes(".") && text.startsWith("(", position);
    const isStatedSecret = isStated && isHighEntropy(word) && !isPrefixedId(word);
    const isNearbySecret =
      unrelatedCount <= patterns.MAX_UNRELATED_WORDS &&
      isSecret(word, kind, { isValue, isAssigned, isExplicit: isQuoted || isVariable });
    if ((isStatedSecret || isNearbySecret) && !isFunction) {
      return getTokenSpan(text, match.index + separator.length, isQuoted);
    }
    unrelatedCount++;
    const endsSentence = word !== getGroup(match, "word");
    if (endsSentence || (index && kind === "bareKey")) break;
    isValue = false;
    isStated = false;
    canState &&= splitName(word).isDisjointFrom(patterns.IDENTIFIED_SET);
  }
  return undefined;
}

/** Returns the lowercase words of a snake_case or camelCase `name`. */
function splitName(name: string): Set<string> {
  return new Set(name.match(patterns.NAME_PART)?.map((word) => word.toLowerCase()));
}

function isSecret(token: string, kind: NameKind, context: TokenContext): boolean {
  if (context.isValue && kind !== "bareKey" && (kind !== "ambiguous" || context.isAssigned)) {
    return (kind === "password" && context.isExplicit && isPasswordLike(token)) || isHighEntropy(token);
  }
  const minLength = kind === "bareKey" ? patterns.MIN_LENGTH_AFTER_KEY : MIN_LONG_LENGTH;
  return token.length >= minLength && isHighEntropy(token) && !isIdOrHash(token);
}

/** Returns the span of the whole token, which may continue past the examined text or up to a closing quote. */
function getTokenSpan(text: string, start: number, isQuoted: boolean): [number, number] {
  const quotedMatch = isQuoted ? matchFrom(patterns.QUOTED_TOKEN, text, start) : null;
  const token = (quotedMatch ?? matchFrom(patterns.WHOLE_TOKEN, text, start))?.[0] ?? "";
  return [start, start + (isQuoted ? token : trimPeriods(token)).length];
}

function trimPeriods(word: string): string {
  return word.replace(/(?<!\.)\.+$/, "");
}

function matchFrom(pattern: RegExp, text: string, start: number): RegExpExecArray | null {
  pattern.lastIndex = start;
  return pattern.exec(text);
}
