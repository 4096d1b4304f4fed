/** A loopback tracker for the unit tests. */

import { once } from "node:events";
import { mkdtempSync, rmSync } from "node:fs";
import { createServer } from "node:http";
import { tmpdir } from "node:os";
import path from "node:path";
import { json } from "node:stream/consumers";

import { flush, init } from "../src/index.ts";

export const CHAT_URL = "http://127.0.0.1/v1/chat/completions"; // only passed to stubs of `fetch`
const POLICY = { version: "1", budgets: [], prices: [], suspended_agents: [], stopped_runs: {} };

/**
 * Starts and attaches a tracker with no budgets. It answers every hold request with `grant`.
 *
 * While `isDown`, it answers all requests but those for the policy with 503.
 */
export async function startTracker(context) {
  const tracker = {
    steps: [],
    holdRequests: [],
    contexts: new Map(),
    grant: { hold: { status: "granted" }, held_call: {} },
    isDown: false,
    maxStepCount: Infinity,
  };
  const server = createServer(async (request, response) => {
    const { pathname, searchParams } = new URL(request.url, tracker.options.url);
    if (pathname.endsWith("/policy")) return response.end(JSON.stringify(POLICY));
    const body = request.method === "POST" ? await json(request) : undefined;
    if (tracker.isDown) return response.writeHead(503).end();
    if (body?.steps?.length > tracker.maxStepCount) return response.writeHead(413).end();
    if (pathname.endsWith("/contexts")) {
      const spanId = searchParams.get("span_id");
      if (!body) return response.end(JSON.stringify(tracker.contexts.get(spanId) ?? { agents: [], limits: [] }));
      tracker.contexts.set(spanId, body);
      return response.writeHead(204).end();
    }
    if (pathname.endsWith("/holds/exchange")) {
      tracker.holdRequests.push(body);
      return response.end(JSON.stringify(tracker.grant));
    }
    tracker.steps.push(...(body.steps ?? []).filter((step) => step.end_us));
    response.end('{"rejected": []}');
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  const spoolDir = mkdtempSync(path.join(tmpdir(), "runtab-"));
  tracker.options = { url: `http://127.0.0.1:${server.address().port}`, apiKey: "key", spoolDir };
  context.after(async () => {
    tracker.isDown = false;
    await flush();
    init({ url: "" });
    server.close().closeAllConnections();
    rmSync(spoolDir, { recursive: true, force: true });
  });
  init(tracker.options);
  return tracker;
}
