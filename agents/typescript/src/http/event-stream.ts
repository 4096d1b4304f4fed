/**
 * Relays a provider's stream to the caller, and ends its call exactly once.
 *
 * The stream is read as fast as it arrives, whether or not the caller reads it. So a stream that is dropped is still
 * settled with its real usage, and no call can wait forever for the hold of a stream that its own caller has open.
 */

import { isObject, type JsonObject } from "../json.ts";
import { failStep } from "../tracing/step.ts";
import type { ModelCall } from "./model-call.ts";
import { copyResponse } from "./response-copy.ts";
import type { Frame } from "./response-reader.ts";

const CHAT_FINISH_REASON = /"finish_reason":\s*"(?!")/;

/** Returns a copy of `response` whose body is recorded. With `hidesUsage`, it omits a chat stream's usage event. */
export function relayStream(
  response: Response,
  body: ReadableStream<Uint8Array>,
  call: ModelCall,
  hidesUsage: boolean,
): Response {
  const stream = new ReadableStream(new StreamRelay(body, call, hidesUsage), { highWaterMark: 0 });
  const copy = copyResponse(response, stream);
  copy.headers.delete("content-length");
  return copy;
}

class StreamRelay {
  readonly #upstream: ReadableStreamDefaultReader<Uint8Array>;
  readonly #call: ModelCall;
  readonly #hidesUsage: boolean;
  #unreadText = "";
  /** A caller may stop at the event with the finish reason, so that is withheld until the usage after it is read. */
  #withheldText = "";
  #outcome: { error?: unknown } | undefined;
  #wakeCaller = (): void => {};

  constructor(body: ReadableStream<Uint8Array>, call: ModelCall, hidesUsage: boolean) {
    this.#upstream = body.getReader();
    this.#call = call;
    this.#hidesUsage = hidesUsage;
    void this.#readUpstream();
  }

  async pull(controller: ReadableStreamDefaultController<Uint8Array>): Promise<void> {
    while (!this.#unreadText && !this.#outcome) {
      await new Promise<void>((resolve) => {
        this.#wakeCaller = resolve;
      });
    }
    if (this.#unreadText) {
      controller.enqueue(new TextEncoder().encode(this.#unreadText));
      this.#unreadText = "";
    } else if (this.#outcome?.error) {
      controller.error(this.#outcome.error);
    } else {
      controller.close();
    }
  }

  async cancel(reason: unknown): Promise<void> {
    const { step, reader } = this.#call;
    if (!step.endUs && !reader.isFinished)
      failStep(step, "Abandoned", "The caller stopped reading the response.", "cancelled");
    this.#endCall();
    await this.#upstream.cancel(reason).catch(() => {});
  }

  async #readUpstream(): Promise<void> {
    const reader = this.#call.reader;
    const decoder = new TextDecoder();
    let readError: unknown;
    try {
      for (let chunk = await this.#upstream.read(); !chunk.done; chunk = await this.#upstream.read()) {
        for (const frame of reader.readFrames(decoder.decode(chunk.value, { stream: true }))) this.#relayFrame(frame);
        if (reader.isDone) this.#endCall();
        if (this.#unreadText) this.#wakeCaller();
      }
      const lastFrame = reader.readLastFrame();
      // A server may answer a stream request with one JSON value.
      if (!reader.isStream) reader.readBody(this.#unreadText + lastFrame.text);
      this.#relayFrame(lastFrame);
    } catch (error) {
      readError = error;
    }
    this.#endCall(reader.isFinished ? undefined : readError);
    const truncationError = this.#call.findTruncationError();
    if (!truncationError) this.#unreadText += this.#withheldText;
    this.#outcome = { error: truncationError ?? readError };
    this.#wakeCaller();
  }

  #relayFrame({ text, event }: Frame): void {
    if (this.#call.findTruncationError()) return;
    const visibleText = this.#hidesUsage && event && isUsageOnlyEvent(event) ? "" : text;
    this.#withheldText += visibleText;
    if (CHAT_FINISH_REASON.test(text) && !event?.usage) return;
    this.#unreadText += this.#withheldText;
    this.#withheldText = "";
  }

  #endCall(error?: unknown): void {
    this.#call.end({ error: this.#call.findTruncationError() ?? error });
  }
}

function isUsageOnlyEvent(event: JsonObject): boolean {
  return isObject(event.usage) && Array.isArray(event.choices) && event.choices.length === 0;
}
