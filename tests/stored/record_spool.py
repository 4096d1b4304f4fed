"""Records steps while the tracker is down, so that they stay in the spool. `make.py` runs this once for each mode."""

import os
import sys
import time

import runtab
from runtab.export import spool


@runtab.tool
def search(query: str) -> str:
    """Search the archive."""
    return f"3 results for {query}"


@runtab.agent("archivist", user="Zoë", tags=["spooled"])
def research(question: str) -> str:
    with runtab.model_call("gpt-4o", input_tokens=1000, max_output_tokens=100) as call:
        call.record(input_tokens=1000, output_tokens=100)
    with runtab.model_call("gpt-image-1", max_cost_usd="0.17") as call:
        call.record(cost_usd="0.042")
    return search(question)


def record_steps():
    """Record one finished run, and exit inside a second."""
    research('naïve 東京 "quoted"')
    with runtab.run("sleeper"):
        time.sleep(2)  # the SDK reports a step as running only after a delay
        runtab.flush(1)
        os._exit(0)


def record_drops():
    """Record a run that does not fit in the spool, which leaves only a report of the dropped steps."""
    spool.MAX_BYTES = 0
    research("dropped")


if __name__ == "__main__":
    runtab.init()
    {"steps": record_steps, "drops": record_drops}[sys.argv[1]]()
