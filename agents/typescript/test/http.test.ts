import assert from "node:assert/strict";
import { Readable } from "node:stream";
import { test } from "node:test";

import { findEndpoint } from "../src/http/endpoints.ts";
import { ResponseReader } from "../src/http/response-reader.ts";
import { ShapeBuilder } from "../src/http/shape.ts";
import { flush, init, instrumentFetch, run } from "../src/index.ts";
import { CHAT_URL, startTracker } from "./fake-tracker.ts";

function buildFrame(content) {
  return `data: ${JSON.stringify({ choices: [{ index: 0, delta: { content } }] })}\r\n\r\n`;
}

test("a shape has no text, and its content can be restored", () => {
  const toolUse = { type: "tool_use", name: "private", input: { private: 1, type: "private" } };
  const body = {
    model: "m",
    messages: [
      { role: "user", content: "private é😀" },
      { role: "assistant", content: [toolUse] },
    ],
  };
  const builder = new ShapeBuilder();
  const shape = builder.buildShape(body);
  assert.doesNotMatch(JSON.stringify(shape), /private/);
  assert.deepEqual(shape.messages[0], { role: "user", content: "<<0:10:14>>" });
  assert.deepEqual(JSON.parse(builder.restoreContent(shape)), body);
});

test("a stream's deltas are merged at any chunk boundary", () => {
  const text = ["a", 'b"finish_reason":"length"', "c", "d"].map(buildFrame).join("");
  for (const chunks of [[text], [...text]]) {
    const reader = new ResponseReader();
    const frames = chunks.flatMap((chunk) => [...reader.readFrames(chunk)]);
    assert.equal(frames.map((frame) => frame.text).join(""), text);
    const contents = reader.events.map((event) => event.choices[0].delta.content);
    assert.deepEqual(contents, ['ab"finish_reason":"length"cd', ""]);
    assert.equal(reader.isTruncated, false);
  }
});

test("steps are spooled during an outage, and a later client sends them once", async (context) => {
  const tracker = await startTracker(context);
  tracker.isDown = true;
  await run("bot", () => "done");
  assert.equal(await flush(), false);
  init({ url: "" });
  tracker.isDown = false;
  init(tracker.options);
  assert.equal(await flush(), true);
  assert.deepEqual(
    tracker.steps.map((step) => step.output),
    ["done"],
  );
});

test("a mask function that throws drops the content and keeps the step", async (context) => {
  const tracker = await startTracker(context);
  init({ ...tracker.options, mask: () => assert.fail() });
  assert.equal(await run("bot", () => "private"), "private");
  await flush();
  assert.deepEqual(
    tracker.steps.map((step) => [step.name, step.output]),
    [["bot", undefined]],
  );
});

test("a POST that is not a model call passes unchanged and unrecorded", async (context) => {
  const tracker = await startTracker(context);
  const options = { method: "POST", body: '{"answer": 5}' };
  const stub = context.mock.fn(async () => new Response("ok"));
  await instrumentFetch(stub)("http://127.0.0.1/survey/responses", options);
  await instrumentFetch(stub)("http://127.0.0.1/model/churn/invoke", options);
  await flush();
  assert.equal(stub.mock.calls[0].arguments[1], options);
  assert.deepEqual(tracker.steps, []);
});

test("a call that names no model, or has only Bedrock's model id or input, is recognized", () => {
  const calls = {
    "/v1/chat/completions": { messages: [] },
    "/model/us.meta.llama3-1-8b-instruct-v1%3A0/invoke": { prompt: "Hello" },
    "/model/alias/converse": { messages: [] },
  };
  for (const [path, body] of Object.entries(calls)) {
    assert.ok(findEndpoint(new URL(path, "http://127.0.0.1"), new Headers()).isModelCall(body), path);
  }
});

test("a server that rejects the usage option gets the request without it, with its numbers intact", async (context) => {
  const tracker = await startTracker(context);
  const bodies = [];
  const fetch = instrumentFetch(async (_, { body }) => {
    bodies.push(body);
    return new Response(buildFrame("a"), { status: body.includes("include_usage") ? 400 : 200 });
  });
  const body = '{"model":"m","messages":[],"stream":true,"seed":9007199254740993}';
  for (const url of [CHAT_URL, `${CHAT_URL}?key=private`]) {
    assert.equal(await (await fetch(url, { method: "POST", body })).text(), buildFrame("a"));
  }
  await flush();
  assert.deepEqual(bodies, [`${body.slice(0, -1)},"stream_options":{"include_usage":true}}`, body, body]);
  assert.deepEqual(
    tracker.steps.map((step) => step.exchange.request.url),
    [CHAT_URL, CHAT_URL],
  );
});

test("a shape omits the code that a provider's tool runs, and keeps an error's code", () => {
  const body = { output: [{ type: "code_interpreter_call", code: "private" }], error: { code: "busy", message: "" } };
  const shape = new ShapeBuilder().buildShape(body);
  assert.doesNotMatch(JSON.stringify(shape), /private/);
  assert.deepEqual(shape.error, body.error);
});

test("a response whose body is a Node.js stream is read without being cloned", async (context) => {
  const tracker = await startTracker(context);
  const headers = new Headers({ "content-type": "application/json" });
  for (const status of [200, 429]) {
    const body = Readable.from([Buffer.from('{"id": "reply"}')]);
    // The clone of node-fetch blocks once the unread original has filled its buffer.
    const fetch = instrumentFetch(async () => ({ ok: status === 200, status, headers, body, clone: assert.fail }));
    const response = await fetch(CHAT_URL, { method: "POST", body: '{"model":"m","messages":[]}' });
    assert.deepEqual([response.status, await response.json()], [status, { id: "reply" }]);
  }
  await flush();
  assert.deepEqual(tracker.steps[0].exchange.response.events, [{ id: "reply" }]);
  assert.equal(tracker.steps[1].error_message, '{"id": "reply"}');
});

test("paid steps whose combined request is too large are sent separately", async (context) => {
  const tracker = await startTracker(context);
  const fetch = instrumentFetch(async () => Response.json({}));
  tracker.isDown = true;
  await Promise.all([1, 2].map(() => fetch(CHAT_URL, { method: "POST", body: '{"model":"m","messages":[]}' })));
  assert.equal(await flush(), false);
  Object.assign(tracker, { isDown: false, maxStepCount: 1 });
  assert.equal(await flush(), true);
  assert.equal(tracker.steps.length, 2);
});
