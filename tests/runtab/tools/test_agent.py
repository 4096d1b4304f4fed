import pytest

import runtab
from runtab.tools import Agent, tool

QUESTION = {"role": "user", "content": "Weather?"}


@tool
def get_weather(city: str): ...


def test_agent_applies_name_and_limits_to_each_run(fake_tracker):
    agent = Agent("limited-bot", "gpt-4o", tools=get_weather, max_steps=1)
    for _ in range(2):
        with agent.run(user="acme"):
            get_weather("Oslo")
            with pytest.raises(runtab.BudgetExceeded):
                get_weather("Oslo")
    steps = fake_tracker.get_steps("agent")
    assert {step["agent"] for step in steps} == {"limited-bot"}
    assert {step["user"] for step in steps} == {"acme"}


def test_agent_request_omits_empty_tools_and_instructions():
    assert Agent("bare", "m").request("anthropic", [QUESTION]) == {"model": "m", "messages": [QUESTION]}
