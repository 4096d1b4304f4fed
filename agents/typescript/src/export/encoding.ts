/** Encodes a step as the native protocol defines it, with its content masked. */

import { hash, randomBytes } from "node:crypto";

import type { Config } from "../config.ts";
import { describeError } from "../errors.ts";
import type { Step } from "../generated/protocol.ts";
import { applyCustomMasking, maskJson } from "../masking/masker.ts";
import { maskAndTruncate } from "../masking/serialization.ts";
import type { StepData } from "../step-data.ts";
import type { DropCounter } from "./drop-counter.ts";

const MAX_ERROR_MESSAGE_LENGTH = 1000;
// Never sent, so a tracker that receives no content cannot test guesses against a fingerprint.
const FINGERPRINT_KEY = randomBytes(32).toString("hex");

export function encodeStep(step: StepData, config: Config, dropCounter: DropCounter): string {
  // Each concatenation has a cost, so the members that consecutive steps share are encoded once.
  let json = `${getSharedMembers(step)}${step.id}","start_us":${formatMicroseconds(step.startUs)}`;
  if (step.endUs) json += `,"end_us":${formatMicroseconds(step.endUs)}`;
  if (step.errorType) json += `,"error_type":${JSON.stringify(step.errorType)}`;
  if (step.fields) json += encodeMembers(step.fields);
  if (step.exchange) json += encodeMembers({ exchange: step.exchange });
  try {
    json += encodeContent(step, config);
  } catch (error) {
    // The error's message may quote the content.
    dropCounter.increment("content", "unreadable", `masking failed with ${describeError(error).type}`);
  }
  return `${json}}`;
}

/** Returns the start of the step's JSON, up to the value of its id. */
function getSharedMembers({ scope, kind, name, status, parent, remoteParentId }: StepData): string {
  const parentId = parent?.id ?? remoteParentId;
  const cached = scope.lastEncoding;
  if (cached?.name === name && cached.kind === kind && cached.status === status && cached.parentId === parentId) {
    return cached.json;
  }
  const members: Partial<Step> = {
    trace_id: scope.traceId,
    parent_id: parentId,
    kind,
    name,
    status,
    agent: scope.agent,
    user: scope.user,
    enclosing_agents: scope.enclosingAgents.length ? scope.enclosingAgents : undefined,
    tags: scope.tags.size ? [...scope.tags.values()] : undefined,
    id: "",
  };
  const json = JSON.stringify(members).slice(0, -'"}'.length);
  scope.lastEncoding = { kind, name, status, parentId, json };
  return json;
}

/** V8 formats two small integers several times faster than one number that needs a double. */
function formatMicroseconds(microseconds: number): string {
  const high = Math.floor(microseconds / 1e8);
  return `${high}${String((microseconds - high * 1e8) | 0).padStart(8, "0")}`;
}

/** Returns the members of `object`, each preceded by a comma. */
function encodeMembers(object: object): string {
  const members = JSON.stringify(object).slice(1, -1);
  return members && `,${members}`;
}

function encodeContent(step: StepData, config: Config): string {
  if (!config.captureContent) return encodeFingerprint(step);
  const input = step.input && maskJson(step.input, config);
  const output = step.output && maskJson(step.output, config);
  let members = (input && `,"input":${input}`) + (output && `,"output":${output}`);
  if (step.errorMessage) {
    const message = applyCustomMasking(maskAndTruncate(step.errorMessage, MAX_ERROR_MESSAGE_LENGTH), config);
    members += encodeMembers({ error_message: message });
  }
  return input === step.input && output === step.output ? members : members + encodeFingerprint(step);
}

/** The loop guard compares tool calls by this when their content is masked or is not sent. */
function encodeFingerprint(step: StepData): string {
  if (step.kind !== "tool" || !step.endUs) return "";
  const result = step.status === "error" ? "" : step.output;
  return `,"fingerprint":"${hash("sha256", `${FINGERPRINT_KEY}${step.input}\0${result}`).slice(0, 32)}"`;
}
