"""The SDK's settings, from the arguments of `init` and the environment."""

import hashlib
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterable
from typing import NamedTuple
from urllib.parse import urlsplit

from runtab import validation
from runtab.core import redaction
from runtab.core.names import normalize_name
from runtab.core.tags import Tags, parse_tags
from runtab.internal_errors import logger, suppress_internal_errors

DEFAULT_URL = "http://127.0.0.1:8740"

# Every patch of the host, by the name that `disabled_integrations` takes. A disabled one is never imported.
INTEGRATION_PATHS = {
    "threading": "runtab.integrations.threading.ThreadingIntegration",
    "multiprocessing": "runtab.integrations.multiprocessing.MultiprocessingIntegration",
    "joblib": "runtab.integrations.joblib.JoblibIntegration",
    "asyncio": "runtab.integrations.asyncio.AsyncioIntegration",
    "gevent": "runtab.integrations.gevent.GeventIntegration",
    "streaming_response": "runtab.integrations.streaming_response.StreamingResponseIntegration",
    "atexit": "runtab.integrations.shutdown.AtexitIntegration",
    "os_exit": "runtab.integrations.shutdown.OsExitIntegration",
    "sigterm": "runtab.integrations.shutdown.SigtermIntegration",
    "fork_warning": "runtab.integrations.fork_warning.ForkWarningIntegration",
    "http": "runtab.integrations.http.interceptor.HttpInterceptor",
    "httpx": "runtab.integrations.http.httpx.HttpxIntegration",
    "aiohttp": "runtab.integrations.http.aiohttp.AiohttpIntegration",
    "urllib3": "runtab.integrations.http.urllib3.Urllib3Integration",
    "botocore": "runtab.integrations.http.botocore.BotocoreIntegration",
    "websockets": "runtab.integrations.websocket.websockets.WebsocketsIntegration",
    "google_genai": "runtab.integrations.google_genai.GoogleGenAIIntegration",
    "litellm": "runtab.integrations.litellm.LiteLLMIntegration",
    "rejections": "runtab.integrations.rejections.RejectionsIntegration",
    "tool_messages": "runtab.integrations.tool_messages.ToolMessagesIntegration",
    "langchain": "runtab.integrations.frameworks.langchain.LangChainIntegration",
    "langgraph": "runtab.integrations.frameworks.langchain.LangGraphIntegration",
    "openai_agents": "runtab.integrations.frameworks.openai_agents.OpenAIAgentsIntegration",
    "pydantic_ai": "runtab.integrations.frameworks.pydantic_ai.PydanticAIIntegration",
    "crewai": "runtab.integrations.frameworks.crewai.CrewAIIntegration",
    "mcp": "runtab.integrations.frameworks.mcp.McpIntegration",
    "opentelemetry": "runtab.integrations.opentelemetry.OpenTelemetryIntegration",
}
# These carry a run and its limits in code to other code, so without `init` the first run enables each one of whose
# modules is imported.
PROPAGATION_INTEGRATIONS = {
    "threading": ("runtab",),
    "multiprocessing": ("runtab",),
    "joblib": ("joblib", "loky"),
    "gevent": ("gevent",),
    "streaming_response": ("starlette", "django", "werkzeug"),
}


class Config(NamedTuple):
    default_agent: str  # owns the calls that are made outside any run
    url: str = ""  # empty when no tracker is attached
    api_key: str = ""
    spool_directory: str = ""
    capture_content: bool = True
    hold_output_tokens: int | None = None
    disabled_integrations: frozenset[str] = frozenset()
    on_outage: str = "stop"  # or "continue": whether to make paid calls while the tracker's policy is unknown
    is_url_invalid: bool = False
    mask: Callable[[str], str] | None = None
    mask_personal_data: bool = False
    tags: Tags | None = None  # of every run of the process

    @property
    def project_directory(self) -> str:
        """The spool subdirectory of this URL and key, so that spooled steps reach only their own project."""
        digest = hashlib.sha256(ascii((self.url, self.api_key)).encode()).hexdigest()
        return os.path.join(self.spool_directory, digest[:32])


