"""The replies of the fake provider to the example agents."""

import re

from runtab.testing import Reply, Request, ToolCall

_RESEARCH_CALLS = (
    ToolCall("search_web", {"query": "heat pump small flat"}),
    ToolCall("fetch_page", {"name": "heat-pump-prices"}),
    ToolCall("fetch_page", {"name": "heat-pumps"}),
)


def build_reply(request: Request, delay_s: float = 0) -> Reply:
    """Return the next tool call of the support agent or the research agent, or else its final text."""
    result_count = len(request.tool_results)
    tool_calls = []
    if "lookup_order" in request.tools:
        text = "Your order has shipped."
        input_tokens = 1800 + 150 * result_count
        if request.tool_results[-1:] != ["shipped"]:
            order_number = re.findall(r"\d+", request.messages[1].text)[0]
            tool_calls = [ToolCall("lookup_order", {"number": int(order_number)})]
    else:
        text = "Yes: it gives about three units of heat for each unit of power."
        input_tokens = 4000 * (result_count + 1)
        if result_count < len(_RESEARCH_CALLS):
            call = _RESEARCH_CALLS[result_count]
            tool_calls = [ToolCall(call.name, call.arguments)]  # a new object, so that it gets a new call id
    if tool_calls:
        return Reply(tool_calls=tool_calls, input_tokens=input_tokens, output_tokens=60, delay_s=delay_s)
    return Reply(text, input_tokens=input_tokens, output_tokens=240, delay_s=delay_s)
