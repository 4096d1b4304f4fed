"""OpenAI's Decisions API. Every question is answered as a predicate."""

import re
from dataclasses import replace

from runtab.testing.formats import openai_responses
from runtab.testing.script import JsonObject, Request, ScriptedExchange

PATH_PATTERN = re.compile(r"/v1/decisions$")


def parse_request(path: str, body: JsonObject) -> Request:
    return replace(openai_responses.parse_request(path, body), api="decisions", provider="openai-decisions")


def build_response(exchange: ScriptedExchange) -> JsonObject:
    questions = exchange.request.body["questions"]
    answers = [{"type": "predicate", "name": question.get("name"), "probability": 0.5} for question in questions]
    return {"model": exchange.model, "answers": answers, "usage": openai_responses.build_response(exchange)["usage"]}
