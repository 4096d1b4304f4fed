/** Masks email addresses, phone numbers and payment card numbers. */

import { MASK } from "../generated/patterns.ts";
import * as patterns from "../generated/personal-data.ts";

export function maskPersonalData(text: string): string {
  return (/@|%40/.test(text) ? text.replace(patterns.EMAIL, MASK) : text)
    .replace(patterns.CARD, (number) => (hasLuhnChecksum(number) ? MASK : number))
    .replace(patterns.PHONE, MASK)
    .replace(patterns.LABELED_PHONE, `$<group1>${MASK}`);
}

/** Returns whether a JSON value is a card number stored as a number, or a phone number according to its `key`. */
export function isPersonalValue(key: string, value: unknown): boolean {
  const text = String(value);
  if (typeof value === "number" && text.match(patterns.CARD)?.[0] === text && hasLuhnChecksum(text)) return true;
  return patterns.PHONE_KEY.test(key.slice(-patterns.MAX_KEY_SUFFIX_LENGTH)) && patterns.PHONE_VALUE.test(text);
}

function hasLuhnChecksum(number: string): boolean {
  const digits = Array.from(number.replace(/\D/g, ""), Number).toReversed();
  const terms = digits.map((digit, index) => (index % 2 ? 2 * digit - (digit > 4 ? 9 : 0) : digit));
  return terms.reduce((sum, term) => sum + term, 0) % 10 === 0;
}
