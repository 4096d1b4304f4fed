/** The clock of steps, and waiting with a timeout. */

import { performance } from "node:perf_hooks";

const MAX_CLOCK_DRIFT_MS = 20;
let clockOffsetMs = performance.timeOrigin;

/** Returns microseconds since the Unix epoch. */
export function getTimeUs(): number {
  return Math.round((clockOffsetMs + performance.now()) * 1000);
}

/** Corrects `getTimeUs`, whose monotonic clock does not advance while the machine is suspended. */
export function synchronizeClock(): void {
  const wallClockOffsetMs = Date.now() - performance.now();
  if (Math.abs(wallClockOffsetMs - clockOffsetMs) > MAX_CLOCK_DRIFT_MS) clockOffsetMs = wallClockOffsetMs;
}

/** Waits for `promise`, keeping the process alive. Returns undefined after `timeoutMs`. */
export async function waitWithTimeout<Result>(
  promise: Promise<Result>,
  timeoutMs: number,
): Promise<Result | undefined> {
  const timeout = Promise.withResolvers<undefined>();
  const timer = setTimeout(timeout.resolve, timeoutMs, undefined);
  try {
    return await Promise.race([promise, timeout.promise]);
  } finally {
    clearTimeout(timer);
  }
}
