import assert from "node:assert/strict";
import { test } from "node:test";

import { BudgetExceeded, defineTool, init, instrumentFetch, run } from "../src/index.ts";
import { CHAT_URL, startTracker } from "./fake-tracker.ts";

const LIMITS = { budgetUsd: 1 };
const CAPPED_GRANT = {
  hold: { status: "granted" },
  held_call: { usage: { output_tokens: 20 } },
  output_limit: { path: ["max_tokens"], tokens: 20, truncation_message: "The cap truncated the reply." },
};

/** Makes a model call to a stub that responds with `reply`, which is a JSON body or a `Response`. */
function callModel(reply = {}, { url = CHAT_URL, headers = {} } = {}) {
  const fetch = instrumentFetch(async () => (reply instanceof Response ? reply : Response.json(reply)));
  return fetch(url, { method: "POST", headers, body: '{"model":"m","messages":[]}' });
}

test("a reply that reaches the cap is refused, whatever its finish reason", async (context) => {
  (await startTracker(context)).grant = CAPPED_GRANT;
  const choices = [{ finish_reason: "tool_calls" }];
  await run("bot", LIMITS, async () => {
    await callModel({ choices, usage: { completion_tokens: 19 } });
    await callModel({ status: "incomplete", incomplete_details: { reason: "content_filter" } });
    await assert.rejects(callModel({ choices, usage: { completion_tokens: 20 } }), BudgetExceeded);
    await assert.rejects(callModel({ status: "incomplete" }), BudgetExceeded);

    const events = [{ choices }, { choices: [], usage: { completion_tokens: 20 } }];
    const text = events.map((event) => `data: ${JSON.stringify(event)}\n\n`).join("");
    const response = await callModel(new Response(text, { headers: { "content-type": "text/event-stream" } }));
    await assert.rejects(response.body.getReader().read(), BudgetExceeded);
  });
});

test("a Bedrock stream, whose truncation cannot be detected, accepts no cap", async (context) => {
  const tracker = await startTracker(context);
  for (const action of ["converse", "converse-stream", "invoke-with-response-stream"]) {
    await run("bot", LIMITS, () => callModel({}, { url: `http://127.0.0.1/model/m/${action}` }));
  }
  assert.deepEqual(
    tracker.holdRequests.map(({ request }) => request.is_signed),
    [false, true, true],
  );
});

test("the service tier of one provider account is not assumed for another", async (context) => {
  const tracker = await startTracker(context);
  for (const authorization of ["Bearer first", "Bearer second", "Bearer first"]) {
    await run("bot", LIMITS, () => callModel({ service_tier: "default" }, { headers: { authorization } }));
  }
  assert.deepEqual(
    tracker.holdRequests.map((request) => request.account_tier),
    [undefined, undefined, "default"],
  );
});

test("a continued run imports its limits once the tracker has recovered", async (context) => {
  const tracker = await startTracker(context);
  const traceparent = await run("parent", { ...LIMITS, tags: { team: "core", env: "prod" } }, (handle) =>
    handle.getTraceparent(),
  );
  tracker.isDown = true;
  await run("child", { traceparent }, () =>
    run("grandchild", { tags: { env: "test" } }, () => {
      tracker.isDown = false;
      return callModel();
    }),
  );
  const [{ hold }] = tracker.holdRequests;
  assert.deepEqual(
    [hold.limits.map((limit) => limit.agent), hold.enclosing_agents.toSorted(), hold.tags.toSorted()],
    [["parent"], ["child", "parent"], ["env:test", "team:core"]],
  );
});

test("during an outage, a traceparent that has no limits in code refuses no call", async (context) => {
  (await startTracker(context)).isDown = true;
  const response = await run("bot", { traceparent: `00-${"a".repeat(32)}-${"1".repeat(16)}-01` }, () => callModel());
  assert.equal(response.status, 200);
});

test("a continued run waits for limits that its parent could not publish at first", async (context) => {
  const tracker = await startTracker(context);
  tracker.isDown = true;
  const traceparent = await run("parent", LIMITS, (handle) => handle.getTraceparent());
  assert.match(traceparent, /b9d-81$/);
  tracker.isDown = false;
  await run("child", { traceparent }, () => callModel());
  assert.equal(tracker.holdRequests[0].hold.limits[0].agent, "parent");
});

test("without a tracker, budgetUsd counts priced tools and refuses a model call", async () => {
  const definition = { name: "search", description: "", parameters: { type: "object" }, costUsd: 0.2 };
  const search = defineTool(definition, () => "found");
  await run("bot", { budgetUsd: 0.5, budgetTokens: 1 }, async () => {
    assert.deepEqual([await search({}), await run("helper", () => search({}))], ["found", "found"]);
    await assert.rejects(search({}), { reason: "limit", unit: "usd", limit: "0.5", spent: "0.4", needed: "0.2" });
    await assert.rejects(callModel(), { reason: "outage", message: /RUNTAB_URL/ });
  });
});

test("without a tracker, a model call under budgetUsd is refused even if onOutage is continue", async (context) => {
  init({ url: "", onOutage: "continue" });
  context.after(() => init({ url: "" }));
  await assert.rejects(
    run("bot", LIMITS, () => callModel()),
    { message: /budgetUsd and budgetTokens need a tracker/ },
  );
  assert.equal((await run("bot", () => callModel())).status, 200);
});
