/**
 * Finds the text that masking cannot change, which is nearly all of it.
 *
 * V8 tries each alternative of a pattern at each offset. One pass over the text's trigrams selects the few that can match.
 */

import { COARSE_PREFILTERS } from "../generated/rules.ts";

const SYMBOL_BITS = 6;
const TRIGRAM_MASK = 2 ** (3 * SYMBOL_BITS) - 1;
const ASCII_MASK = 0x7f;

/** For each ASCII code, a number that is equal in both letter cases, or 0 if no n-gram has the character. */
const symbolByCode = new Uint8Array(ASCII_MASK + 1);
/** For each trigram, a bit for each prefilter that has it. Prefilters whose indexes differ by 32 share a bit. */
const prefilterBitsByTrigram = new Int32Array(TRIGRAM_MASK + 1);

const alphabet = [...new Set(COARSE_PREFILTERS.flatMap(({ ngrams }) => ngrams).join(""))];
for (const [index, character] of alphabet.entries()) {
  symbolByCode[character.charCodeAt(0)] = index + 1;
  symbolByCode[character.toUpperCase().charCodeAt(0)] = index + 1;
}
for (const [index, { ngrams }] of COARSE_PREFILTERS.entries()) {
  for (const ngram of ngrams) {
    // A shorter n-gram can follow any characters.
    const stride = 2 ** (ngram.length * SYMBOL_BITS);
    for (
      let trigram = Buffer.from(ngram).reduce((bits, code) => appendCode(bits, code), 0);
      trigram <= TRIGRAM_MASK;
      trigram += stride
    ) {
      prefilterBitsByTrigram[trigram]! |= 1 << index;
    }
  }
}

/** Returns false if masking cannot change `text`, which is plain text or a JSON document. */
export function mayContainSecret(text: string): boolean {
  let prefilterBits = 0;
  for (let offset = 0, trigram = 0; offset < text.length; offset++) {
    trigram = appendCode(trigram, text.charCodeAt(offset));
    prefilterBits |= prefilterBitsByTrigram[trigram]!;
  }
  if (!prefilterBits) return false;
  for (let index = 0; index < COARSE_PREFILTERS.length; index++) {
    if (prefilterBits & (1 << index) && COARSE_PREFILTERS[index]!.pattern.test(text)) return true;
  }
  return false;
}

function appendCode(trigram: number, code: number): number {
  return ((trigram << SYMBOL_BITS) | symbolByCode[code & ASCII_MASK]!) & TRIGRAM_MASK;
}
