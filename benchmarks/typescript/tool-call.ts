/**
 * Records tool calls with the library that the first argument names, and prints the CPU microseconds of each.
 *
 * The time includes encoding and exporting, to the loopback server at RUNTAB_URL.
 */

import { setImmediate as yieldToEventLoop } from "node:timers/promises";

const [library, callCountText] = process.argv.slice(2);
const CALL_COUNT = Number(callCountText);
const CALLS_PER_RUN = 50;

async function search({ query, limit }) {
  return {
    query,
    results: [{ title: "Why there are two tides a day", url: "https://example.com/tides", rank: limit }],
  };
}

async function createRuntabRecorder() {
  const { defineTool, flush, init, run } = await import("../../agents/typescript/src/index.ts");
  init();
  const tool = defineTool({ name: "search", description: "Search the web", parameters: { type: "object" } }, search);
  return { tool, run: (fn) => run("benchmark", fn), flush };
}

/** Records what runtab does: the arguments, the result and any error. Unlike runtab, it masks nothing. */
async function createOpenTelemetryRecorder() {
  const { context, SpanStatusCode } = await import("@opentelemetry/api");
  const { AsyncLocalStorageContextManager } = await import("@opentelemetry/context-async-hooks");
  const { OTLPTraceExporter } = await import("@opentelemetry/exporter-trace-otlp-proto");
  const { BatchSpanProcessor, TracerProvider } = await import("@opentelemetry/sdk-trace");
  context.setGlobalContextManager(new AsyncLocalStorageContextManager().enable());
  const exporter = new OTLPTraceExporter({ url: `${process.env.RUNTAB_URL}/v1/traces`, concurrencyLimit: Infinity });
  // With the default queue, it would drop spans.
  const processor = new BatchSpanProcessor({ exporter, maxQueueSize: 2 * CALL_COUNT });
  const provider = new TracerProvider({ spanProcessors: [processor] });
  const tracer = provider.getTracer("benchmark");

  function recordSpan(name, attributes, fn) {
    return tracer.startActiveSpan(name, { attributes }, async (span) => {
      try {
        const result = await fn();
        if (result) span.setAttribute("gen_ai.tool.call.result", JSON.stringify(result));
        return result;
      } catch (error) {
        span.setStatus({ code: SpanStatusCode.ERROR, message: String(error) });
        throw error;
      } finally {
        span.end();
      }
    });
  }

  function tool(input) {
    const attributes = {
      "gen_ai.operation.name": "execute_tool",
      "gen_ai.tool.name": "search",
      "gen_ai.tool.call.arguments": JSON.stringify(input),
    };
    return recordSpan("execute_tool search", attributes, () => search(input));
  }

  return { tool, run: (fn) => recordSpan("invoke_agent benchmark", {}, fn), flush: () => provider.forceFlush() };
}

async function measureMicroseconds(recorder) {
  const started = process.cpuUsage();
  for (let callCount = 0; callCount < CALL_COUNT; callCount += CALLS_PER_RUN) {
    await recorder.run(async () => {
      for (let index = 0; index < CALLS_PER_RUN; index++) await recorder.tool({ query: `tides ${index}`, limit: 3 });
    });
    await yieldToEventLoop();
  }
  await recorder.flush(60_000);
  const { user, system } = process.cpuUsage(started);
  return (user + system) / CALL_COUNT;
}

const recorder = await (library === "runtab" ? createRuntabRecorder() : createOpenTelemetryRecorder());
await measureMicroseconds(recorder); // lets the JIT compiler finish
console.log(await measureMicroseconds(recorder));
