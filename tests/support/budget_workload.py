"""The provider's side of the workload in `budget_callers`."""

from random import Random

from runtab.testing import Reply

FILE_ID = "file-report"
CONVERSATION_ID = "conv-shared"
STORED_TOKENS = {FILE_ID: 12_000, CONVERSATION_ID: 6000}
MAX_OUTPUT_TOKENS = {"gpt-4o": 16_384, "gpt-5": 128_000}
MAX_CALLS_PER_CALLER = 200
TIMEOUT_S = 0.5

KINDS = ["uncapped", "uncapped", "capped", "choices", "file", "stream", "reasoning", "continued", "conversation"]
FAULT_KINDS = ["abandoned", "timeout"]


def build_reply(request):
    """Return a reply that is usually short. A call whose outcome the caller never sees has the longest possible one."""
    max_tokens = MAX_OUTPUT_TOKENS[request.model]
    if (request.max_output_tokens or 0) > max_tokens:
        return Reply(f"The cap exceeds the model's maximum of {max_tokens}.", status=400)
    prompt = request.messages[-1].text
    kind = prompt.split()[0]
    random = Random(prompt)
    if kind in FAULT_KINDS:
        return Reply("Hi", output_tokens=max_tokens, delay_s=4 * TIMEOUT_S if kind == "timeout" else 0)
    output_tokens = max_tokens if random.random() < 0.02 else random.randint(20, 400)
    reasoning_tokens = random.randint(0, min(2000, max_tokens - output_tokens)) if kind == "reasoning" else 0
    return Reply(
        "Hi",
        output_tokens=output_tokens + reasoning_tokens,
        reasoning_tokens=reasoning_tokens,
        delay_s=random.uniform(0, 0.1),
    )
