"""The rows of the coverage table."""

from tests.support.coverage import hosts, libraries
from tests.support.coverage.check import Row
from tests.support.coverage.libraries import build_spend

SYNC_MODES = ("sync", "stream")
ASYNC_MODES = ("async", "async stream")
ALL_MODES = SYNC_MODES + ASYNC_MODES


def build_litellm_row(model):
    spend = build_spend(libraries.call_litellm, libraries.call_litellm_async, model=model)
    return Row("LiteLLM", f"`{model.partition('/')[0]}/` models", ALL_MODES, spend, is_heavy=True)


def build_httpx_row(module_name):
    spend = build_spend(libraries.call_httpx, libraries.call_httpx_async, module_name=module_name)
    return Row(module_name, "Raw requests", ALL_MODES, spend)


_spend_with_openai = build_spend(libraries.call_openai, libraries.call_openai_async)

LIBRARY_ROWS = [
    Row("openai", "Version 3", ALL_MODES, _spend_with_openai),
    Row("openai", "Version 2", ALL_MODES, _spend_with_openai, is_heavy=True),
    Row("anthropic", "Messages", ALL_MODES, build_spend(libraries.call_anthropic, libraries.call_anthropic_async)),
    Row(
        "google-genai", "On httpx and aiohttp", ALL_MODES, build_spend(libraries.call_genai, libraries.call_genai_async)
    ),
    Row("boto3", "Bedrock Converse", SYNC_MODES, build_spend(libraries.call_boto3)),
    Row("aiobotocore", "Bedrock Converse", ASYNC_MODES, build_spend(None, libraries.call_aiobotocore), is_heavy=True),
    build_litellm_row(f"openai/{libraries.GPT}"),
    build_litellm_row(f"anthropic/{libraries.CLAUDE}"),
    build_litellm_row(f"gemini/{libraries.GEMINI}"),
    build_litellm_row(f"bedrock/{libraries.BEDROCK_CLAUDE}"),
    Row(
        "LiteLLM",
        "`responses`",
        ALL_MODES,
        build_spend(libraries.call_litellm_responses, libraries.call_litellm_responses_async),
        is_heavy=True,
    ),
    Row(
        "LiteLLM",
        "`anthropic_messages`",
        ASYNC_MODES,
        build_spend(None, libraries.call_litellm_messages),
        is_heavy=True,
    ),
    Row(
        "LiteLLM",
        "Router with a fallback",
        ALL_MODES,
        build_spend(libraries.call_router, libraries.call_router_async),
        is_heavy=True,
    ),
    Row(
        "LangGraph",
        "With LangChain's retries and fallbacks",
        ALL_MODES,
        build_spend(libraries.call_langgraph, libraries.call_langgraph_async),
    ),
    Row("CrewAI", "A crew", ALL_MODES, build_spend(libraries.call_crewai, libraries.call_crewai_async), is_heavy=True),
    Row(
        "LlamaIndex",
        "An OpenAI model",
        ALL_MODES,
        build_spend(libraries.call_llama_index, libraries.call_llama_index_async),
        is_heavy=True,
    ),
    build_httpx_row("httpx"),
    build_httpx_row("httpx2"),
    Row("aiohttp", "Raw requests", ASYNC_MODES, build_spend(None, libraries.call_aiohttp)),
    Row("requests", "Raw requests", SYNC_MODES, build_spend(libraries.call_requests)),
    Row("urllib3", "Raw requests", SYNC_MODES, build_spend(libraries.call_urllib3)),
]

HOST_ROWS = [
    Row(
        "multiprocessing",
        "`init` only under `__main__`",
        ("Pool on forkserver", "Pool on spawn", "ProcessPoolExecutor on forkserver"),
        hosts.spend_in_process_pool,
    ),
    Row("gevent", "`patch_all` after `init`", ("Pool.map",), hosts.spend_in_greenlet_pool),
    Row("gunicorn", "`--preload`", ("sync workers", "gevent workers"), hosts.spend_under_gunicorn),
    Row("uvicorn", "FastAPI, ended by SIGTERM", ("streamed response",), hosts.spend_under_uvicorn),
    Row("Celery", "On Redis", ("prefork workers",), hosts.spend_under_celery),
]

ROWS = [*LIBRARY_ROWS, *HOST_ROWS]


def render_table():
    """Return the rows as the Markdown table of docs/providers.md."""
    lines = ["| library or host | tested with | calls |", "|---|---|---|"]
    lines += [f"| {row.name} | {row.details} | {', '.join(row.modes)} |" for row in ROWS]
    return "\n".join(lines)


if __name__ == "__main__":
    print(render_table())
