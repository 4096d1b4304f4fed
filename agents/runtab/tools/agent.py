"""`Agent`: the configuration of an agent."""

from collections.abc import Iterable
from typing import Any

from runtab.core.money import Amount
from runtab.tools import formats
from runtab.tools.toolbox import ProviderName, Toolbox, collect_tools
from runtab.tracing.run import Run


class Agent:
    """An agent's name, model, instructions, tools and limits. The application still makes the model calls.

    `tools` is a `Toolbox`, or any value that `collect_tools` accepts.
    """

    def __init__(
        self,
        name: str,
        model: str,
        instructions: str = "",
        tools: Any = (),
        *,
        budget_usd: Amount | None = None,
        budget_tokens: int | None = None,
        max_steps: int | None = None,
    ) -> None:
        self.name = name
        self.model = model
        self.instructions = instructions
        self.tools = tools if isinstance(tools, Toolbox) else collect_tools(tools)
        self.budget_usd = budget_usd
        self.budget_tokens = budget_tokens
        self.max_steps = max_steps

    def run(self, **options: Any) -> Run:
        """Return `runtab.run` with this agent's name and limits. `options` override the limits."""
        limits = {"budget_usd": self.budget_usd, "budget_tokens": self.budget_tokens, "max_steps": self.max_steps}
        return Run(self.name, **{**limits, **options})

    def request(self, provider: ProviderName, messages: Iterable[Any], *, strict: bool = False) -> dict[str, Any]:
        """Return the keyword arguments of a model call: the model, instructions, messages and tools."""
        if isinstance(messages, str):
            raise TypeError("messages must be a list of messages in the provider's format, not a string.")
        schemas = self.tools.schemas(provider, strict=strict)
        options = formats.get_format(provider).build_call_options(self.instructions, list(messages), schemas, strict)
        return {"model": self.model} | {name: value for name, value in options.items() if value}

    def __repr__(self) -> str:
        return f"<Agent {self.name}>"
