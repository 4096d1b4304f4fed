"""The programs that the host rows run, each in a process of its own: `python -m` this module, or serve its apps.

Every program calls a model concurrently as the agent AGENT, until its budget is exhausted.
"""

import json
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

import urllib3

import runtab

CALL_COUNT = 10
REJECTED = "rejected"
AGENT = os.environ["AGENT"]


def call_model(_=None):
    """Call through urllib3, which is the fastest client to import."""
    body = {"model": "gpt-4o", "max_tokens": 1000, "messages": [{"role": "user", "content": "Hello"}]}
    try:
        urllib3.PoolManager().request("POST", f"{os.environ['OPENAI_BASE_URL']}/chat/completions", json=body)
    except runtab.BudgetExceeded:
        return REJECTED
    return "ok"


def run_process_pool(mode):
    pool_name, _, start_method = mode.partition(" on ")
    context = multiprocessing.get_context(start_method)
    with runtab.run(AGENT), context.Pool(2) if pool_name == "Pool" else ProcessPoolExecutor(2, context) as pool:
        return list(pool.map(call_model, range(CALL_COUNT)))


def run_greenlet_pool():
    from gevent import monkey, pool

    monkey.patch_all()
    with runtab.run(AGENT):
        return pool.Pool(4).map(call_model, range(CALL_COUNT))


def create_wsgi_app():
    runtab.init()

    def app(environ, start_response):
        with runtab.run(AGENT):
            outcome = call_model()
        start_response("200 OK", [])
        return [outcome.encode()]

    return app


def create_asgi_app():
    from fastapi import FastAPI
    from fastapi.responses import StreamingResponse

    runtab.init()
    app = FastAPI()

    @app.get("/")
    @runtab.agent(AGENT)
    async def stream_outcomes():
        return StreamingResponse(f"{call_model()} " for _ in range(CALL_COUNT))

    return app


def create_celery_app(broker_url):
    from celery import Celery

    app = Celery(broker=broker_url, backend=broker_url)
    app.task(name="call_model")(runtab.agent(AGENT)(call_model))
    return app


def run_celery_worker(broker_url):
    options = ["--concurrency=2", "--without-mingle", "--without-gossip", "--without-heartbeat"]
    create_celery_app(broker_url).worker_main(["worker", *options])


if __name__ == "__main__":
    runtab.init()
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
