/** The data of scopes and steps, which the exporter and the budgets read. `tracing/step.ts` has their lifecycle. */

import { randomBytes } from "node:crypto";

import { LIMITED_ID_SUFFIX, MAX_ENCLOSING_AGENTS } from "./generated/constants.ts";
import type { Exchange, RunContext, SharedLimit, Step } from "./generated/protocol.ts";
import type { TagMap } from "./validation.ts";

const STEP_ID_LENGTH = 16;
const RANDOM_POOL_BYTES = 4096;
let randomPool = "";
let randomPoolOffset = 0;

/** Returns `length` random hexadecimal digits. */
export function generateId(length: number): string {
  if (randomPoolOffset + length > randomPool.length) {
    randomPool = randomBytes(RANDOM_POOL_BYTES).toString("hex");
    randomPoolOffset = 0;
  }
  randomPoolOffset += length;
  return randomPool.slice(randomPoolOffset - length, randomPoolOffset);
}

export interface StepLimit {
  agent: string;
  maxSteps: number;
  stepCount: number;
}

/** The step of another process from which a run continues. */
export interface RemoteParent {
  traceId: string;
  spanId: string;
  /** It may be under limits in code, so paid calls must wait for its context. */
  mayHaveLimits: boolean;
  /** Its process is still trying to publish the context. */
  isUnpublished: boolean;
  /** Set once the tracker has returned it. */
  context?: RunContext;
}

/** What the steps of one agent in one run share. A sub-agent's scope has its caller's as `parent`. */
export class Scope {
  readonly agent: string;
  readonly traceId: string;
  readonly root: Scope;
  user: string | undefined;
  tags: TagMap;
  enclosingAgents: string[] = [];
  /** The limits in code that the tracker counts. */
  limits: SharedLimit[];
  stepLimits: StepLimit[];
  /** The run began in another process. */
  isJoined: boolean;
  /** Set until the context of `parent` is imported. `runTags`, which this process passed to `run`, override its tags. */
  pendingContext: { parent: RemoteParent; runTags: TagMap } | undefined;
  /** Created when the signal is first read. */
  abortController: AbortController | undefined;
  /** The start of the JSON of the last step that was encoded, and the values that it depends on. */
  lastEncoding: { kind: string; name: string; status: string; parentId?: string; json: string } | undefined;
  /** On the root scope. */
  toolCallCount = 0;
  /** On the root scope: the idempotency keys that calls have taken. */
  reservedKeys: Set<string> | undefined;

  constructor(agent: string, tags: TagMap, parent?: Scope, traceId?: string) {
    this.agent = agent;
    this.traceId = traceId ?? parent?.traceId ?? generateId(32);
    this.root = parent?.root ?? this;
    this.user = parent?.user;
    this.tags = tags;
    this.limits = parent?.limits ?? [];
    this.stepLimits = parent?.stepLimits ?? [];
    this.isJoined = parent?.isJoined ?? traceId !== undefined;
    if (parent) this.setEnclosingAgents([...parent.enclosingAgents, parent.agent]);
  }

  /** Whether it has limits in code, or may import some. */
  get mayHaveLimits(): boolean {
    return this.limits.length > 0 || this.pendingContext?.parent.mayHaveLimits === true;
  }

  setEnclosingAgents(agents: string[]): void {
    this.enclosingAgents = [...new Set(agents)].filter((agent) => agent !== this.agent).slice(0, MAX_ENCLOSING_AGENTS);
  }
}

export class StepData {
  /** Its suffix tells a process that continues from this step whether to wait for limits in code. */
  readonly id: string;
  kind: Step["kind"];
  readonly name: string;
  readonly scope: Scope;
  readonly parent: StepData | undefined;
  /** The id of a parent in another process. */
  remoteParentId: string | undefined;
  status: NonNullable<Step["status"]> = "running";
  startUs = 0;
  /** 0 while the step runs. */
  endUs = 0;
  /** JSON that is not masked yet, or "". */
  input = "";
  output = "";
  errorType = "";
  errorMessage = "";
  /** The fields that most steps lack. */
  fields:
    | Pick<Step, "attributes" | "call" | "conversation" | "has_handoff" | "is_continuation" | "limit_usd">
    | undefined;
  /** A model call's request and response, whose content is masked. */
  exchange: Exchange | undefined;
  /** It was admitted as a paid step, so it is written to disk when it ends. */
  isPaid = false;
  /** Its index in `OpenSteps`, or -1. */
  openIndex = -1;
  /** Whether it has been sent as `running`. */
  isAnnounced = false;
  /** Called once the tracker has the ended step. */
  onAcknowledged: (() => void) | undefined;

  constructor(kind: Step["kind"], name: string, scope: Scope, parent: StepData | undefined) {
    this.id = scope.mayHaveLimits
      ? generateId(STEP_ID_LENGTH - LIMITED_ID_SUFFIX.length) + LIMITED_ID_SUFFIX
      : generateId(STEP_ID_LENGTH);
    this.kind = kind;
    this.name = name;
    this.scope = scope;
    this.parent = parent;
  }
}

/** The steps that have begun and not ended. A `Set` would allocate a new table every few steps. */
export class OpenSteps {
  readonly #steps: StepData[] = [];

  get size(): number {
    return this.#steps.length;
  }

  add(step: StepData): void {
    step.openIndex = this.#steps.push(step) - 1;
  }

  delete(step: StepData): void {
    const lastStep = step.openIndex < 0 ? undefined : this.#steps.pop();
    if (lastStep && lastStep !== step) {
      this.#steps[step.openIndex] = lastStep;
      lastStep.openIndex = step.openIndex;
    }
    step.openIndex = -1;
  }

  /** Returns a copy, so that the caller can end steps while it iterates. */
  list(): StepData[] {
    return [...this.#steps];
  }
}
