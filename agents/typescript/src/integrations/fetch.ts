/** Patches the global `fetch`. */

import { client } from "../client.ts";
import { BudgetExceeded } from "../errors.ts";
import { findInterception, sendIntercepted } from "../http/interceptor.ts";
import { deliverRefusal } from "../http/refusal.ts";
import type { Fetch } from "../http/request.ts";

let installedFetch: Fetch | undefined;

/** Returns a `fetch` whose model calls are recorded and limited, for a client that is given its own. */
export function instrumentFetch(fetch: Fetch): Fetch {
  return wrapFetch(fetch, () => true);
}

/** Patches the global `fetch`, unless it is the patched one. A framework may have replaced that. */
export function installFetch(): void {
  if (globalThis.fetch === installedFetch) return;
  installedFetch = wrapFetch(globalThis.fetch, () => !client.config.disabledIntegrations.has("fetch"));
  globalThis.fetch = installedFetch;
}

/** The proxy keeps the name and the properties of `fetch`, which other libraries' patches and mocks rely on. */
function wrapFetch(fetch: Fetch, isEnabled: () => boolean): Fetch {
  return new Proxy(fetch, {
    apply(target, thisArgument, args: Parameters<Fetch>) {
      const interception = isEnabled() && findInterception(target, ...args);
      if (!interception) return Reflect.apply(target, thisArgument, args);
      return sendIntercepted(interception).catch((error: unknown) => {
        if (error instanceof BudgetExceeded) return deliverRefusal(error, interception.request.headers);
        throw error;
      });
    },
  });
}
