"""Builders for steps of the native protocol."""

import itertools

from tracker.common.timestamps import SECOND_US, now_us

_id_counter = itertools.count(1)


def make_trace_id():
    return f"{next(_id_counter):032x}"


def make_step(kind="other", name="step", parent=None, *, start_us=None, seconds=1, **fields):
    """Return a finished step: a child of `parent`, or the root of a new trace."""
    if start_us is None:
        start_us = parent["start_us"] if parent else now_us() - int(seconds * SECOND_US)
    return {
        "trace_id": parent["trace_id"] if parent else make_trace_id(),
        "id": f"{next(_id_counter):016x}",
        "parent_id": parent["id"] if parent else None,
        "kind": kind,
        "name": name,
        "status": "ok",
        "start_us": start_us,
        "end_us": start_us + int(seconds * SECOND_US),
        **fields,
    }


def make_agent_step(name="bot", parent=None, **fields):
    return make_step("agent", name, parent, agent=name, **fields)


def make_model_step(parent=None, input_tokens=1000, output_tokens=100, model="gpt-4o", call=(), **fields):
    """Return a model step. With the default arguments it costs $0.0035."""
    usage = {"input_tokens": input_tokens, "output_tokens": output_tokens}
    return make_step("model", model, parent, call={"model": model, "usage": usage, **dict(call)}, **fields)


def make_step_with_cost(usd, parent=None, **fields):
    """Return a model step with a stated cost."""
    return make_model_step(parent, call={"cost_usd": str(usd)}, **fields)


def make_tool_step(parent=None, name="search", **fields):
    return make_step("tool", name, parent, **fields)


def as_running(finished_step):
    """Return the version of a step that is sent when it starts."""
    return {**finished_step, "status": "running", "end_us": None}
