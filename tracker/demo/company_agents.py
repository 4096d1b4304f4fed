"""The rest of the fictional company: each team's smaller agents, and its developers' coding agents."""

from tracker.demo import sample_agents
from tracker.demo.sample_agents import (
    FETCH_PAGE,
    ISSUE_REFUND,
    LOOKUP_ORDER,
    READ_FILE,
    RUN_SQL,
    RUN_TESTS,
    SEARCH_HELP,
    SEARCH_WEB,
    SampleAgent,
)

DEVELOPERS = ("ana@example.com", "ben@example.com", "chen@example.com", "dara@example.com")

_PROVIDERS_BY_PREFIX = {"gpt": "openai", "claude": "anthropic", "gemini": "google"}
_TOOLS_BY_TEAM = {
    "support": (LOOKUP_ORDER, SEARCH_HELP, ISSUE_REFUND),
    "sales": (SEARCH_WEB, FETCH_PAGE),
    "marketing": (SEARCH_WEB, FETCH_PAGE),
    "research": (SEARCH_WEB, FETCH_PAGE),
    "data": (RUN_SQL,),
    "finance": (RUN_SQL, READ_FILE),
    "platform": (READ_FILE, RUN_TESTS),
}
_CUSTOMER_FACING_TEAMS = ("support", "sales", "research", "data")

# For each team: an agent's name, its model, its runs a day, its prompt tokens and its task.
_AGENT_ROWS_BY_TEAM = {
    "support": (
        ("ticket-triage", "claude-haiku-4-5", 3, 6000, "Route this ticket to the right queue."),
        ("refund-checker", "gpt-4o", 2, 9000, "Is this order eligible for a refund?"),
        ("reply-translator", "gemini-2.5-flash", 2, 3000, "Translate this reply into Spanish."),
        ("escalation-writer", "claude-sonnet-4-5", 1, 24_000, "Summarize this case for an engineer."),
    ),
    "sales": (
        ("lead-scorer", "gpt-5-mini", 2, 8000, "Score this lead from its website."),
        ("account-briefer", "gpt-4o", 2, 30_000, "Brief me before tomorrow's renewal call."),
        ("proposal-writer", "claude-sonnet-4-5", 1, 45_000, "Draft a proposal for 200 seats."),
        ("call-notes", "gemini-2.5-flash", 1, 20_000, "List the action items of this call."),
    ),
    "marketing": (
        ("copy-editor", "claude-sonnet-4-5", 1, 12_000, "Tighten this landing page."),
        ("seo-auditor", "gpt-5-mini", 1, 25_000, "Find the pages that lost traffic."),
        ("newsletter-writer", "gpt-4o", 1, 18_000, "Write this week's newsletter."),
    ),
    "research": (
        ("patent-scout", "gemini-2.5-pro", 1, 70_000, "Find prior art for this claim."),
        ("fact-checker", "gpt-4o", 2, 22_000, "Check the figures in this report."),
    ),
    "data": (
        ("report-builder", "gemini-2.5-pro", 1, 40_000, "Build the weekly usage report."),
        ("anomaly-explainer", "gpt-5", 1, 35_000, "Why did sign-ups drop on Tuesday?"),
        ("schema-documenter", "gpt-4o-mini", 1, 15_000, "Describe the new tables."),
    ),
    "finance": (
        ("invoice-reader", "gemini-2.5-flash", 2, 10_000, "Extract the lines of this invoice."),
        ("expense-auditor", "claude-haiku-4-5", 1, 14_000, "Flag the expenses outside the policy."),
        ("contract-reviewer", "claude-opus-4-5", 1, 40_000, "List the risks in this contract."),
    ),
    "platform": (
        ("incident-helper", "claude-sonnet-4-5", 1, 50_000, "What changed before the outage?"),
        ("test-writer", "gpt-5", 1, 30_000, "Add tests for the export."),
        ("release-notes", "gpt-5-mini", 1, 16_000, "Write the notes of this release."),
    ),
}
_CODING_AGENT_ROWS = (
    ("claude-code", "claude-opus-4-5", 2, 60_000, "Move the billing job to the new queue."),
    ("codex", "gpt-5", 1, 55_000, "Fix the flaky login test."),
    ("gemini-cli", "gemini-2.5-pro", 1, 50_000, "Explain how retries work in this repository."),
)


def _build_agent(team: str, row: tuple[str, str, int, int, str]) -> SampleAgent:
    name, model, runs_per_day, prompt_tokens, task = row
    return SampleAgent(
        name=name,
        team=team,
        provider=_PROVIDERS_BY_PREFIX[model.partition("-")[0]],
        model=model,
        runs_per_day=runs_per_day,
        model_call_range=(1, 3),
        prompt_tokens=prompt_tokens,
        cached_fraction=0.4,
        tools=_TOOLS_BY_TEAM[team],
        tasks=(task,),
        has_customers=team in _CUSTOMER_FACING_TEAMS,
    )


AGENTS = (
    *sample_agents.AGENTS,
    *(_build_agent(team, row) for team, rows in _AGENT_ROWS_BY_TEAM.items() for row in rows),
    *(
        _build_agent("platform", row)._replace(model_call_range=(4, 8), cached_fraction=0.9, developers=DEVELOPERS)
        for row in _CODING_AGENT_ROWS
    ),
)
