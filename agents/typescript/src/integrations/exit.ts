/** Sends the remaining steps when the event loop empties, and writes any that are left to the spool at exit. */

import { client } from "../client.ts";
import { logInternalError, suppressInternalErrors } from "../internal-errors.ts";
import { endStep, failStep } from "../tracing/step.ts";

const FLUSH_TIMEOUT_MS = 3000;

export function installExitHandlers(): void {
  uninstallExitHandlers();
  process.on("beforeExit", flushBeforeExit).on("exit", spoolAtExit);
}

export function uninstallExitHandlers(): void {
  process.off("beforeExit", flushBeforeExit).off("exit", spoolAtExit);
}

/** Node.js emits `beforeExit` again after the flush, when no step is unflushed. */
function flushBeforeExit(): void {
  const exporter = client.tracker?.exporter;
  if (exporter?.hasUnflushedSteps) exporter.flush(FLUSH_TIMEOUT_MS).catch(logInternalError);
}

function spoolAtExit(): void {
  suppressInternalErrors(() => {
    for (const endCall of client.pendingCalls) endCall();
    for (const step of client.openSteps.list()) {
      failStep(step, "ProcessExit", "The process exited during this step.", "cancelled");
      endStep(step);
    }
    client.tracker?.exporter.spoolAll();
  });
}
