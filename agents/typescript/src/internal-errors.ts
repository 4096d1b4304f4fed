/** Reports the SDK's own faults as process warnings, so that they never reach the host as errors. */

import { describeError } from "./errors.ts";

const MAX_WARNINGS = 100;
const emittedMessages = new Set<string>();

export function warnOnce(message: string): void {
  if (emittedMessages.size >= MAX_WARNINGS || emittedMessages.has(message)) return;
  emittedMessages.add(message);
  process.emitWarning(message, "RuntabWarning");
}

export function logInternalError(error: unknown): void {
  const { type, message } = describeError(error);
  warnOnce(`runtab ignored an internal ${type}: ${message}`);
}

export function suppressInternalErrors(action: () => void): void {
  try {
    action();
  } catch (error) {
    logInternalError(error);
  }
}
