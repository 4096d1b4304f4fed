import assert from "node:assert/strict";
import { spawnSync } from "node:child_process";
import { mkdtempSync } from "node:fs";
import { describe, test } from "node:test";

import * as support from "./support.ts";

/** Runs `source` as a module in a new process, whose calls belong to the agent `label`. */
function runScript(label, source, spoolDirectory = mkdtempSync("spool-")) {
  const env = { ...process.env, RUNTAB_AGENT: label, RUNTAB_SPOOL_DIR: spoolDirectory };
  const result = spawnSync(process.execPath, ["--input-type=module", "--eval", source], {
    env,
    encoding: "utf8",
    timeout: 60_000,
  });
  assert.equal(result.stderr, "");
  return result;
}

describe("process", () => {
  test("a client constructed before the import is recorded and refused, and the steps are sent at exit", async () => {
    const { status } = runScript(
      "early",
      `import assert from "node:assert/strict";
      import OpenAI from "openai";
      const openai = new OpenAI();
      const { BudgetExceeded, init, run } = await import("runtab");
      init();
      const request = ${JSON.stringify(support.buildChatRequest("early"))};
      await openai.chat.completions.create(request);
      const chunks = await Array.fromAsync(await openai.chat.completions.create({ ...request, stream: true }));
      assert.equal(chunks.map((chunk) => chunk.choices[0].delta.content ?? "").join(""), "Hello.");
      await run("early", { budgetUsd: 0 }, () => assert.rejects(openai.chat.completions.create(request), BudgetExceeded));`,
    );
    assert.equal(status, 0);
    await support.assertRecordedAsBilled("early");
    assert.equal((await support.getBill("early")).bodies.length, 2);
  });

  for (const [label, ending] of Object.entries({
    killed: "process.kill(process.pid, 'SIGKILL')",
    exited: "process.exit()",
  })) {
    test(`a paid step survives ${ending}, and the next process sends it`, async () => {
      const spoolDirectory = mkdtempSync("spool-");
      const body = JSON.stringify(support.buildChatRequest(label));
      const source = `import { init } from "runtab";
        init();
        await fetch(process.env.OPENAI_BASE_URL + "/chat/completions", { method: "POST", body: ${JSON.stringify(body)} });
        ${ending};`;
      runScript(label, source, spoolDirectory);
      runScript("successor", `import { flush, init } from "runtab"; init(); await flush();`, spoolDirectory);
      await support.assertRecordedAsBilled(label);
    });
  }
});
