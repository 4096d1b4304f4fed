/** Applies all of the masking that `init` was asked for: secrets, then personal data, then the `mask` function. */

import type { Config } from "../config.ts";
import { MASK } from "../generated/patterns.ts";
import { isObject } from "../json.ts";
import { isPersonalValue, maskPersonalData } from "./personal-data.ts";
import { mayContainSecret } from "./prefilter.ts";
import { maskValue } from "./secrets.ts";

export type MaskingOptions = Pick<Config, "mask" | "maskPersonalData">;

/** Masks a JSON document. It is parsed only if masking may change it. Throws if `options.mask` fails. */
export function maskJson(json: string, options: MaskingOptions): string {
  const hasSecret = mayContainSecret(json);
  if (!hasSecret && !options.mask && !options.maskPersonalData) return json;
  const value: unknown = JSON.parse(json);
  return JSON.stringify(applyCustomMasking(hasSecret ? maskValue(value) : value, options));
}

/** Masks the personal data in parsed JSON, and applies `options.mask` to its strings and keys. */
export function applyCustomMasking(value: unknown, options: MaskingOptions, key = ""): unknown {
  if (!options.mask && !options.maskPersonalData) return value;
  if (Array.isArray(value)) return value.map((item) => applyCustomMasking(item, options, key));
  if (isObject(value)) {
    const entries = Object.entries(value).map(([name, item]) => [
      applyCustomMasking(name, options),
      applyCustomMasking(item, options, name),
    ]);
    return Object.fromEntries(entries);
  }
  if (options.maskPersonalData && isPersonalValue(key, value)) return MASK;
  if (typeof value !== "string") return value;
  const text = options.maskPersonalData ? maskPersonalData(value) : value;
  const masked: unknown = options.mask ? options.mask(text) : text;
  if (typeof masked !== "string") throw new TypeError(`mask must return a string, not ${typeof masked}.`);
  return masked;
}
