/** Counts what the process has dropped, for its heartbeats. */

import type { DropCount, DropReport } from "../generated/protocol.ts";
import { warnOnce } from "../internal-errors.ts";
import { generateId } from "../step-data.ts";

export class DropCounter {
  hasUnreportedDrops = false;
  readonly #processId = generateId(16);
  readonly #counts = new Map<string, DropCount>();

  increment(what: DropCount["what"], reason: DropCount["reason"], cause: string, count = 1): void {
    this.#counts.getOrInsert(`${what} ${reason}`, { what, reason, count: 0 }).count += count;
    this.hasUnreportedDrops = true;
    warnOnce(`runtab dropped ${what.replace("_", " ")}: ${cause}`);
  }

  buildReport(service: string): DropReport | null {
    return this.#counts.size ? { process: this.#processId, service, counts: [...this.#counts.values()] } : null;
  }
}
