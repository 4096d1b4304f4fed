"""A scripted fake model provider, for tests and demos that use the real client libraries at no cost."""

from runtab.testing.prompt_cache import PromptCache
from runtab.testing.provider import Provider
from runtab.testing.script import Message, Reply, Request, Script, ScriptedExchange, ToolCall

__all__ = ["Message", "PromptCache", "Provider", "Reply", "Request", "Script", "ScriptedExchange", "ToolCall"]
