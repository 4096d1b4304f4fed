/**
 * Collects the JSON of a provider's response: one body, or the events of a stream.
 *
 * It knows no format, only the names of the fields that the formats share.
 */

import { isObject, parseJson, type JsonObject } from "../json.ts";
import { getTimeUs } from "../timers.ts";

const MAX_EVENTS = 2000; // after merging
const FRAME_END = /\r\n\r\n|\n\n|\r\r/g;
const MAX_FRAME_END_LENGTH = 4;
// These match only JSON members, because a quote inside a string is escaped.
const FINISH_REASON = /"(?:finish_reason|stop_reason|finishReason)":\s*"(?!")/;
const TRUNCATION =
  /"(?:finish_reason|stop_?[Rr]eason|finishReason|reason)":\s*"(?:length|max_tokens|max_output_tokens|MAX_TOKENS|CONTINUATION)"/;
const LAST_EVENT = /^data: ?\[DONE\]|"type":\s*"(?:message_stop|response\.(?:completed|incomplete|failed))"/m;

const DELTA_KEYS = new Set(
  "arguments content delta partial_json reasoning reasoning_content refusal text thinking".split(" "),
);
// These tell apart the texts that one stream interleaves.
const POSITION_KEYS = ["index", "output_index", "content_index", "summary_index", "thought"];
// These differ between events that are otherwise equal.
const VOLATILE_KEYS = ["created", "logprobs", "obfuscation", "sequence_number"];

export interface Frame {
  text: string;
  event?: JsonObject;
}

export class ResponseReader {
  /** In a stream, each text is whole in the event that began it, so that a secret that spans deltas is masked. */
  readonly events: JsonObject[] = [];
  isStream = false;
  /** The model has stopped generating. */
  isFinished = false;
  /** It stopped at a token limit. */
  isTruncated = false;
  /** The stream has sent its last event. */
  isDone = false;
  /** The last output count in a top-level `usage`. */
  outputTokens = 0;
  firstTokenAtUs = 0;
  #buffer = "";
  readonly #firstNodeByText = new Map<string, JsonObject>();
  readonly #mergedEvents = new Set<string>();

  /** Yields each frame that `chunk` completes, after recording it. */
  *readFrames(chunk: string): Generator<Frame> {
    let searchStart = Math.max(0, this.#buffer.length - MAX_FRAME_END_LENGTH + 1);
    this.#buffer += chunk;
    for (;;) {
      FRAME_END.lastIndex = searchStart;
      if (!FRAME_END.test(this.#buffer)) return;
      const text = this.#buffer.slice(0, FRAME_END.lastIndex);
      this.#buffer = this.#buffer.slice(text.length);
      searchStart = 0;
      yield this.#recordFrame(text);
    }
  }

  /** Records and returns what follows the last complete frame. A server may omit the last blank line. */
  readLastFrame(): Frame {
    const text = this.#buffer;
    this.#buffer = "";
    return this.#recordFrame(text);
  }

  /** Records a whole response, which is JSON or a stream whatever its Content-Type says. */
  readBody(text: string): void {
    const document = parseJson(text);
    if (document === undefined) {
      Array.from(this.readFrames(text));
      this.readLastFrame();
      return;
    }
    this.#detectEnd(text);
    this.isStream = Array.isArray(document); // a Gemini stream that was requested without `alt=sse`
    for (const event of [document].flat().filter(isObject)) this.#addEvent(event);
  }

  #recordFrame(text: string): Frame {
    const lines = text.split(/[\r\n]+/).filter((line) => line.startsWith("data:"));
    const event = parseJson(lines.map((line) => line.slice("data:".length)).join("\n"));
    this.isStream ||= lines.length > 0;
    this.#detectEnd(text);
    if (!isObject(event)) return { text };
    this.#addEvent(event);
    return { text, event };
  }

  #detectEnd(text: string): void {
    this.isDone ||= LAST_EVENT.test(text);
    this.isFinished ||= this.isDone || FINISH_REASON.test(text);
    this.isTruncated ||= TRUNCATION.test(text);
  }

  #detectTruncation(event: JsonObject): void {
    const resource = isObject(event.interaction) ? event.interaction : event;
    // Gemini's interactions state no reason, unlike OpenAI's responses.
    this.isTruncated ||= resource.status === "incomplete" && !("incomplete_details" in resource);
    const tokenCount = isObject(event.usage) && (event.usage.completion_tokens ?? event.usage.output_tokens);
    if (typeof tokenCount === "number") this.outputTokens = tokenCount;
  }

  #addEvent(event: JsonObject): void {
    this.#detectTruncation(event);
    if (this.isStream && this.#mergeDeltas(event, String(event.type))) {
      const json = JSON.stringify(event);
      if (this.#mergedEvents.has(json)) return;
      if (this.#mergedEvents.size < MAX_EVENTS) this.#mergedEvents.add(json);
    }
    // The first events identify the response, and the last have its usage.
    if (this.events.push(event) > MAX_EVENTS) this.events.splice(MAX_EVENTS / 2, 1);
  }

  /** Moves each delta in `node` to the event that began its text, and returns whether there was one. */
  #mergeDeltas(node: JsonObject, parentPath: string): boolean {
    const path = parentPath + POSITION_KEYS.map((key) => node[key]).join();
    let hasMerged = false;
    for (const [key, value] of Object.entries(node)) {
      if (VOLATILE_KEYS.includes(key)) {
        delete node[key];
      } else if (typeof value === "string" && value && DELTA_KEYS.has(key)) {
        this.firstTokenAtUs ||= getTimeUs();
        const firstNode = this.#firstNodeByText.getOrInsert(path + key, node);
        if (firstNode === node) continue;
        firstNode[key] = `${firstNode[key] as string}${value}`;
        node[key] = "";
        hasMerged = true;
      } else if (typeof value === "object" && key !== "args") {
        for (const [position, child] of [value].flat().entries()) {
          if (isObject(child) && this.#mergeDeltas(child, `${path}${key}${child.index ?? position}`)) hasMerged = true;
        }
      }
    }
    return hasMerged;
  }
}
