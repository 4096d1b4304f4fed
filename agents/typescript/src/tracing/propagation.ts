/** Continues a run in another process, with its limits in code, by a W3C `traceparent`. */

import { setTimeout as sleep } from "node:timers/promises";

import { client, type Tracker } from "../client.ts";
import { LIMITED_ID_SUFFIX, SAMPLED_FLAG, UNPUBLISHED_FLAG } from "../generated/constants.ts";
import type { RunContext } from "../generated/protocol.ts";
import { warnOnce } from "../internal-errors.ts";
import type { RemoteParent, Scope, StepData } from "../step-data.ts";
import { mergeTags } from "../validation.ts";

const REQUEST_OPTIONS = { timeoutMs: 2000, keepsAlive: true };
const MIN_RETRY_DELAY_MS = 100;
const MAX_RETRY_DELAY_MS = 5000;
const MAX_PUBLISH_RETRIES = 120;
const TRACEPARENT = /^(?!ff)[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-([0-9a-f]{2})(?:-|$)/;

/** Returns undefined for an invalid value, which usually comes from another party's request. */
export function parseTraceparent(traceparent: unknown): RemoteParent | undefined {
  const match = typeof traceparent === "string" ? TRACEPARENT.exec(traceparent.trim().toLowerCase()) : null;
  const [, traceId, spanId, flags] = match ?? [];
  if (!traceId || !spanId || !flags) return undefined;
  const isUnpublished = Boolean(Number.parseInt(flags, 16) & UNPUBLISHED_FLAG);
  return { traceId, spanId, mayHaveLimits: spanId.endsWith(LIMITED_ID_SUFFIX), isUnpublished };
}

/**
 * Publishes what a process that continues from `step` must enforce, and returns the `traceparent` to give it.
 *
 * If limits in code cannot be published, the `traceparent` is flagged, and the request is retried in the background.
 */
export async function publishContext(step: StepData): Promise<string> {
  const tracker = client.tracker;
  let flags = SAMPLED_FLAG;
  if (tracker && !(await sendContext(tracker, step, true)) && step.scope.mayHaveLimits) {
    warnOnce("runtab cannot publish a run's limits to the tracker, so other processes wait for them.");
    flags |= UNPUBLISHED_FLAG;
    void retrySendContext(tracker, step);
  }
  return `00-${step.scope.traceId}-${step.id}-${flags.toString(16).padStart(2, "0")}`;
}

/** Imports the pending context of `scope`. Returns false if it is still pending, and paid calls must wait for it. */
export async function importContext(tracker: Tracker, scope: Scope): Promise<boolean> {
  const parent = scope.pendingContext?.parent;
  if (!parent) return true;
  const isRequired = parent.mayHaveLimits && client.config.onOutage === "stop";
  if (!parent.context && !tracker.poller.failure) {
    const path = buildContextPath(parent.traceId, parent.spanId);
    const { body } = await tracker.transport.request<RunContext>(path, REQUEST_OPTIONS);
    // A context that is not published yet has no agents.
    if (body?.agents && (body.agents.length || !parent.isUnpublished)) parent.context = body;
  }
  if (!parent.context) return !isRequired;
  if (scope.pendingContext) {
    // A concurrent call may have imported it during the request.
    const { agents, limits, tags, user } = parent.context;
    scope.setEnclosingAgents([...agents, ...scope.enclosingAgents]);
    if (user) scope.user ??= user;
    scope.tags = new Map([...mergeTags(scope.tags, tags), ...scope.pendingContext.runTags]);
    scope.limits = [...limits, ...scope.limits];
    scope.lastEncoding = undefined;
    scope.pendingContext = undefined;
  }
  return true;
}

/** Returns whether the tracker has stored the context of `step`. */
async function sendContext(tracker: Tracker, step: StepData, keepsAlive: boolean): Promise<boolean> {
  if (!(await importContext(tracker, step.scope))) return false;
  const { agent, enclosingAgents, limits, tags, traceId, user } = step.scope;
  const context: RunContext = { agents: [...enclosingAgents, agent], limits, tags: [...tags.values()] };
  if (user) context.user = user;
  const options = { ...REQUEST_OPTIONS, json: JSON.stringify(context), keepsAlive };
  return (await tracker.transport.request(buildContextPath(traceId, step.id), options)).status === 204;
}

async function retrySendContext(tracker: Tracker, step: StepData): Promise<void> {
  for (let retryCount = 0; retryCount < MAX_PUBLISH_RETRIES; retryCount++) {
    await sleep(Math.min(MIN_RETRY_DELAY_MS * 2 ** retryCount, MAX_RETRY_DELAY_MS), undefined, { ref: false });
    if (tracker !== client.tracker || (await sendContext(tracker, step, false))) return;
  }
}

function buildContextPath(traceId: string, spanId: string): string {
  return `/contexts?trace_id=${traceId}&span_id=${spanId}`;
}
