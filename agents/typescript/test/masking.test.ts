import assert from "node:assert/strict";
import { test } from "node:test";

import vectors from "../../../tests/vectors/masking.json" with { type: "json" };
import { maskJson } from "../src/masking/masker.ts";
import { maskPersonalData } from "../src/masking/personal-data.ts";
import { maskText } from "../src/masking/secrets.ts";
import { serializeValue } from "../src/masking/serialization.ts";

const OPTIONS = { maskPersonalData: false };

test("the shared text vectors are masked as expected, also inside JSON", () => {
  for (const { input, expected } of vectors.text) {
    assert.equal(maskText(input), expected);
    assert.equal(JSON.parse(maskJson(JSON.stringify(input), OPTIONS)), expected);
  }
});

test("the shared JSON vectors are masked as expected", () => {
  for (const { input, expected } of vectors.json) {
    assert.deepEqual(JSON.parse(maskJson(JSON.stringify(input), OPTIONS)), expected);
  }
});

test("the shared personal data vectors are masked as expected", () => {
  for (const { input, expected } of vectors.personal_data) assert.equal(maskPersonalData(input), expected);
});

test("values that JSON cannot represent are serialized without an error", () => {
  const value = { count: 1n, map: new Map([["a", new Set([1])]]), bytes: Buffer.alloc(3), error: new TypeError("no") };
  value.self = value;
  assert.deepEqual(JSON.parse(serializeValue(value)), {
    count: "1",
    map: { a: [1] },
    bytes: "<3 bytes>",
    error: "TypeError: no",
    self: "… [cut: it contains itself]",
  });
  assert.equal(serializeValue({ toJSON: () => assert.fail() }), '"<object>"');
});

test("a long or deep value is truncated, and leaves no part of a secret", () => {
  const json = serializeValue(`${"a ".repeat(23_995)}sk-Zq7Xw2Lp9Rt4Vb6Nm1Kd8Hs3 ${"b".repeat(30_000)}`);
  assert.ok(json.length < 50_000);
  assert.doesNotMatch(json, /sk-/);
  assert.match(serializeValue(JSON.parse("[".repeat(500) + "]".repeat(500))), /^\[{32}"… \[cut: nested too deeply\]"/);
});
