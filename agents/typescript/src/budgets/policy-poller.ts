/** Polls the tracker for the policy while the SDK is in use, and keeps a copy on disk for outages. */

import fs from "node:fs";
import path from "node:path";

import type { Config } from "../config.ts";
import { writeAtomically } from "../export/spool.ts";
import type { Policy } from "../generated/protocol.ts";
import { suppressInternalErrors } from "../internal-errors.ts";
import { isObject } from "../json.ts";
import { synchronizeClock, waitWithTimeout } from "../timers.ts";
import type { TrackerResponse, Transport } from "../transport.ts";

const POLL_INTERVAL_MS = 700;
const REQUEST_TIMEOUT_MS = 5000;
const REFRESH_TIMEOUT_MS = 3000;
const MAX_AGE_MS = 8000; // longer than any one poll, so it passes only in a process that was idle or frozen
const IDLE_TIMEOUT_MS = 120_000;

export interface PollFailure {
  status: number;
  description: string;
  sinceMs: number;
}

export class PolicyPoller {
  policy: Policy | undefined;
  /** Set while polls fail. */
  failure: PollFailure | undefined;
  readonly #transport: Transport;
  readonly #copyPath: string;
  readonly #hasOpenSteps: () => boolean;
  readonly #onChange: () => void;
  readonly #timer: NodeJS.Timeout;
  #freshUntilMs = 0;
  #usedAtMs = Date.now();
  #polling: Promise<true> | undefined;

  constructor(config: Config, transport: Transport, hasOpenSteps: () => boolean, onChange: () => void) {
    this.#transport = transport;
    this.#copyPath = path.join(config.projectDirectory, "policy.json");
    this.#hasOpenSteps = hasOpenSteps;
    this.#onChange = onChange;
    this.#timer = setInterval(() => this.#pollUnlessIdle(), POLL_INTERVAL_MS).unref();
    this.#pollUnlessIdle();
  }

  /** Records that the SDK is in use, and returns whether `refresh` must be awaited before the policy is read. */
  checkStale(): boolean {
    this.#usedAtMs = Date.now();
    return this.#usedAtMs > this.#freshUntilMs;
  }

  async refresh(): Promise<void> {
    if (await waitWithTimeout(this.#pollOnce(), REFRESH_TIMEOUT_MS)) return;
    this.#applyResponse({ status: 0, description: `no response in ${REFRESH_TIMEOUT_MS} ms` });
  }

  stop(): void {
    clearInterval(this.#timer);
  }

  #pollUnlessIdle(): void {
    if (this.#hasOpenSteps() || Date.now() < this.#usedAtMs + IDLE_TIMEOUT_MS) void this.#pollOnce();
  }

  #pollOnce(): Promise<true> {
    synchronizeClock(); // a process that was suspended polls before its next call
    const query = new URLSearchParams({ version: this.policy?.version ?? "" });
    this.#polling ??= this.#transport
      .request<Policy>(`/policy?${query}`, { timeoutMs: REQUEST_TIMEOUT_MS })
      .then((response) => {
        this.#polling = undefined;
        suppressInternalErrors(() => this.#applyResponse(response));
        return true;
      });
    return this.#polling;
  }

  #applyResponse({ status, body, description }: TrackerResponse<Policy>): void {
    this.#freshUntilMs = Date.now() + MAX_AGE_MS;
    if (isPolicy(body)) {
      this.failure = undefined;
      this.policy = body;
      this.#saveCopy();
      this.#onChange();
    } else if (status === 204 && this.policy) {
      this.failure = undefined;
    } else {
      this.failure = { status, description, sinceMs: this.failure?.sinceMs ?? performance.now() };
      this.policy ??= this.#loadCopy();
    }
  }

  #saveCopy(): void {
    try {
      writeAtomically(this.#copyPath, JSON.stringify(this.policy));
    } catch {
      // The disk may be read-only.
    }
  }

  #loadCopy(): Policy | undefined {
    try {
      const document: unknown = JSON.parse(fs.readFileSync(this.#copyPath, "utf8"));
      return isPolicy(document) ? document : undefined;
    } catch {
      return undefined;
    }
  }
}

function isPolicy(document: unknown): document is Policy {
  return (
    isObject(document) &&
    isObject(document.stopped_runs) &&
    Array.isArray(document.budgets) &&
    Array.isArray(document.suspended_agents)
  );
}
