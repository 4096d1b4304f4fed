import assert from "node:assert/strict";
import { beforeEach, describe, test } from "node:test";

import { createAnthropic } from "@ai-sdk/anthropic";
import { openai as openaiProvider } from "@ai-sdk/openai";
import Anthropic from "@anthropic-ai/sdk";
import { generateText, stepCountIs, streamText, tool } from "ai";
import OpenAI from "openai";
import { defineTool, init, run, zodToToolParameters } from "runtab";
import { z } from "zod";

import * as support from "./support.ts";

const { buildChatRequest, buildPrompt, catchRefusal, getBill, getSteps } = support;
const SECRET = "sk-Zq7Xw2Lp9Rt4Vb6Nm1Kd8Hs3"; // fake
// Of one second of 16-bit mono audio at 8 kHz.
const WAV_HEADER = "52494646a43e000057415645666d74201000000001000100401f0000803e00000200100064617461803e0000";

// Constructed before `init`.
const openai = new OpenAI();
const anthropic = new Anthropic();
const anthropicProvider = createAnthropic({ baseURL: `${process.env.ANTHROPIC_BASE_URL}/v1` });

async function joinStream(stream, getText) {
  return (await Array.fromAsync(await stream, getText)).join("");
}

function buildMessagesRequest(prompt) {
  return { model: "claude-sonnet-4-6", max_tokens: 500, messages: [{ role: "user", content: prompt }] };
}

function buildChat(prompt) {
  return { model: "gpt-4o", messages: [{ role: "user", content: prompt }] };
}

async function readAiStream(options) {
  for await (const part of streamText({ ...options, onError() {} }).fullStream) {
    if (part.type === "error") throw part.error;
    if (part.type === "text-delta") options.text = (options.text ?? "") + part.text;
  }
  return options.text;
}

async function callGemini(prompt) {
  const url = `${process.env.GOOGLE_GEMINI_BASE_URL}/v1beta/models/gemini-2.5-pro:streamGenerateContent?alt=sse`;
  const body = JSON.stringify({ contents: [{ role: "user", parts: [{ text: prompt }] }] });
  const text = await (await fetch(new Request(url, { method: "POST", body }))).text();
  const events = text.match(/(?<=^data: ).*/gm).map((data) => JSON.parse(data));
  return events.flatMap((event) => event.candidates[0].content.parts.map((part) => part.text)).join("");
}

const CALLS = {
  "openai-chat": async (prompt) => (await openai.chat.completions.create(buildChat(prompt))).choices[0].message.content,
  "openai-chat-stream": (prompt) =>
    joinStream(
      openai.chat.completions.create({ ...buildChat(prompt), stream: true }),
      (chunk) => chunk.choices[0].delta.content,
    ),
  "openai-responses": async (input) => (await openai.responses.create({ model: "gpt-5", input })).output_text,
  "openai-responses-stream": (input) =>
    joinStream(openai.responses.create({ model: "gpt-5", input, stream: true }), (event) => event.delta),
  anthropic: async (prompt) => (await anthropic.messages.create(buildMessagesRequest(prompt))).content[0].text,
  "anthropic-stream": (prompt) =>
    joinStream(
      anthropic.messages.create({ ...buildMessagesRequest(prompt), stream: true }),
      (event) => event.delta?.text,
    ),
  "ai-openai": async (prompt) => (await generateText({ model: openaiProvider("gpt-4o"), prompt })).text,
  "ai-openai-stream": (prompt) => readAiStream({ model: openaiProvider.chat("gpt-4o"), prompt }),
  "ai-anthropic-stream": (prompt) =>
    readAiStream({ model: anthropicProvider("claude-sonnet-4-6"), prompt, maxOutputTokens: 500 }),
  "gemini-stream": callGemini,
};

