"""An async support agent that serves several customers concurrently. Each run has a budget that is set in code.

Requires OPENAI_API_KEY. The budget is enforced with or without a tracker.
"""

import asyncio
from typing import Any

from openai import AsyncOpenAI

import runtab

QUESTIONS = {"acme": "Where is order 1001?", "globex": "Keep checking order 1002 until it ships."}


@runtab.tool
async def lookup_order(number: int) -> str:
    """Say where an order is."""
    await asyncio.sleep(0.05)
    return "shipped" if number % 2 else "waiting for stock"


support_agent = runtab.Agent(
    name="support-bot",
    model="gpt-4o-mini",
    instructions="Answer questions about orders.",
    tools=[lookup_order],
    budget_usd="0.004",
)


async def answer_question(client: AsyncOpenAI, customer: str, question: str) -> str:
    """Return the model's answer, or an escalation message if the run exceeds its budget."""
    messages: list[Any] = [{"role": "user", "content": question}]
    try:
        async with support_agent.run(user=customer):
            while True:
                request = support_agent.request("openai", messages)
                reply = await client.chat.completions.create(**request, max_completion_tokens=300)
                results = await support_agent.tools.dispatch_async(reply)
                if not results:
                    return str(reply.choices[0].message.content)
                messages += [reply.choices[0].message, *results]
    except runtab.BudgetExceeded as error:
        return f"Handed to a person. {error}"


async def main() -> None:
    async with AsyncOpenAI() as client:
        answers = await asyncio.gather(
            *(answer_question(client, customer, question) for customer, question in QUESTIONS.items())
        )
    print(*answers, sep="\n")


if __name__ == "__main__":
    runtab.init()
    asyncio.run(main())