def build_config(
    *,
    url: str | None,
    api_key: str | None,
    capture_content: bool,
    hold_output_tokens: int | None,
    on_outage: str | None,
    spool_dir: str | os.PathLike[str] | None,
    disabled_integrations: Iterable[str],
    mask: Callable[[str], str] | None,
    mask_personal_data: bool,
    tags: Iterable[object] | None,
) -> Config:
    """Validate the arguments of `init`, and fill in those that are None from the environment."""
    if not isinstance(capture_content, bool):  # the string "false" is truthy, and would send all content
        raise TypeError(f"capture_content must be True or False, not {capture_content!r}.")
    if not isinstance(mask_personal_data, bool):
        raise TypeError(f"mask_personal_data must be True or False, not {mask_personal_data!r}.")
    if mask is not None and (not callable(mask) or inspect.iscoroutinefunction(mask)):
        raise TypeError(f"mask must be a synchronous function that takes and returns a string, not {mask!r}.")
    api_key = get_setting("api_key", api_key, "RUNTAB_API_KEY")
    url = get_setting("url", url, "RUNTAB_URL") or (DEFAULT_URL if api_key else "")
    spool_directory = get_setting("spool_dir", spool_dir and os.fspath(spool_dir), "RUNTAB_SPOOL_DIR")
    base_url = normalize_url(url)
    return Config(
        default_agent=get_default_agent(),
        url=base_url,
        is_url_invalid=bool(url) and not base_url,
        on_outage=_get_outage_action(on_outage),
        api_key=api_key,
        spool_directory=_resolve_spool_directory(spool_directory),
        capture_content=capture_content,
        hold_output_tokens=validation.parse_count("hold_output_tokens", hold_output_tokens, minimum=1),
        disabled_integrations=_validate_integration_names(disabled_integrations),
        mask=mask,
        mask_personal_data=mask_personal_data,
        tags=_get_process_tags(tags),
    )


def get_default_agent() -> str:
    """Return RUNTAB_AGENT, else OTEL_SERVICE_NAME, else the name of the running script or package."""
    script_path = os.path.splitext(sys.argv[0] if sys.argv else "")[0]
    script_directory, script_name = os.path.split(script_path)
    if script_name == "__main__":
        script_name = os.path.basename(script_directory)
    elif script_name.startswith("-"):  # python -c
        script_name = ""
    candidates = (os.environ.get("RUNTAB_AGENT"), os.environ.get("OTEL_SERVICE_NAME"), script_name)
    return next(filter(None, map(normalize_name, candidates)), "python")


def normalize_url(url: str) -> str:
    """Return the tracker's base URL. For an invalid one, log a warning and return "", so that the host still starts."""
    if not url:
        return ""
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not re.search(r"[\0- ]", url):
            host = parts.netloc.rpartition("@")[2].lower()
            path_prefix = parts.path.rstrip("/").removesuffix("/api/v1")
            return f"{parts.scheme}://{host}{path_prefix}"
        cause = "it must have the form http://host:port"
    except ValueError as error:
        cause = str(error)
    logger.warning(
        "runtab cannot use RUNTAB_URL %r (%s), so nothing is sent.", redaction.mask_and_truncate(url, 200), cause
    )
    return ""


def get_setting(parameter: str, value: object, environment_variable: str) -> str:
    if not isinstance(value, str | None):
        raise TypeError(f"{parameter} must be a string, not {type(value).__name__}.")
    # Docker's --env-file keeps the quotes around a value.
    return (value or os.environ.get(environment_variable, "")).strip().strip("\"'")


def _get_process_tags(tags: Iterable[object] | None) -> Tags:
    """Return the tags of RUNTAB_TAGS, such as `team=core,env=prod`, and `tags`, which win for a key that both have."""
    items = get_setting("tags", None, "RUNTAB_TAGS").split(",")
    environment_tags = (re.sub("^([^:=]*)=", r"\1:", item) for item in items)
    return parse_tags([*environment_tags, *validation.normalize_tags(tags)])


def _get_outage_action(on_outage: str | None) -> str:
    action = get_setting("on_outage", on_outage, "RUNTAB_ON_OUTAGE").lower() or "stop"
    if action not in ("stop", "continue"):
        raise ValueError(f"on_outage, or RUNTAB_ON_OUTAGE, must be 'stop' or 'continue', not {action!r}.")
    return action


def _resolve_spool_directory(path: str) -> str:
    if path:
        return os.path.abspath(os.path.expanduser(path))
    with suppress_internal_errors:  # the user may have no home directory
        from platformdirs import user_state_dir

        return os.path.join(user_state_dir("runtab", appauthor=False), "spool")
    return os.path.abspath("runtab-spool")


def _validate_integration_names(names: Iterable[str]) -> frozenset[str]:
    if not isinstance(names, Iterable):
        raise TypeError(f"disabled_integrations must be a list of names, not {type(names).__name__}.")
    names = [names] if isinstance(names, str) else list(names)
    for name in names:
        if name not in INTEGRATION_PATHS:
            raise ValueError(f"disabled_integrations must be among {', '.join(INTEGRATION_PATHS)}, not {name!r}.")
    return frozenset(names)
