"""Agents for test_crashes.py. Imports the slow libraries once, then forks an attempt for each line of stdin.

An attempt kills itself at its `kill_at`-th crash point: before and after each call, inside a tool, and between the
chunks of a stream.
"""

import asyncio
import gc
import itertools
import json
import os
import signal
import ssl
import sys
import traceback
import zlib

import httpx2
import openai
from langchain.agents import create_agent
from langchain_core.tools import tool as langchain_tool
from langchain_openai import ChatOpenAI

import runtab
from runtab.client import get_client

TLS_CONTEXT = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # the default one takes long to load its certificates
crash_points = itertools.count()
job = {}


def pass_crash_point(*_):
    if next(crash_points) == job["kill_at"]:
        os.kill(os.getpid(), signal.SIGKILL)


def log_event(*event):
    with open(job["event_path"], "a") as file:
        file.write(json.dumps(event) + "\n")


def pay_invoice(invoice: str, key: str = "") -> str:
    pass_crash_point()
    log_event("paid", invoice, key)
    pass_crash_point()
    return f"receipt {zlib.crc32(invoice.encode())}"


@runtab.tool
def pay(invoice: str, context: runtab.ExecutionContext) -> str:
    """Pay an invoice."""
    return pay_invoice(invoice, context.idempotency_key)


def receive_response(response_id):
    log_event("received", response_id)
    pass_crash_point()


def create_http_client():
    return httpx2.Client(verify=TLS_CONTEXT, event_hooks={"request": [pass_crash_point]})


def run_loop():
    client = openai.OpenAI(http_client=create_http_client())
    tools = runtab.collect_tools(pay)
    messages = [{"role": "user", "content": "Pay the invoices."}]
    while True:
        request = {"model": "gpt-4o", "max_tokens": 1000, "messages": messages, "tools": tools.schemas("openai")}
        response = client.chat.completions.create(**request)
        receive_response(response.id)
        message = response.choices[0].message
        if not message.tool_calls:
            return message.content
        messages += [message, *tools.dispatch(response)]
        log_event("returned", json.loads(message.tool_calls[0].function.arguments)["invoice"])


def run_graph():
    @langchain_tool("pay")
    def pay_without_runtab(invoice: str) -> str:
        """Pay an invoice."""
        return pay_invoice(invoice)

    http_clients = {"http_client": create_http_client(), "http_async_client": httpx2.AsyncClient(verify=TLS_CONTEXT)}
    graph = create_agent(ChatOpenAI(model="gpt-4o", max_tokens=1000, **http_clients), [pay_without_runtab])
    for state in graph.stream({"messages": [("user", "Pay the invoices.")]}, stream_mode="values"):
        message = state["messages"][-1]
        if message.type == "ai":
            receive_response(message.response_metadata["id"])
        elif message.type == "tool":
            log_event("returned", state["messages"][-2].tool_calls[0]["args"]["invoice"])
    return message.content


async def run_parallel_calls():
    client = openai.AsyncOpenAI(http_client=httpx2.AsyncClient(verify=TLS_CONTEXT))

    async def ask(prompt):
        text = ""
        messages = [{"role": "user", "content": prompt}]
        stream = await client.chat.completions.create(model="gpt-4o", max_tokens=1000, messages=messages, stream=True)
        async for chunk in stream:
            text += chunk.choices[0].delta.content or ""
            pass_crash_point()
        receive_response(chunk.id)
        return text

    @runtab.agent("worker")
    async def run_worker(topic):
        draft = await ask(topic)
        receipt = pay(topic)
        log_event("returned", topic)
        return await ask(f"{draft} {await ask('The same for every worker.')} {receipt}")

    results = await asyncio.gather(*map(run_worker, "abc"), return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return " ".join(results)


AGENTS = {"loop": run_loop, "langgraph": run_graph, "parallel": lambda: asyncio.run(run_parallel_calls())}


def run_attempt():
    try:
        with runtab.run("bot", checkpoint=job["checkpoint"], budget_usd=job["budget_usd"]):
            answer = AGENTS[job["agent"]]()
        log_event("answer", answer)
    except runtab.BudgetExceeded:
        log_event("stopped")
    except BaseException:
        log_event("error", traceback.format_exc())


if __name__ == "__main__":
    runtab.init()
    get_client().budgets.policy_poller.policy.prices.load()
    for line in sys.stdin:
        job = json.loads(line)
        if job["checkpoint"] is None:  # here, so that the forks inherit what the libraries build on first use
            run_attempt()
            crash_points = itertools.count()
            gc.freeze()
        elif os.fork():
            os.wait()
        else:
            run_attempt()
            os._exit(0)
        print(flush=True)
