/** runtab records what an agent's runs do and cost, and stops an agent before it overspends. */

import { client } from "./client.ts";
import { buildConfig, type InitOptions } from "./config.ts";
import { installDispatcher } from "./integrations/dispatcher.ts";
import { installExitHandlers, uninstallExitHandlers } from "./integrations/exit.ts";
import { installFetch } from "./integrations/fetch.ts";
import { suppressInternalErrors } from "./internal-errors.ts";

export type { InitOptions } from "./config.ts";
export { BudgetExceeded, findBudgetExceeded } from "./errors.ts";
export { instrumentFetch } from "./integrations/fetch.ts";
export { defineTool, ToolTimeout, type Tool, type ToolDefinition, type ToolHandler } from "./tools/define-tool.ts";
export type { CallOptions, ExecutionContext } from "./tools/execution-context.ts";
export { zodToToolParameters, type ToolParameters } from "./tools/schema.ts";
export { collectTools, type Toolbox, type ToolOutcome } from "./tools/toolbox.ts";
export { currentRun, run, type RunHandle, type RunOptions } from "./tracing/run.ts";

const DEFAULT_FLUSH_TIMEOUT_MS = 10_000;

// A client stores `fetch` when it is constructed, which is often before `init`. Until then the patch records nothing.
suppressInternalErrors(installFetch);

/** Attaches the tracker that `options` or the environment names. With none, runs and tools work and are not recorded. */
export function init(options: InitOptions = {}): void {
  const config = buildConfig(options, process.env);
  client.configure(config);
  const disabled = config.disabledIntegrations;
  if (!disabled.has("fetch")) suppressInternalErrors(installFetch);
  if (!disabled.has("fetch") && !disabled.has("dispatcher")) suppressInternalErrors(installDispatcher);
  suppressInternalErrors(disabled.has("exit") ? uninstallExitHandlers : installExitHandlers);
}

/** Sends every ended step, and returns whether the tracker has them all. Any that it does not have are in the spool. */
export async function flush(timeoutMs = DEFAULT_FLUSH_TIMEOUT_MS): Promise<boolean> {
  return (await client.tracker?.exporter.flush(Math.min(timeoutMs, 2 ** 31 - 1))) ?? true;
}
