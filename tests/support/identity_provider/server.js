// An OpenID Connect provider on a free loopback port, which it prints. It exits when its standard input closes.
// `PUT /users/SUBJECT` sets a user's claims, and the login form takes any subject, with no password.

import { once } from "node:events";
import { createServer } from "node:http";
import { json, text } from "node:stream/consumers";

import Provider from "oidc-provider";

const LOGIN_FORM = `<!doctype html><title>Identity provider</title>
<form method="post"><label>Subject <input name="subject"></label><button>Authorize</button></form>`;

const claimsBySubject = new Map();
const server = createServer().listen(0, "127.0.0.1");
await once(server, "listening");
const { port } = server.address();

// The issuer has a trailing slash, as those of Auth0 and authentik do.
const provider = new Provider(`http://127.0.0.1:${port}/`, {
  claims: { email: ["email", "email_verified"], profile: ["preferred_username"], groups: ["groups"] },
  features: { devInteractions: { enabled: false }, registration: { enabled: true } },
  findAccount: (_, subject) => ({ accountId: subject, claims: () => ({ ...claimsBySubject.get(subject), sub: subject }) }),
  pkce: { required: () => true },
  ttl: { IdToken: 300, AccessToken: 3600, Interaction: 3600, Grant: 3600, Session: 3600 },
});
const handleProtocolRequest = provider.callback();

async function finishLogin(request, response) {
  const accountId = new URLSearchParams(await text(request)).get("subject");
  if (!accountId) return provider.interactionFinished(request, response, { error: "access_denied" });
  const { params } = await provider.interactionDetails(request, response);
  const grant = new provider.Grant({ accountId, clientId: params.client_id });
  grant.addOIDCScope(params.scope);
  return provider.interactionFinished(request, response, { login: { accountId }, consent: { grantId: await grant.save() } });
}

server.on("request", async (request, response) => {
  const [, route, name] = request.url.split("/");
  if (route === "users") {
    claimsBySubject.set(name, await json(request));
    response.end();
  } else if (route !== "interaction") {
    await handleProtocolRequest(request, response);
  } else if (request.method === "POST") {
    await finishLogin(request, response);
  } else {
    response.setHeader("Content-Type", "text/html").end(LOGIN_FORM);
  }
});

console.log(port);
process.stdin.resume().on("end", () => process.exit());
