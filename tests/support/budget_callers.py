"""A program whose 16 callers make a seeded mix of calls, for each scenario that it reads from stdin.

Processes with an even index call from threads, and the others from asyncio tasks. For each scenario it prints a JSON
object that counts the outcomes of each kind of call.
"""

import asyncio
import inspect
import json
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from random import Random

import openai

import runtab
from runtab.budgets import hold_renewer
from tests.support.budget_workload import CONVERSATION_ID, FILE_ID, MAX_CALLS_PER_CALLER, TIMEOUT_S

CALLER_COUNT = 16


def start_call(client, kind, random, previous_response_id):
    """Make a call of `kind`. Its prompt starts with the kind and a seed, from which the provider derives its reply."""
    text = f"{kind} {random.random()} " + "word " * random.randint(0, 40)
    chat = {"model": "gpt-4o", "messages": [{"role": "user", "content": text}]}
    file_parts = [{"type": "text", "text": text}, {"type": "file", "file": {"file_id": FILE_ID}}]
    chat_options = {
        "uncapped": {},
        "capped": {"max_tokens": random.choice([100, 300, 800])},
        "choices": {"n": 4},
        "file": {"messages": [{"role": "user", "content": file_parts}], "max_tokens": 200},
        "stream": {"stream": True},
        "abandoned": {"stream": True, "max_tokens": random.choice([None, 500, 500])},
        "timeout": {"timeout": TIMEOUT_S, "max_tokens": random.choice([None, 500, 500])},
    }
    if kind in chat_options:
        return client.chat.completions.create(**chat | chat_options[kind])
    responses_options = {
        "reasoning": {"model": "gpt-5"},
        "continued": {"model": "gpt-4o", "previous_response_id": previous_response_id},
        "conversation": {"model": "gpt-4o", "conversation": CONVERSATION_ID},
    }
    return client.responses.create(input=text, **responses_options[kind])


async def run_caller(client, scenario, seed):
    """Make calls until one with no cap, which can use the last of a budget, is refused. Return the outcomes."""
    random = Random(f"{scenario['agent']} {seed}")
    outcomes = Counter()
    previous_response_id = None
    for _ in range(MAX_CALLS_PER_CALLER):
        kind = random.choice(scenario["kinds"])
        try:
            with runtab.run(scenario["agent"]), runtab.run("worker"):
                response = await resolve(start_call(client, kind, random, previous_response_id))
                if kind == "abandoned":
                    await resolve(response.close())
                elif kind == "stream":
                    assert [event async for event in response] if hasattr(response, "__aiter__") else list(response)
                elif kind in ("reasoning", "continued"):
                    assert response.status == "completed"
                    previous_response_id = response.id
                elif kind in ("uncapped", "choices"):
                    assert {choice.finish_reason for choice in response.choices} == {"stop"}
            outcomes[f"{kind} ok"] += 1
        except openai.APITimeoutError:
            outcomes[f"{kind} timed_out"] += 1
        except runtab.BudgetExceeded as error:
            outcomes[f"{kind} {error.reason}"] += 1
            if kind == "uncapped" and "truncated" not in str(error):
                break
    return outcomes


async def resolve(result):
    return await result if inspect.isawaitable(result) else result


def run_caller_in_thread(client, scenario, seed):
    """With a synchronous client the coroutine never suspends, so it needs no event loop."""
    try:
        run_caller(client, scenario, seed).send(None)
    except StopIteration as stop:
        return stop.value
    raise AssertionError("The caller suspended.")


async def run_scenarios(process_index):
    client = (openai.AsyncOpenAI if process_index % 2 else openai.OpenAI)(max_retries=1)
    assert client.chat.completions
    assert client.responses
    seeds = range(process_index * CALLER_COUNT, (process_index + 1) * CALLER_COUNT)
    print("ready", flush=True)
    for line in sys.stdin:
        scenario = json.loads(line)
        hold_renewer.TTL_S = scenario["ttl_s"]
        if process_index % 2:
            results = await asyncio.gather(*(run_caller(client, scenario, seed) for seed in seeds))
        else:
            with ThreadPoolExecutor(CALLER_COUNT) as pool:
                futures = [pool.submit(run_caller_in_thread, client, scenario, seed) for seed in seeds]
            results = [future.result() for future in futures]
        assert runtab.flush(60) == 0
        print(json.dumps(sum(results, Counter())), flush=True)


if __name__ == "__main__":
    runtab.init()
    asyncio.run(run_scenarios(int(sys.argv[1])))
