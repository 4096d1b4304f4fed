/** The `Client`, which owns all of the SDK's state. */

import { AsyncLocalStorage } from "node:async_hooks";

import { HoldRenewer } from "./budgets/hold-renewer.ts";
import { PolicyPoller } from "./budgets/policy-poller.ts";
import { findStopError } from "./budgets/policy.ts";
import { buildConfig, type Config } from "./config.ts";
import { Exporter } from "./export/exporter.ts";
import { OpenSteps, type Scope, type StepData } from "./step-data.ts";
import { Transport } from "./transport.ts";

/** The parts that exist only while a tracker is attached. */
export interface Tracker {
  transport: Transport;
  exporter: Exporter;
  poller: PolicyPoller;
  holds: HoldRenewer;
}

class Client {
  config = buildConfig({}, {});
  tracker: Tracker | undefined;
  readonly currentStep = new AsyncLocalStorage<StepData>();
  readonly openSteps = new OpenSteps();
  /** By the hash of an account and a model: the service tier that served a request which named none. */
  readonly accountTiers = new Map<string, string>();
  /** The hashes of recent conversations, whose messages are not recorded again. */
  readonly recordedConversations = new Set<string>();
  /** The chat URLs and models that reject `stream_options`. */
  readonly serversWithoutUsageOption = new Set<string>();
  /** For each model call in progress, a function that ends it with what has been received. */
  readonly pendingCalls = new Set<() => void>();

  configure(config: Config): void {
    this.tracker?.poller.stop();
    this.tracker?.exporter.stop();
    this.config = config;
    this.tracker = undefined;
    if (!config.url) return;
    const transport = new Transport(config);
    this.tracker = {
      transport,
      exporter: new Exporter(config, transport, this.openSteps),
      poller: new PolicyPoller(
        config,
        transport,
        () => this.openSteps.size > 0,
        () => this.openSteps.list().forEach((step) => this.#abortIfStopped(step.scope)),
      ),
      holds: new HoldRenewer(transport),
    };
  }

  /** Returns the signal that aborts when the run of `scope` is stopped, or its agent is suspended. */
  getStopSignal(scope: Scope): AbortSignal {
    scope.abortController ??= new AbortController();
    this.#abortIfStopped(scope);
    return scope.abortController.signal;
  }

  #abortIfStopped(scope: Scope): void {
    const error = scope.abortController && findStopError(this.tracker?.poller.policy, scope);
    if (error) scope.abortController?.abort(error);
  }
}

export const client = new Client();
