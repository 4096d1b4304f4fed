/** Keeps holds alive until the tracker has their steps, and wakes the calls that wait for them. */

import { DEFAULT_HOLD_TTL_S, MAX_HOLD_BATCH_SIZE } from "../generated/constants.ts";
import type { HoldKey, RenewRequest } from "../generated/protocol.ts";
import type { StepData } from "../step-data.ts";
import { waitWithTimeout } from "../timers.ts";
import type { Transport } from "../transport.ts";

const RENEWAL_INTERVAL_MS = (DEFAULT_HOLD_TTL_S * 1000) / 5;
const REQUEST_TIMEOUT_MS = 5000;

export class HoldRenewer {
  /** When a hold of this process was last settled. */
  settledAtMs = 0;
  readonly #transport: Transport;
  readonly #holds = new Set<HoldKey>();
  /** The age of each waiting call, by the function that wakes it. */
  readonly #waiters = new Map<() => void, number>();
  #timer: NodeJS.Timeout | undefined;

  constructor(transport: Transport) {
    this.#transport = transport;
  }

  /** Renews the hold of `step` until it is acknowledged. If it then reports no call, its hold is released. */
  renewUntilAcknowledged(step: StepData): void {
    const key = { trace_id: step.scope.traceId, id: step.id };
    this.#holds.add(key);
    this.#timer ??= setInterval(() => this.#renewAll(), RENEWAL_INTERVAL_MS).unref();
    step.onAcknowledged = () => {
      this.#holds.delete(key);
      if (!step.isPaid) this.#sendKeys("/holds/release", [key]);
      this.settledAtMs = performance.now();
      this.#wakeOldestWaiter();
    };
  }

  /** Waits until a hold is settled and this call is the oldest that waits, or for at most `timeoutMs`. */
  async waitForSettlement(waitingSinceMs: number, timeoutMs: number): Promise<void> {
    const { promise, resolve } = Promise.withResolvers<void>();
    this.#waiters.set(resolve, waitingSinceMs);
    await waitWithTimeout(promise, timeoutMs);
    this.#waiters.delete(resolve);
  }

  get waiterCount(): number {
    return this.#waiters.size;
  }

  #wakeOldestWaiter(): void {
    const [wake] = [...this.#waiters].toSorted((first, second) => first[1] - second[1])[0] ?? [];
    if (!wake) return;
    this.#waiters.delete(wake);
    wake();
  }

  #renewAll(): void {
    const keys = [...this.#holds];
    for (let start = 0; start < keys.length; start += MAX_HOLD_BATCH_SIZE) {
      this.#sendKeys("/holds/renew", keys.slice(start, start + MAX_HOLD_BATCH_SIZE));
    }
    if (keys.length) return;
    clearInterval(this.#timer);
    this.#timer = undefined;
  }

  #sendKeys(path: "/holds/renew" | "/holds/release", holds: HoldKey[]): void {
    const json = JSON.stringify({ holds } satisfies RenewRequest);
    void this.#transport.request(path, { json, timeoutMs: REQUEST_TIMEOUT_MS, keepsAlive: path === "/holds/release" });
  }
}
