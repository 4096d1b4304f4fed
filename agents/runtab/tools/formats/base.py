"""The interface that each provider's tool format implements."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from runtab.tools.definition import Tool
from runtab.tools.result import Outcome

# The client libraries declare their parameters as TypedDicts, for which a type checker rejects `dict[str, Any]`.
type ParamList = list[Any]


class ToolRequest(NamedTuple):
    """A tool call that a model requested."""

    name: str
    arguments: Any  # JSON text or a parsed value
    id: str = ""


class ToolFormat(Protocol):
    """A module that converts tools, calls and results to and from one API's format."""

    def build_schemas(self, tools: Sequence[Tool], is_strict: bool) -> ParamList:
        """Return the `tools` argument of a model call."""

    def build_call_options(
        self, instructions: str, messages: ParamList, tools: ParamList, is_strict: bool
    ) -> dict[str, Any]:
        """Return the keyword arguments of a model call, except `model`."""

    def parse_request(self, item: Any) -> ToolRequest | None:
        """Return the request in one item of a reply, or None if the item is not a function call in this format."""

    def build_result_messages(self, requests: Sequence[ToolRequest], outcomes: Sequence[Outcome]) -> ParamList:
        """Return the messages that report the outcome of each request to the model."""
