/** Helpers for the tests that tests/typescript/test_packed_package.py runs, with a real tracker and a stand-in provider. */

import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";

import { BudgetExceeded, flush } from "runtab";

export async function callApi(path, body) {
  const response = await fetch(`${process.env.RUNTAB_URL}/api/v1${path}`, {
    method: body ? "POST" : "GET",
    headers: { authorization: `Bearer ${process.env.RUNTAB_API_KEY}`, "content-type": "application/json" },
    body: body && JSON.stringify(body),
  });
  const text = await response.text();
  assert.ok(response.ok, text);
  return text && JSON.parse(text);
}

export function createBudget(agent, limitUsd, fields = {}) {
  return callApi("/budgets", { agent, period: "total", limit_usd: limitUsd, action: "stop", ...fields });
}

/** Returns a prompt that makes the provider send `reply`, and list the call in the bill of `label`. */
export function buildPrompt(label, reply = {}) {
  return JSON.stringify({ label, reply });
}

export function buildChatRequest(label, reply = {}, fields = {}) {
  return { model: "gpt-4o", messages: [{ role: "user", content: buildPrompt(label, reply) }], ...fields };
}

export async function getBill(label) {
  return (await fetch(`${process.env.BILL_URL}/${label}`)).json();
}

export async function getTotals(agent) {
  assert.ok(await flush());
  return (await callApi(`/usage?agent=${agent}`)).totals;
}

/** Returns the steps of a run, in the order of their start and with their content. */
export async function getSteps(runId) {
  assert.ok(await flush());
  const { steps } = await callApi(`/runs/${runId}`);
  return Promise.all(steps.map((step) => callApi(`/runs/${runId}/steps/${step.id}`)));
}

export async function assertRecordedAsBilled(label) {
  const { usd } = await getBill(label);
  assert.ok(usd > 0);
  assert.equal(Number((await getTotals(label)).cost_usd), usd);
}

export async function catchRefusal(promise) {
  const error = await promise.then(
    () => assert.fail("The call was not refused."),
    (reason) => reason,
  );
  if (!(error instanceof BudgetExceeded)) throw error;
  return error;
}

export async function waitUntil(getValue) {
  const deadlineMs = Date.now() + 60_000;
  for (;;) {
    const value = await getValue();
    if (value) return value;
    assert.ok(Date.now() < deadlineMs, `Timed out waiting for ${getValue}`);
    await sleep(50);
  }
}
