/** Sends batches to the tracker, paid steps first, and moves them to the spool while it is unavailable. */

import type { StepsResponse } from "../generated/protocol.ts";
import { logInternalError, warnOnce } from "../internal-errors.ts";
import type { Transport } from "../transport.ts";
import type { DropCounter } from "./drop-counter.ts";
import type { Batch, Spool } from "./spool.ts";

const MAX_REQUEST_LENGTH = 2 ** 20;
const MAX_REQUEST_STEPS = 2000;
const MAX_QUEUED_LENGTH = 32 * 2 ** 20;
const REQUEST_TIMEOUT_MS = 30_000;
const MIN_RETRY_DELAY_MS = 250;
const MAX_RETRY_DELAY_MS = 5000;
const SPOOL_SCAN_INTERVAL_MS = 30_000;
// The tracker would reject the same request again.
const REJECTION_STATUSES = new Set([400, 413, 422]);

export class Sender {
  readonly #transport: Transport;
  readonly #spool: Spool;
  readonly #dropCounter: DropCounter;
  /** The batches in memory, including those that are being sent. */
  readonly #batches = new Set<Batch>();
  #queuedLength = 0;
  #spooledNames: string[] = [];
  #nextScanMs = 0;
  #nextAttemptMs = 0;
  #retryDelayMs = MIN_RETRY_DELAY_MS;
  #sending: Promise<boolean> | undefined;

  constructor(transport: Transport, spool: Spool, dropCounter: DropCounter) {
    this.#transport = transport;
    this.#spool = spool;
    this.#dropCounter = dropCounter;
  }

  /** Queues `batch`. A paid one is written to the spool first, so that it survives a killed process. */
  addBatch(batch: Batch): void {
    const isFull = this.#queuedLength > MAX_QUEUED_LENGTH;
    const isStored = (batch.isPaid || isFull) && this.#spool.writeBatch(batch);
    if (!isFull || batch.onAcknowledged || (batch.isPaid && !isStored)) {
      this.#retainBatch(batch);
    } else if (isStored) {
      this.#nextScanMs = 0;
    } else {
      this.#dropCounter.increment("steps", "no_room", "the queue and the spool are full", batch.stepCount);
    }
  }

  /** Begins to send, unless a request has failed recently. */
  sendWhenDue(): void {
    if (performance.now() >= this.#nextAttemptMs) void this.sendAll();
  }

  /** Sends what is in memory and in the spool, until a request fails. Returns whether all was sent. */
  sendAll(): Promise<boolean> {
    this.#sending ??= this.#sendUntilEmpty();
    return this.#sending;
  }

  /** Writes every batch to the spool. One whose hold waits for its acknowledgment also stays in memory. */
  spoolAll(): void {
    for (const batch of this.#batches) {
      if (this.#spool.writeBatch(batch) && !batch.onAcknowledged) this.#removeBatch(batch);
    }
    this.#nextScanMs = 0;
  }

  async #sendUntilEmpty(): Promise<boolean> {
    try {
      await Promise.resolve(); // so that `sendAll` has stored the promise before it is cleared
      for (let batches = this.#takeBatches(); batches.length; batches = this.#takeBatches()) {
        if (!(await this.#sendBatches(batches))) return false;
      }
      return true;
    } catch (error) {
      logInternalError(error);
      return false;
    } finally {
      this.#sending = undefined;
    }
  }

  /** Returns the batches of the next request, which are all paid or all free. */
  #takeBatches(): Batch[] {
    if (!this.#batches.size) this.#loadSpooledBatches();
    const isPaid = this.#batches.values().some((batch) => batch.isPaid);
    const batches = [];
    let length = 0;
    let stepCount = 0;
    for (const batch of this.#batches) {
      if (length >= MAX_REQUEST_LENGTH || stepCount >= MAX_REQUEST_STEPS) break;
      if (batch.isPaid !== isPaid) continue;
      batches.push(batch);
      length += batch.json.length;
      stepCount += batch.stepCount;
    }
    return batches;
  }

  #loadSpooledBatches(): void {
    if (!this.#spooledNames.length && performance.now() >= this.#nextScanMs) {
      this.#spooledNames = this.#spool.listFiles().toReversed();
      this.#nextScanMs = performance.now() + SPOOL_SCAN_INTERVAL_MS;
    }
    while (this.#spooledNames.length && this.#queuedLength < MAX_REQUEST_LENGTH) {
      const batch = this.#spool.readBatch(this.#spooledNames.pop() ?? "");
      if (batch) this.#retainBatch(batch);
    }
  }

  async #sendBatches(batches: Batch[]): Promise<boolean> {
    const json = [...batches.flatMap((batch, index) => [index ? "," : '{"steps":[', batch.json]), "]}"];
    const options = { json, timeoutMs: REQUEST_TIMEOUT_MS };
    const { status, body, description } = await this.#transport.request<StepsResponse>("/steps/exchanges", options);
    if (REJECTION_STATUSES.has(status) && batches.length > 1) return this.#sendSeparately(batches);
    const category = batches[0]?.isPaid ? "paid_steps" : "steps";
    if (REJECTION_STATUSES.has(status)) {
      this.#dropCounter.increment(category, "rejected", description, batches[0]?.stepCount);
    } else if (Array.isArray(body?.rejected)) {
      for (const { reason } of body.rejected) this.#dropCounter.increment(category, "rejected", reason);
    } else {
      warnOnce(`runtab cannot send steps to the tracker, and keeps them in its spool: ${description}`);
      this.spoolAll();
      this.#nextAttemptMs = performance.now() + this.#retryDelayMs;
      this.#retryDelayMs = Math.min(2 * this.#retryDelayMs, MAX_RETRY_DELAY_MS);
      return false;
    }
    this.#retryDelayMs = MIN_RETRY_DELAY_MS;
    for (const batch of batches) {
      this.#removeBatch(batch);
      this.#spool.deleteBatch(batch);
      batch.onAcknowledged?.();
    }
    return true;
  }

  /** One of `batches` may have caused their rejection, or their total size may exceed a proxy's limit. */
  async #sendSeparately(batches: Batch[]): Promise<boolean> {
    for (const batch of batches) {
      if (!(await this.#sendBatches([batch]))) return false;
    }
    return true;
  }

  #retainBatch(batch: Batch): void {
    this.#batches.add(batch);
    this.#queuedLength += batch.json.length;
  }

  #removeBatch(batch: Batch): void {
    if (this.#batches.delete(batch)) this.#queuedLength -= batch.json.length;
  }
}
