import assert from "node:assert/strict";
import { once } from "node:events";
import { beforeEach, describe, test } from "node:test";

import OpenAI from "openai";
import { defineTool, flush, init, run } from "runtab";

import * as support from "./support.ts";

const { buildChatRequest, buildPrompt, callApi, catchRefusal, getBill, getTotals, waitUntil } = support;
const PARAMETERS = { type: "object" };
const openai = new OpenAI({ maxRetries: 0 });

/** `init` discards the cached policy, so the next call sees the budget. */
async function createBudget(...args) {
  await support.createBudget(...args);
  init();
}

function callChat(label, reply, fields) {
  return openai.chat.completions.create(buildChatRequest(label, reply, fields));
}

function createJob() {
  return openai.fineTuning.jobs.create({ model: "gpt-4o", training_file: "file-1" });
}

describe("budgets", () => {
  beforeEach(() => init());

  test("a budget with ample room changes no request", async () => {
    await run("ample", { budgetUsd: 100 }, () => callChat("ample"));
    assert.deepEqual((await getBill("ample")).bodies, [JSON.stringify(buildChatRequest("ample"))]);
  });

  for (const stream of [false, true]) {
    test(`a reply that runtab's cap truncated is billed and throws, with stream ${stream}`, async () => {
      const label = `truncated-${stream}`;
      await createBudget(label, "0.01");
      const reply = run(label, async () => Array.fromAsync(await callChat(label, { output_tokens: 9000 }, { stream })));
      assert.match((await catchRefusal(reply)).message, /truncated at that cap/);
      assert.ok((await getBill(label)).usd <= 0.01);
      await support.assertRecordedAsBilled(label);
    });
  }

  test("concurrent calls wait for each other's holds, and use the budget without exceeding it", async () => {
    await createBudget("swarm", "0.03");
    const calls = Array.from({ length: 20 }, () =>
      run("swarm", () => callChat("swarm", { output_tokens: 200 }, { max_tokens: 250 })),
    );
    const errors = (await Promise.allSettled(calls)).flatMap((result) => result.reason ?? []);
    assert.deepEqual(new Set(errors.map((error) => error.reason)), new Set(["limit"]));
    const { usd } = await getBill("swarm");
    assert.ok(usd >= 0.027 && usd <= 0.03, `The bill is $${usd}.`);
  });

  test("an unread stream does not block a call from the same task", async () => {
    await run("nested", { budgetUsd: 0.02 }, async () => {
      const stream = await callChat("nested", {}, { stream: true });
      await callChat("nested");
      await Array.fromAsync(stream);
    });
    await support.assertRecordedAsBilled("nested");
  });

  test("hidden input is counted by the provider, and refused if that does not fit", async () => {
    const input = buildPrompt("hidden");
    const request = { model: "gpt-4o", input, previous_response_id: "resp_stored", max_output_tokens: 50 };
    await catchRefusal(run("hidden", { budgetUsd: 0.005 }, () => openai.responses.create(request)));
    await run("hidden", { budgetUsd: 0.02 }, () => openai.responses.create(request));
    const { bodies, countRequests } = await getBill("hidden");
    assert.equal(bodies.length, 1);
    assert.deepEqual(JSON.parse(countRequests.at(-1)), { model: "gpt-4o", input, previous_response_id: "resp_stored" });
  });

  test("an unknown outcome is charged the whole hold, and a rejected request nothing", async () => {
    await run("reset", { budgetUsd: 5 }, async () => {
      await assert.rejects(callChat("reset", { status: 429 }), { status: 429 });
      await assert.rejects(
        new OpenAI({ baseURL: "http://127.0.0.1:2/v1", maxRetries: 0 }).responses.create({
          model: "gpt-4o",
          input: "Hi",
        }),
      );
      assert.equal(Number((await getTotals("reset")).cost_usd), 0);
      const reply = { text: "word ".repeat(50), reset_after: 3 };
      await assert.rejects(async () =>
        Array.fromAsync(await callChat("reset", reply, { stream: true, max_tokens: 1000 })),
      );
    });
    assert.ok(Number((await getTotals("reset")).cost_usd) >= 0.01); // 1,000 output tokens
  });

  test("an unreadable paid endpoint is refused under a dollar budget, unless a tool states its cost", async () => {
    const error = await catchRefusal(run("unreadable", { budgetUsd: 5 }, createJob));
    assert.equal(error.reason, "unpriced");
    assert.match(error.message, /POST \/v1\/fine_tuning\/jobs.*inside a tool that has a costUsd\.$/);
    const tool = defineTool({ name: "fine_tune", description: "", parameters: PARAMETERS, costUsd: 2 }, createJob);
    await assert.rejects(
      run("unreadable", { budgetUsd: 5 }, () => tool({})),
      { status: 404 },
    );
    assert.equal(Number((await getTotals("unreadable")).cost_usd), 2);
  });

  test("a budget on an agent covers its sub-agents' paid tools, which inherit its user and tags", async () => {
    await createBudget("manager", "0.25");
    const buy = defineTool({ name: "buy", description: "", parameters: PARAMETERS, costUsd: "0.1" }, () => "ok");
    const work = run("manager", { user: "acme", tags: { team: "core", env: "dev" } }, () =>
      run("worker", { tags: { env: "prod" } }, async () => {
        for (;;) await buy({});
      }),
    );
    const { spent, limit, unit } = await catchRefusal(work);
    assert.deepEqual([Number(spent), Number(limit), unit], [0.2, 0.25, "usd"]);
    await flush();
    const { totals } = await callApi("/usage?agent=worker&user=acme&tag=team:core&tag=env:prod");
    assert.equal(Number(totals.cost_usd), 0.2);
  });

  test("a run that is continued from its traceparent shares its limit in code", async () => {
    const buy = defineTool({ name: "buy", description: "", parameters: PARAMETERS, costUsd: 0.3 }, () => "ok");
    const traceparent = await run("caller", { budgetUsd: 0.5 }, async (handle) => {
      await buy({});
      return handle.getTraceparent();
    });
    assert.match((await catchRefusal(run("callee", { traceparent }, () => buy({})))).message, /budgetUsd\) for caller/);
  });

  test("a paid tool keeps its hold while it is shown as running, and is then charged once", async () => {
    const budget = await support.createBudget("slow", "1");
    init();
    const buy = defineTool({ name: "buy", description: "", parameters: PARAMETERS, costUsd: 0.4 }, async () => {
      await flush();
      return callApi(`/budgets/${budget.id}`);
    });
    const { held, spent } = await run("slow", () => buy({}));
    assert.deepEqual([Number(held), Number(spent)], [0.4, 0]);
    assert.equal(Number((await getTotals("slow")).cost_usd), 0.4);
  });

  test("a tag's budget limits the calls with that tag, also in a continued run, and no others", async () => {
    await createBudget("", "0.0001", { tag: "team:tiny" });
    await run("tagged", { tags: { team: "large" } }, () => callChat("tagged", {}, { max_tokens: 100 }));
    const traceparent = await run("tagged", { tags: { team: "tiny" } }, async (handle) => {
      await catchRefusal(callChat("tagged", {}, { max_tokens: 100 }));
      return handle.getTraceparent();
    });
    await catchRefusal(run("continued", { traceparent }, () => callChat("tagged", {}, { max_tokens: 100 })));
    assert.equal((await getBill("tagged")).bodies.length, 1);
  });

  test("a key that is bound to an end user is limited by that user's budget", async () => {
    await support.createBudget("", "0.0001", { user: "bound-user" });
    const { key } = await callApi("/keys", { name: "bound", scope: "ingest", user: "bound-user" });
    init({ apiKey: key });
    assert.equal((await catchRefusal(callChat("bound", {}, { max_tokens: 100 }))).reason, "limit");
  });

  test("a paused call proceeds once it is approved", async () => {
    await createBudget("paused", "0.0001", { action: "pause" });
    const reply = run("paused", () => callChat("paused", {}, { max_tokens: 100 }));
    const approval = await waitUntil(async () => (await callApi("/approvals")).results[0]);
    assert.deepEqual((await getBill("paused")).bodies, []);
    await callApi(`/approvals/${approval.id}/grant`, { amount: "1" });
    assert.equal((await reply).choices[0].message.content, "Hello.");
  });

  test("stopping a run aborts its tool's signal, and refuses its next call", async () => {
    const wait = defineTool({ name: "wait", description: "", parameters: PARAMETERS }, async (_, { runId, signal }) => {
      const aborted = once(signal, "abort");
      await flush();
      await callApi(`/runs/${runId}/stop`, {});
      await waitUntil(() => signal.aborted);
      await aborted;
      return signal.reason.reason;
    });
    await run("stopped", async () => {
      assert.equal(await wait({}), "stopped");
      assert.equal((await catchRefusal(callChat("stopped"))).reason, "stopped");
    });
  });

  test("a rejected key fails closed, unless onOutage is continue", async () => {
    init({ apiKey: "wrong" });
    assert.match((await catchRefusal(callChat("outage"))).message, /rejected RUNTAB_API_KEY with HTTP 401/);
    assert.deepEqual((await getBill("outage")).bodies, []);
    init({ apiKey: "wrong", onOutage: "continue" });
    await callChat("outage");
  });
});
