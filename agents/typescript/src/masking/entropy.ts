/** Distinguishes a randomly generated token from words, identifiers, dates and versions. */

import { isUtf8 } from "node:buffer";

import * as patterns from "../generated/entropy.ts";

const MIN_PASSWORD_LENGTH = 6;

export function isHighEntropy(token: string): boolean {
  const length = token.length;
  if (length < patterns.MIN_RANDOM_LENGTH || /\P{ASCII}/u.test(token) || patterns.DATE_OR_NUMBER.test(token)) {
    return false;
  }
  if (patterns.HEXADECIMAL.test(token)) return length >= patterns.MIN_LONG_LENGTH;
  if (sumMatchLengths(token, patterns.CAPITALIZED_WORD) > length * 0.8) return false;
  const changeCount = token.match(patterns.CLASS_CHANGE)?.length ?? 0;
  if (/\d/.test(token)) return changeCount >= Math.max(3, length / 6) || patterns.LONG_ALPHANUMERIC_RUN.test(token);
  if (isBasicCredentials(token)) return true;
  if (length < patterns.MIN_LONG_LENGTH) return false;
  const hasFewVowels = sumMatchLengths(token, patterns.VOWEL) < length * 0.28;
  if (isAlphabetic(token) && hasFewVowels && patterns.CONSONANT_RUN.test(token)) return true;
  return changeCount >= length / 5 && sumMatchLengths(token, patterns.WORD) < length * 0.75;
}

export function isIdOrHash(token: string): boolean {
  return patterns.HEXADECIMAL.test(token) || isPrefixedId(token);
}

export function isPrefixedId(token: string): boolean {
  return patterns.PREFIXED_ID.test(token);
}

/** Returns whether `token` mixes letters and digits as a chosen password does. */
export function isPasswordLike(token: string): boolean {
  const hasBoth = /\d/.test(token) && /\p{L}/u.test(token);
  const isPathOrNumber = /^[/~$]/.test(token) || patterns.DATE_OR_NUMBER.test(token);
  return hasBoth && token.length >= MIN_PASSWORD_LENGTH && !isPathOrNumber;
}

/** Returns whether `token` is `user:password` in padded base64. */
export function isBasicCredentials(token: string): boolean {
  const digits = token.replace(/[^A-Za-z0-9+/]/g, "");
  const missingCount = (4 - (digits.length % 4)) % 4;
  const decoded = Buffer.from(digits, "base64");
  return missingCount < 3 && token.endsWith("=".repeat(missingCount)) && isUtf8(decoded) && decoded.includes(":");
}

export function isAlphabetic(text: string): boolean {
  return /^\p{L}+$/u.test(text);
}

function sumMatchLengths(text: string, pattern: RegExp): number {
  return text.match(pattern)?.join("").length ?? 0;
}
