/** Copies the responses of any implementation of `fetch`. */

import { Readable } from "node:stream";

const NULL_BODY_STATUSES = new Set([204, 205, 304]);

/** Returns a built-in `Response` that has `body`, and is otherwise equal to `response`. */
export function copyResponse(response: Response, body: ReadableStream<Uint8Array>): Response {
  const { headers, redirected, status, statusText, type, url } = response;
  return Object.defineProperties(new Response(body, { headers, status, statusText }), {
    url: { value: url },
    redirected: { value: redirected },
    type: { value: type },
  });
}

/**
 * Returns `response`, or a copy of it if its body is a Node.js stream, as that of node-fetch is.
 *
 * A clone of such a body blocks once the unread original has filled its buffer.
 */
export function convertToWebResponse(response: Response): Response {
  const body: unknown = response.body;
  if (!(body instanceof Readable) || NULL_BODY_STATUSES.has(response.status)) return response;
  return copyResponse(response, ReadableStream.from<Uint8Array>(body));
}
