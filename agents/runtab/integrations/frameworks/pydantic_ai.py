"""The integration of Pydantic AI."""

from typing import Any

from runtab.integrations.base import Integration
from runtab.integrations.patching import Args, Kwargs, Method, wrap_on_import
from runtab.internal_errors import suppress_internal_errors


class PydanticAIIntegration(Integration):
    """Adds a capability to each run. Every way to run an agent calls `Agent.iter`."""

    name = "pydantic_ai"

    def install(self) -> None:
        wrap_on_import("pydantic_ai.agent", "Agent.iter", self._add_capability)

    def _add_capability(self, method: Method, agent: object, args: Args, kwargs: Kwargs) -> Any:
        if self.is_enabled:
            with suppress_internal_errors:
                from runtab.integrations.frameworks.pydantic_ai_capability import RecordingCapability

                kwargs["capabilities"] = [*(kwargs.get("capabilities") or ()), RecordingCapability()]
        return method(*args, **kwargs)
