import assert from "node:assert/strict";
import { test } from "node:test";

import { z } from "zod";

import { collectTools, defineTool, init, run, zodToToolParameters } from "../src/index.ts";

const COUNT_SCHEMA = { type: "object", properties: { count: { type: "integer" } }, required: ["count"] };

function createTool(name, handler = (input) => input, fields = {}) {
  return defineTool({ name, description: "A tool", parameters: COUNT_SCHEMA, ...fields }, handler);
}

test("collectTools rejects duplicate and invalid names, and plain functions", () => {
  assert.throws(() => collectTools(createTool("a"), [createTool("a")]), /two tools are named "a"/);
  for (const name of ["", "has space", "1st", "a".repeat(65), "a\n"]) {
    assert.throws(() => collectTools(createTool(name)), /name must be/);
  }
  assert.throws(() => collectTools(() => 1), /defineTool/);
  const [definition] = collectTools(collectTools(createTool("a"))).toAnthropic();
  assert.deepEqual(definition, { name: "a", description: "A tool", input_schema: COUNT_SCHEMA });
});

test("dispatch returns each failure as an outcome", async () => {
  const tools = collectTools(
    createTool("echo"),
    createTool("throws", () => Promise.reject(new RangeError("password=hunter2"))),
    createTool("flags", () => ({ error: "No such city." })),
    createTool("hangs", () => new Promise(() => {}), { timeoutMs: 1 }),
  );
  assert.deepEqual(await tools.call("echo", '{"count": 2}'), {
    isError: false,
    text: '{"count":2}',
    value: { count: 2 },
  });
  assert.match((await tools.call("echo", { count: "2" })).text, /^InvalidArguments: count: /);
  assert.equal((await tools.call("echo", "{")).errorType, "InvalidJSON");
  assert.equal((await tools.call("constructor", {})).errorType, "UnknownTool");
  assert.equal((await tools.call("throws", { count: 1 })).text, "RangeError: password=[masked]");
  assert.equal((await tools.call("flags", { count: 1 })).errorType, "FlaggedResult");
  assert.equal((await tools.call("hangs", { count: 1 })).errorType, "ToolTimeout");
});

test("dispatch applies a Zod schema's defaults and refinements", async () => {
  const schema = z.object({
    count: z
      .number()
      .refine((count) => count !== 13, "unlucky")
      .default(3),
  });
  const tools = collectTools(createTool("echo", undefined, { parameters: zodToToolParameters(schema) }));
  assert.deepEqual((await tools.call("echo", "")).value, { count: 3 });
  assert.equal((await tools.call("echo", { count: 13 })).text, "InvalidArguments: count: unlucky");
  assert.throws(() => createTool("raw", undefined, { parameters: schema }), /zodToToolParameters/);
});

test("the context describes the call, and its key repeats only for a retry", async () => {
  init({ url: "" });
  const contexts = [];
  const tool = createTool("charge", (_, context) => {
    contexts.push({ ...context, key: context.idempotencyKey });
    if (contexts.length === 1) throw new Error("Try again.");
  });
  const runId = await run("shop", { user: 7 }, async ({ id }) => {
    await assert.rejects(tool({ count: 1, item: "a" }));
    await tool({ item: "a", count: 1 });
    await tool({ item: "a", count: 1 });
    return id;
  });
  const { key, ...fields } = contexts[1];
  assert.deepEqual(fields, { agentName: "shop", runId, user: "7", stepIndex: 1, mode: "local" });
  assert.deepEqual(
    contexts.map((context) => context.key === key),
    [true, true, false],
  );
});

test("maxSteps covers sub-agents, and its refusal passes through dispatch", async () => {
  const tools = collectTools(createTool("echo"));
  await run("outer", { maxSteps: 1 }, async () => {
    await run("inner", () => tools.call("echo", { count: 1 }));
    await assert.rejects(tools.call("echo", { count: 1 }), { name: "BudgetExceeded", unit: "steps", spent: 1 });
  });
});

test("invalid options are rejected with their name and value", async () => {
  await assert.rejects(
    run("bot", { budget_usd: 1 }, () => {}),
    /run has no option "budget_usd"/,
  );
  await assert.rejects(
    run("bot", { budgetUsd: NaN }, () => {}),
    /budgetUsd must be .* not NaN/,
  );
  await assert.rejects(
    run(" ", () => {}),
    /name must be/,
  );
  assert.throws(() => init({ captureContent: "false" }), /captureContent must be true or false, not 'false'/);
});
