"""The fictional tools, customers and busiest agents of the sample history."""

from typing import NamedTuple


class SampleError(NamedTuple):
    error_type: str
    message: str


class SampleTool(NamedTuple):
    name: str
    median_duration_ms: int
    failure_rate: float
    errors: tuple[SampleError, ...]
    result: str


class SampleAgent(NamedTuple):
    name: str
    team: str
    provider: str
    model: str
    runs_per_day: int
    model_call_range: tuple[int, int]  # the minimum and maximum number of model calls in a run
    prompt_tokens: int
    cached_fraction: float
    tools: tuple[SampleTool, ...]
    tasks: tuple[str, ...]
    sub_agent: SampleAgent | None = None  # called in about half of the runs
    upgraded_model: str = ""  # replaces `model` in the last few days
    has_customers: bool = True  # whether each run is for an end user at one of CUSTOMERS
    developers: tuple[str, ...] = ()  # the end users of a coding agent


_TIMEOUT = SampleError("TimeoutError", "no response within 10 s")

SEARCH_WEB = SampleTool(
    name="search_web",
    median_duration_ms=900,
    failure_rate=0.03,
    errors=(_TIMEOUT,),
    result="8 results, the first from 2 days ago",
)
FETCH_PAGE = SampleTool(
    name="fetch_page",
    median_duration_ms=1400,
    failure_rate=0.14,
    errors=(SampleError("HTTPError", "403 Forbidden"), _TIMEOUT),
    result="4,120 words of text",
)
LOOKUP_ORDER = SampleTool(
    name="lookup_order",
    median_duration_ms=120,
    failure_rate=0.02,
    errors=(SampleError("KeyError", "no such order"),),
    result="shipped, 2 items, $84.00",
)
SEARCH_HELP = SampleTool(
    name="search_help_center",
    median_duration_ms=260,
    failure_rate=0.005,
    errors=(_TIMEOUT,),
    result="3 articles",
)
ISSUE_REFUND = SampleTool(
    name="issue_refund",
    median_duration_ms=640,
    failure_rate=0.06,
    errors=(SampleError("PaymentError", "already refunded"),),
    result="refund issued",
)
READ_FILE = SampleTool(
    name="read_file",
    median_duration_ms=15,
    failure_rate=0.01,
    errors=(SampleError("FileNotFoundError", "no such file"),),
    result="212 lines",
)
RUN_TESTS = SampleTool(
    name="run_tests",
    median_duration_ms=8000,
    failure_rate=0.09,
    errors=(SampleError("CalledProcessError", "exit status 2"), _TIMEOUT),
    result="148 passed",
)
RUN_SQL = SampleTool(
    name="run_sql",
    median_duration_ms=700,
    failure_rate=0.07,
    errors=(SampleError("ProgrammingError", 'column "region" does not exist'),),
    result="12 rows",
)

SUMMARIZER = SampleAgent(
    name="summarizer",
    team="research",
    provider="openai",
    model="gpt-4o-mini",
    runs_per_day=0,
    model_call_range=(1, 2),
    prompt_tokens=5000,
    cached_fraction=0,
    tools=(FETCH_PAGE,),
    tasks=("Summarize the sources.",),
)

AGENTS = (
    SampleAgent(
        name="support-bot",
        team="support",
        provider="openai",
        model="gpt-4o-mini",
        runs_per_day=24,
        model_call_range=(2, 4),
        prompt_tokens=2200,
        cached_fraction=0.6,
        tools=(LOOKUP_ORDER, SEARCH_HELP, ISSUE_REFUND),
        tasks=("Where is my order?", "I was charged twice.", "How do I change my delivery address?"),
    ),
    SampleAgent(
        name="research-bot",
        team="research",
        provider="openai",
        model="gpt-4o",
        runs_per_day=8,
        model_call_range=(3, 8),
        prompt_tokens=2600,
        cached_fraction=0.2,
        tools=(SEARCH_WEB, FETCH_PAGE),
        tasks=("Compare three heat pumps for a small flat.", "What changed in battery recycling rules this year?"),
        sub_agent=SUMMARIZER,
    ),
    SampleAgent(
        name="code-reviewer",
        team="platform",
        provider="anthropic",
        model="claude-haiku-4-5",
        runs_per_day=9,
        model_call_range=(3, 6),
        prompt_tokens=7000,
        cached_fraction=0.7,
        tools=(READ_FILE, RUN_TESTS),
        tasks=("Review the change to the billing export.", "Review the retry logic in the mailer."),
        upgraded_model="claude-sonnet-4-5",
        has_customers=False,
    ),
    SampleAgent(
        name="sql-analyst",
        team="data",
        provider="google",
        model="gemini-2.5-flash",
        runs_per_day=8,
        model_call_range=(2, 5),
        prompt_tokens=4000,
        cached_fraction=0,
        tools=(RUN_SQL,),
        tasks=("Revenue by region for last quarter.", "Which plans lose the most customers?"),
    ),
)

# The most active first.
CUSTOMERS = ("acme", "globex", "initech", "umbrella", "hooli", "vandelay", "wonka", "tyrell", "soylent", "stark")
USER_NAMES = ("alex", "kim", "noor", "sam")
