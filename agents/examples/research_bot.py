"""A research agent that uses the OpenAI client directly. One tool call fails, and the model recovers from the error.

Requires OPENAI_API_KEY, and the RUNTAB_URL and RUNTAB_API_KEY that `runtab serve` prints.
"""

import sys
from typing import Any

from openai import OpenAI

import runtab

PAGES = {"heat-pumps": "Air-source heat pumps give about three units of heat for each unit of power."}


@runtab.tool
def search_web(query: str, max_results: int = 10) -> list[str]:
    """Search the web, and return the names of pages."""
    return ["heat-pump-prices", "heat-pumps"][:max_results]


@runtab.tool
def fetch_page(name: str) -> str:
    """Read a page that a search found."""
    if name not in PAGES:
        raise PermissionError("403 Forbidden")
    return PAGES[name]


@runtab.agent("research-bot", max_steps=50)
def research_question(question: str) -> str:
    """Call the model in a loop, and run its tool calls, until it returns an answer."""
    client = OpenAI()
    tools = runtab.collect_tools(search_web, fetch_page)
    messages: list[Any] = [{"role": "user", "content": question}]
    while True:
        reply = client.chat.completions.create(
            model="gpt-4o", messages=messages, tools=tools.schemas("openai"), max_completion_tokens=1000
        )
        message = reply.choices[0].message
        if not message.tool_calls:
            return message.content or ""
        messages += [message, *tools.dispatch(reply)]


if __name__ == "__main__":
    runtab.init()
    print(research_question(" ".join(sys.argv[1:]) or "Is a heat pump worth it for a small flat?"))
