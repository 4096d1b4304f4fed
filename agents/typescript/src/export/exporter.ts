/** Batches ended steps, shows open ones as running, and sends heartbeats. */

import type { Config } from "../config.ts";
import { MAX_HEARTBEAT_RUNS } from "../generated/constants.ts";
import type { Heartbeat } from "../generated/protocol.ts";
import { suppressInternalErrors } from "../internal-errors.ts";
import type { OpenSteps, StepData } from "../step-data.ts";
import { waitWithTimeout } from "../timers.ts";
import type { Transport } from "../transport.ts";
import { DropCounter } from "./drop-counter.ts";
import { encodeStep } from "./encoding.ts";
import { Sender } from "./sender.ts";
import { Spool } from "./spool.ts";

const SEND_INTERVAL_MS = 250;
const HEARTBEAT_INTERVAL_MS = 20_000;
const HEARTBEAT_TIMEOUT_MS = 5000;
const MAX_BATCH_STEPS = 2000;
const MAX_BATCH_BYTES = 2 ** 19;
const MAX_BYTES_PER_CODE_UNIT = 3;
const COMMA = ",".charCodeAt(0);

export class Exporter {
  readonly dropCounter = new DropCounter();
  /** Whether a step has ended since the last flush began. */
  hasUnflushedSteps = false;
  readonly #config: Config;
  readonly #transport: Transport;
  readonly #sender: Sender;
  readonly #openSteps: OpenSteps;
  readonly #timer: NodeJS.Timeout;
  /** The open batch: its steps, each preceded by a comma. */
  readonly #buffer = Buffer.allocUnsafeSlow(MAX_BATCH_BYTES);
  #byteCount = 0;
  #stepCount = 0;
  #nextHeartbeatMs = performance.now() + HEARTBEAT_INTERVAL_MS;

  constructor(config: Config, transport: Transport, openSteps: OpenSteps) {
    this.#config = config;
    this.#transport = transport;
    this.#openSteps = openSteps;
    this.#sender = new Sender(transport, new Spool(config.projectDirectory, this.dropCounter), this.dropCounter);
    this.#timer = setInterval(() => suppressInternalErrors(() => this.#sendPeriodically()), SEND_INTERVAL_MS).unref();
  }

  /** Queues a step. One that is paid, or has a hold, is sent at once. */
  addStep(step: StepData): void {
    const json = encodeStep(step, this.#config, this.dropCounter);
    this.hasUnflushedSteps = true;
    const isPaid = step.endUs > 0 && (step.isPaid || step.onAcknowledged !== undefined);
    const maxByteCount = 1 + json.length * MAX_BYTES_PER_CODE_UNIT;
    if (isPaid || maxByteCount > MAX_BATCH_BYTES) {
      const onAcknowledged = isPaid ? step.onAcknowledged : undefined;
      this.#sender.addBatch({ json: Buffer.from(json), stepCount: 1, isPaid, onAcknowledged });
      this.#sender.sendWhenDue();
      return;
    }
    if (this.#stepCount >= MAX_BATCH_STEPS || this.#byteCount + maxByteCount > MAX_BATCH_BYTES) {
      this.#closeBatch();
      this.#sender.sendWhenDue();
    }
    this.#buffer[this.#byteCount++] = COMMA;
    this.#byteCount += this.#buffer.write(json, this.#byteCount);
    this.#stepCount++;
  }

  /** Returns whether the tracker acknowledged every step within `timeoutMs`. If not, they are in the spool. */
  async flush(timeoutMs: number): Promise<boolean> {
    this.#announceOpenSteps();
    this.#closeBatch();
    this.hasUnflushedSteps = false;
    const isSent = await waitWithTimeout(this.#sendStepsAndDrops(), timeoutMs);
    if (!isSent) this.#sender.spoolAll();
    return isSent ?? false;
  }

  /** Writes every unsent step to the spool, synchronously. */
  spoolAll(): void {
    this.#closeBatch();
    this.#sender.spoolAll();
  }

  /** Stops the periodic work, after one more attempt to send. */
  stop(): void {
    clearInterval(this.#timer);
    this.spoolAll();
    this.#sender.sendWhenDue();
  }

  async #sendStepsAndDrops(): Promise<boolean> {
    const isSent = await this.#sender.sendAll();
    if (isSent && this.dropCounter.hasUnreportedDrops) await this.#sendHeartbeat();
    return isSent;
  }

  #sendPeriodically(): void {
    this.#announceOpenSteps();
    this.#closeBatch();
    this.#sender.sendWhenDue();
    if (performance.now() >= this.#nextHeartbeatMs) void this.#sendHeartbeat();
  }

  #announceOpenSteps(): void {
    for (const step of this.#openSteps.list()) {
      if (step.isAnnounced) continue;
      step.isAnnounced = true;
      this.addStep(step);
    }
  }

  #closeBatch(): void {
    if (!this.#stepCount) return;
    const json = Buffer.from(this.#buffer.subarray(1, this.#byteCount));
    this.#sender.addBatch({ json, stepCount: this.#stepCount, isPaid: false });
    this.#byteCount = 0;
    this.#stepCount = 0;
  }

  async #sendHeartbeat(): Promise<void> {
    this.#nextHeartbeatMs = performance.now() + HEARTBEAT_INTERVAL_MS;
    if (!this.#openSteps.size && !this.dropCounter.hasUnreportedDrops) return;
    const traceIds = new Set(this.#openSteps.list().map((step) => step.scope.traceId));
    const heartbeat: Heartbeat = {
      trace_ids: [...traceIds].slice(0, MAX_HEARTBEAT_RUNS),
      drops: this.dropCounter.buildReport(this.#config.defaultAgent),
    };
    this.dropCounter.hasUnreportedDrops = false;
    const options = { json: JSON.stringify(heartbeat), timeoutMs: HEARTBEAT_TIMEOUT_MS };
    const { status } = await this.#transport.request("/heartbeat", options);
    if (status !== 204 && heartbeat.drops) this.dropCounter.hasUnreportedDrops = true;
  }
}
