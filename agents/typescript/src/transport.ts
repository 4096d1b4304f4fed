/** HTTP to the tracker. It uses `node:http`, so the host's patches and mocks of `fetch` do not affect it. */

import http from "node:http";
import https from "node:https";
import { text as readText } from "node:stream/consumers";

import type { Config } from "./config.ts";
import { describeError } from "./errors.ts";
import { isObject, parseJson } from "./json.ts";

const IDLE_SOCKET_TIMEOUT_MS = 4000;
const MAX_DETAIL_LENGTH = 300;

export interface TrackerResponse<Body> {
  /** 0 if there was no response. */
  status: number;
  /** Set for a 200 response that is a JSON object. */
  body?: Body;
  /** Describes the response or the error, for messages. */
  description: string;
}

interface RequestOptions {
  /** A large body is given in parts, which are not copied. */
  json?: string | (string | Buffer)[];
  timeoutMs: number;
  /** Whether the process must stay alive until the response. */
  keepsAlive?: boolean;
}

export class Transport {
  readonly #config: Config;
  readonly #protocol: typeof http | typeof https;
  readonly #agent: http.Agent;

  constructor(config: Config) {
    this.#config = config;
    this.#protocol = config.url.startsWith("https:") ? https : http;
    this.#agent = new this.#protocol.Agent({ keepAlive: true, timeout: IDLE_SOCKET_TIMEOUT_MS });
  }

  /** Sends a POST if there is `json`, and otherwise a GET. It never rejects. */
  async request<Body>(path: string, { json, timeoutMs, keepsAlive }: RequestOptions): Promise<TrackerResponse<Body>> {
    const controller = new AbortController();
    const timer = setTimeout(() => controller.abort(), timeoutMs);
    if (!keepsAlive) timer.unref();
    try {
      const response = await this.#send(path, json, controller.signal);
      const status = response.statusCode ?? 0;
      const body = parseJson(await readText(response));
      const detail = isObject(body) && typeof body.detail === "string" ? body.detail.slice(0, MAX_DETAIL_LENGTH) : "";
      return {
        status,
        body: status === 200 && isObject(body) ? (body as Body) : undefined,
        description: `HTTP ${status}${detail && ` (${detail})`}`,
      };
    } catch (error) {
      const isTimeout = controller.signal.aborted;
      return { status: 0, description: isTimeout ? `no response in ${timeoutMs} ms` : describeError(error).message };
    } finally {
      clearTimeout(timer);
    }
  }

  #send(path: string, json: RequestOptions["json"], signal: AbortSignal): Promise<http.IncomingMessage> {
    return new Promise((resolve, reject) => {
      const parts = [json ?? []].flat();
      const options = {
        method: json === undefined ? "GET" : "POST",
        headers: {
          authorization: `Bearer ${this.#config.apiKey}`,
          "content-type": "application/json",
          "content-length": parts.reduce((sum, part) => sum + Buffer.byteLength(part), 0),
        },
        agent: this.#agent,
        signal,
      };
      const request = this.#protocol
        .request(`${this.#config.url}/api/v1${path}`, options, resolve)
        .on("socket", (socket) => socket.unref())
        .on("error", reject);
      for (const part of parts) request.write(part);
      request.end();
    });
  }
}

/** Returns whether a request that got `status` may succeed if it is repeated. */
export function isTransientStatus(status: number): boolean {
  return status === 0 || status === 408 || status === 429 || status >= 500;
}
