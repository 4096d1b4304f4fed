"""OpenAI's Decisions API, whose input and usage have the shapes of the Responses API."""

from runtab.core.providers import openai_common, openai_responses
from runtab.core.providers.json_utils import JsonObject, dump_json
from runtab.core.providers.messages import Message
from runtab.core.providers.request import ModelRequest


def parse_request(body: JsonObject) -> ModelRequest:
    input_request = openai_responses.parse_request(body)
    return ModelRequest(
        model=input_request.model,
        messages=input_request.messages,
        max_output_tokens=0,  # output is not billed
        output_format=body["questions"],
        cache_write_keys=openai_common.CACHE_WRITE_KEYS,
        provider="openai-decisions",  # the catalog has this API's rates apart from those of the same models elsewhere
    )


class DecisionsParser(openai_common.OpenAIResponseParser):
    """Parses a Decisions API response."""

    def _parse_body(self, body: JsonObject) -> None:
        self._set_id_and_model(body.get("id"), body.get("model"))
        self._messages = [Message("assistant", dump_json(body.get("answers")).decode())]
        if isinstance(usage := body.get("usage"), dict):
            self._set_usage(openai_responses.parse_usage(usage))
