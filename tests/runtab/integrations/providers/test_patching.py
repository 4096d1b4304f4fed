"""Installing and disabling the provider integrations."""

import logging

import pytest

from runtab.integrations.patching import wrap_on_import
from tests.support.providers import call_chat, create_openai_client


def test_init_imports_no_client_library(unattached_fake_tracker):
    result = unattached_fake_tracker.run_script("""
        import sys, runtab
        runtab.init()
        print({"openai", "anthropic", "google.genai", "httpx2", "aiohttp", "botocore"} & sys.modules.keys())
    """)
    assert result.stdout == "set()\n", result.stderr


@pytest.mark.parametrize("exit_statement", ["", "os._exit(0)", "signal.raise_signal(signal.SIGTERM)"])
def test_libraries_are_patched_once_in_any_import_order_and_open_streams_end_at_exit(
    unattached_fake_tracker, provider, exit_statement
):
    script = f"""
        import os, signal
        import openai, runtab
        openai_client = openai.OpenAI()
        runtab.init()
        runtab.init()
        import anthropic
        hello = [dict(role="user", content="Hello")]
        openai_client.chat.completions.create(model="gpt-4o", messages=hello)
        anthropic_client = anthropic.Anthropic()
        stream = anthropic_client.messages.create(model="claude-sonnet-5", messages=hello, max_tokens=9, stream=True)
        next(stream)
        print(type(anthropic._base_client.__loader__).__name__, flush=True)
        {exit_statement}
    """
    result = unattached_fake_tracker.run_script(script, **provider.env)
    assert result.stderr == ""
    assert result.stdout == "SourceFileLoader\n"
    steps = unattached_fake_tracker.get_ended_steps()
    assert [step["name"] for step in steps] == ["gpt-4o", "claude-sonnet-5"]
    assert [step["status"] for step in steps] == ["ok", "cancelled"]


@pytest.mark.parametrize(("integration_name", "step_count"), [("http", 0), ("httpx", 0), ("urllib3", 1)])
def test_disabled_integration_passes_calls_through_unrecorded(fake_tracker, provider, integration_name, step_count):
    fake_tracker.init(disabled_integrations=[integration_name])
    call_chat(create_openai_client(provider.url))
    assert len(provider.calls) == 1
    assert len(fake_tracker.get_steps()) == step_count


def test_library_without_the_patched_method_logs_a_warning_with_its_name(caplog):
    with caplog.at_level(logging.WARNING):
        wrap_on_import("httpx2", "Client._missing_method", wrapper=None)
    assert "does not support this version of httpx2, which has no Client._missing_method" in caplog.text