describe("model clients", () => {
  beforeEach(() => init());

  for (const [label, call] of Object.entries(CALLS)) {
    test(`${label} is recorded as billed with masked content, then refused once`, async () => {
      const text = `Use ${SECRET} né.`;
      const prompt = buildPrompt(label, { text, output_tokens: 100, cache_read_tokens: 20 });
      const runId = await run(label, async ({ id }) => {
        assert.equal(await call(prompt), text);
        await run(label, { budgetUsd: 0.00001 }, async () => {
          assert.equal((await catchRefusal(call(prompt))).reason, "limit");
        });
        return id;
      });

      await support.assertRecordedAsBilled(label);
      assert.equal((await getBill(label)).bodies.length, 1);
      const modelSteps = (await getSteps(runId)).filter((step) => step.kind === "model");
      assert.deepEqual(
        modelSteps.map((step) => step.status),
        ["ok", "stopped"],
      );
      assert.deepEqual(modelSteps[0].input, [{ role: "user", content: prompt.replace(SECRET, "[masked]") }]);
      assert.deepEqual(modelSteps[0].output, [{ role: "assistant", content: "Use [masked] né." }]);
    });
  }

  test("an AI SDK agent that loops is stopped within its budget, with its tool calls recorded", async () => {
    await support.createBudget("looper", "0.05");
    init();
    const inputSchema = z.object({ query: z.string() });
    const definition = { name: "search", description: "Search", parameters: zodToToolParameters(inputSchema) };
    const tools = { search: tool({ inputSchema, execute: defineTool(definition, ({ query }) => `No ${query}.`) }) };
    const prompt = buildPrompt("looper", {
      output_tokens: 300,
      tool_calls: [{ name: "search", arguments: { query: "tides" } }],
    });
    const options = { model: openaiProvider.chat("gpt-4o"), prompt, tools, stopWhen: stepCountIs(5) };
    let runId;
    const loop = run("looper", async ({ id }) => {
      runId = id;
      for (;;) await generateText(options);
    });

    await catchRefusal(loop);
    const { usd } = await getBill("looper");
    assert.ok(usd >= 0.045 && usd <= 0.05, `The bill is $${usd}.`);
    await support.assertRecordedAsBilled("looper");
    const [, firstCall, toolCall, secondCall] = await getSteps(runId);
    assert.equal(firstCall.output[0].tool_calls[0].name, "search");
    assert.deepEqual([toolCall.input, toolCall.output], [{ query: "tides" }, "No tides."]);
    assert.deepEqual(
      secondCall.input.map((message) => message.role),
      ["assistant", "tool"],
    );
  });

  test("a run unwraps the refusal that a client's stream helper wraps", async () => {
    const request = buildMessagesRequest(buildPrompt("helper"));
    await catchRefusal(run("helper", { budgetUsd: 0 }, () => anthropic.messages.stream(request).finalText()));
  });

  test("embeddings, speech and a form upload are recorded as billed", async () => {
    await run("embeddings", () =>
      openai.embeddings.create({ model: "text-embedding-3-small", input: buildPrompt("embeddings") }),
    );
    await support.assertRecordedAsBilled("embeddings");
    const input = `${buildPrompt("speech")} é😀`;
    await run("speech", async () =>
      (await openai.audio.speech.create({ model: "tts-1", voice: "alloy", input })).bytes(),
    );
    await support.assertRecordedAsBilled("speech");
    const file = new File([Buffer.from(WAV_HEADER, "hex"), new Uint8Array(16_000)], "clip.wav");
    const request = { model: "whisper-1", file, prompt: buildPrompt("transcription") };
    await run("transcription", { budgetUsd: 1 }, () => openai.audio.transcriptions.create(request));
    assert.ok(Number((await support.getTotals("transcription")).cost_usd) > 0);
  });

  test("a dropped stream is settled with its real usage", async () => {
    await run("dropped", () => openai.chat.completions.create(buildChatRequest("dropped", {}, { stream: true })));
    await support.waitUntil(async () => Number((await support.getTotals("dropped")).cost_usd));
    await support.assertRecordedAsBilled("dropped");
  });

  test("with captureContent off, the cost is exact and no text is stored", async () => {
    init({ captureContent: false });
    const runId = await run("private", async ({ id }) => {
      await CALLS["openai-chat-stream"](buildPrompt("private", { text: "Confidential" }));
      return id;
    });
    await support.assertRecordedAsBilled("private");
    assert.doesNotMatch(JSON.stringify(await getSteps(runId)), /Confidential/);
  });

  test("a mask function that replaces every text leaves the cost exact", async () => {
    init({ mask: () => "hidden" });
    const runId = await run("masked", async ({ id }) => {
      await CALLS["anthropic-stream"](buildPrompt("masked"));
      return id;
    });
    await support.assertRecordedAsBilled("masked");
    assert.deepEqual((await getSteps(runId))[1].output, [{ role: "assistant", content: "hidden" }]);
  });
});
