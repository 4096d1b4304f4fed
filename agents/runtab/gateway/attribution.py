"""Names the run of a request, from its runtab key and its headers."""

import asyncio
from urllib.parse import unquote

from runtab.client import get_client
from runtab.core.tags import format_tags, override_tags, parse_tags
from runtab.gateway.api_keys import KeyIdentity
from runtab.tracing.run import RunFactory
from runtab.tracing.step import Step

# The agent names under which these programs' own OpenTelemetry exports are stored, by User-Agent prefix.
_AGENTS_BY_USER_AGENT = {"claude-cli/": "claude-code", "codex": "codex", "GeminiCLI": "gemini-cli"}
_CONVERSATION_HEADERS = ("x-runtab-conversation", "x-claude-code-session-id", "session-id", "session_id")


async def begin_run_step(headers: dict[str, str], identity: KeyIdentity) -> Step:
    """Begin the run of a request. What its key is bound to replaces what its `headers` state."""
    tags = override_tags(parse_tags(_split_tags(headers.get("x-runtab-tags", ""))), parse_tags(identity.tags))
    factory = RunFactory(
        identity.agent or _decode_text(headers.get("x-runtab-agent", "")) or _get_default_agent(headers),
        {
            "user": identity.user or _decode_text(headers.get("x-runtab-user", "")),
            "tags": format_tags(tags),
            "conversation": _decode_text(next(filter(None, map(headers.get, _CONVERSATION_HEADERS)), "")),
            "traceparent": headers.get("traceparent"),
        },
    )
    if not factory.remote_parent:
        return factory.begin_step()
    task = asyncio.create_task(asyncio.to_thread(factory.begin_step))  # it requests the run's limits from the tracker
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:  # the caller has disconnected, and the thread still begins the step
        task.add_done_callback(lambda _: task.result().end(asyncio.CancelledError()))
        raise


def _get_default_agent(headers: dict[str, str]) -> str:
    user_agent = headers.get("user-agent", "")
    names = (name for prefix, name in _AGENTS_BY_USER_AGENT.items() if user_agent.startswith(prefix))
    return next(names, get_client().config.default_agent)


def _split_tags(header_value: str) -> list[str]:
    """Return the comma-separated `key=value`, `key:value` and plain tags, with a colon in each pair."""
    tags = []
    for item in header_value.split(","):
        key, separator, value = item.partition("=")
        is_pair = separator and ":" not in key
        tags.append(f"{_decode_text(key)}:{_decode_text(value)}" if is_pair else _decode_text(item))
    return tags


def _decode_text(header_value: str) -> str:
    """Decode UTF-8, which Go sends as it is, and which clients that allow only ASCII must percent-encode."""
    return unquote(header_value.encode("latin-1")).strip()
