"""Generates sample runs, tagged `sample`, with a daily traffic pattern, steady growth and an occasional looping run."""

from collections.abc import Iterator
from random import Random
from typing import Any

from tracker.common.timestamps import DAY_US, HOUR_US, MINUTE_US, to_datetime
from tracker.demo.company_agents import AGENTS
from tracker.demo.sample_agents import CUSTOMERS, USER_NAMES, SampleAgent, SampleTool

UPGRADED_MODEL_DAYS = 4
LOOP_RATE = 0.006
LOOP_MODEL_CALL_COUNT = 14
RUN_FAILURE_RATE = 0.03
SUB_AGENT_RATE = 0.5
DAILY_GROWTH = 1.025
MIN_GROWTH_FACTOR = 0.2
WEIGHTS_BY_ENVIRONMENT = {"prod": 16, "staging": 3, "dev": 1}

type StepData = dict[str, Any]


def generate_steps(rng: Random, end_us: int, days: int) -> Iterator[StepData]:
    """Yield the steps of every sample agent's runs in the `days` before `end_us`."""
    for hour_us in range(end_us - days * DAY_US - 10 * MINUTE_US, end_us - HOUR_US, HOUR_US):
        hour = to_datetime(hour_us)
        traffic_factor = (1.7 if 8 <= hour.hour < 19 else 0.4) * (0.5 if hour.weekday() > 4 else 1)
        traffic_factor *= max(MIN_GROWTH_FACTOR, DAILY_GROWTH ** ((hour_us - end_us) / DAY_US))
        is_recent = end_us - hour_us < UPGRADED_MODEL_DAYS * DAY_US
        for agent in AGENTS:
            run_count = int(agent.runs_per_day / 24 * traffic_factor + rng.random())
            for _ in range(run_count):
                yield from _RunGenerator(rng, hour_us + rng.randrange(HOUR_US), is_recent).generate_steps(agent)


class _RunGenerator:
    """Generates the steps of one run on a simulated clock."""

    def __init__(self, rng: Random, start_us: int, use_upgraded_model: bool) -> None:
        self.rng = rng
        self.clock_us = start_us
        self.use_upgraded_model = use_upgraded_model
        self.trace_id = f"{rng.getrandbits(128):032x}"

    def generate_steps(self, agent: SampleAgent, parent: StepData | None = None) -> Iterator[StepData]:
        """Yield the steps of `agent`: alternating model calls and tool calls, and last the agent step itself."""
        rng = self.rng
        task = rng.choice(agent.tasks)
        root = self._build_step("agent", agent.name, parent, 0, agent=agent.name, input={"task": task})
        if not parent:
            root.update(self._choose_user_and_tags(agent))
        is_looping = not parent and rng.random() < LOOP_RATE
        call_count = LOOP_MODEL_CALL_COUNT if is_looping else rng.randint(*agent.model_call_range)

        messages: list[dict[str, Any]] = [{"role": "user", "content": task}]
        for call_index in range(call_count - 1):
            tools = [agent.tools[0]] if is_looping else rng.choices(agent.tools, k=rng.choice((1, 1, 1, 2, 3)))
            tool_calls = [
                {
                    "id": f"call_{call_index}{tool_index}",
                    "name": tool.name,
                    "arguments": {"query": task, "page": 1 if is_looping else call_index + tool_index},
                }
                for tool_index, tool in enumerate(tools)
            ]
            yield self._build_model_step(agent, root, call_index, messages, {"content": "", "tool_calls": tool_calls})
            tool_steps = [
                self._build_tool_step(tool, root, call["arguments"], can_fail=not is_looping)
                for tool, call in zip(tools, tool_calls, strict=True)
            ]
            yield from tool_steps
            self.clock_us = max(step["end_us"] for step in tool_steps)
            messages = [
                {"role": "tool", "tool_call_id": call["id"], "content": step.get("output") or step["error_message"]}
                for call, step in zip(tool_calls, tool_steps, strict=True)
            ]

        if agent.sub_agent and rng.random() < SUB_AGENT_RATE:
            yield from self.generate_steps(agent.sub_agent, root)
        output = "Here is what I found, with the details that matter most first."
        yield self._build_model_step(agent, root, call_count, messages, {"content": output})
        root.update(end_us=self.clock_us, output=output)
        if is_looping or rng.random() < RUN_FAILURE_RATE:
            root.update(status="error", error_type="RuntimeError", error_message="no usable answer", output=None)
        yield root

    def _choose_user_and_tags(self, agent: SampleAgent) -> StepData:
        tags = ["sample", f"team:{agent.team}"]
        if agent.developers:
            return {"user": self.rng.choice(agent.developers), "tags": [*tags, "env:dev"]}
        [environment] = self.rng.choices([*WEIGHTS_BY_ENVIRONMENT], [*WEIGHTS_BY_ENVIRONMENT.values()])
        tags.append(f"env:{environment}")
        if environment != "prod" or not agent.has_customers:
            return {"tags": tags}
        [customer] = self.rng.choices(CUSTOMERS, weights=range(len(CUSTOMERS), 0, -1))
        fields = {"user": f"{self.rng.choice(USER_NAMES)}@{customer}.example", "tags": [*tags, f"customer:{customer}"]}
        if agent.team == "support":
            fields["conversation"] = f"{customer}-case-{to_datetime(self.clock_us):%m%d}"
        return fields

    def _build_model_step(
        self, agent: SampleAgent, parent: StepData, call_index: int, messages: object, reply: dict[str, Any]
    ) -> StepData:
        """Return a model step whose prompt grows with `call_index`, and advance the clock to its end."""
        model = agent.upgraded_model if self.use_upgraded_model and agent.upgraded_model else agent.model
        input_tokens = int(agent.prompt_tokens * (1 + 0.35 * call_index) * self.rng.uniform(0.8, 1.2))
        output_tokens = self.rng.randint(40, 160) if "tool_calls" in reply else self.rng.randint(200, 700)
        call = {
            "model": model,
            "provider": agent.provider,
            "usage": {
                "input_tokens": input_tokens,
                "cache_read_tokens": int(input_tokens * agent.cached_fraction) if call_index else 0,
                "output_tokens": output_tokens,
            },
            "definition_tokens": 180 * len(agent.tools),
        }
        duration_ms = 400 + 9 * output_tokens
        output = [{"role": "assistant", **reply}]
        step = self._build_step("model", model, parent, duration_ms, call=call, input=messages, output=output)
        self.clock_us = step["end_us"]
        return step

    def _build_tool_step(self, tool: SampleTool, parent: StepData, arguments: object, can_fail: bool) -> StepData:
        duration_ms = tool.median_duration_ms * self.rng.lognormvariate(0, 0.5)
        step = self._build_step("tool", tool.name, parent, duration_ms, input=arguments)
        if can_fail and self.rng.random() < tool.failure_rate:
            error = self.rng.choice(tool.errors)
            return step | {"status": "error", "error_type": error.error_type, "error_message": error.message}
        return step | {"output": tool.result}

    def _build_step(self, kind: str, name: str, parent: StepData | None, duration_ms: float, **fields: Any) -> StepData:
        start_us = self.clock_us + self.rng.randrange(1000, 9000)
        return {
            "trace_id": self.trace_id,
            "id": f"{self.rng.getrandbits(64):016x}",
            "parent_id": parent["id"] if parent else None,
            "kind": kind,
            "agent": parent["agent"] if parent else None,
            "name": name,
            "start_us": start_us,
            "end_us": start_us + int(duration_ms * 1000),
            **fields,
        }
