"""A seeded workload, checked after every operation against a reference model that is a plain list of calls."""

from dataclasses import dataclass
from datetime import UTC, datetime
from random import Random
from typing import NamedTuple
from zoneinfo import ZoneInfo

import pytest

from runtab.core.money import to_nanos, to_usd
from tests.support.holds import advance_tracker_clock, build_hold_keys, request_hold
from tests.support.steps import as_running, make_agent_step, make_model_step
from tracker.accounts.models import Project, new_version
from tracker.budgets import server_heartbeat
from tracker.ledger import expiry
from tracker.ledger.verify import find_mismatches
from tracker.usage import rollups

pytestmark = pytest.mark.slow

ZONE = ZoneInfo("America/New_York")
# A strftime format that is equal for all times in one period.
PERIOD_FORMATS = {"hour": "%F %H %z", "day": "%F", "week": "%G %V", "month": "%Y %m", "total": "", "run": ""}


class Usage(NamedTuple):
    input_tokens: int = 0
    output_tokens: int = 0


NO_USAGE = Usage()


class Balance(NamedTuple):
    spent: int
    held: int


@dataclass
class Call:
    step: dict
    run_agent: str
    billed_at: datetime
    held: Usage
    spent: Usage = NO_USAGE
    state: str = "held"  # then expired, released or settled


def compute_amount(budget, usage):
    if budget["unit"] == "usd":
        return usage.input_tokens * 2500 + usage.output_tokens * 10_000
    return sum(usage)


def get_partition_key(budget, call):
    """Return the key of the partition that counts `call`, or None if `budget` does not cover it."""
    is_per_run = budget["period"] == "run"
    counts_whole_run = budget["agent"] == call.run_agent or (is_per_run and budget["agent"] in (None, "*"))
    agent = call.run_agent if counts_whole_run else call.step["agent"]
    user = call.step["user"]
    if budget["agent"] not in (None, "*", agent):
        return None
    if budget["user"] and not (user and budget["user"] in ("*", user)):
        return None
    period = call.step["trace_id"] if is_per_run else call.billed_at.strftime(PERIOD_FORMATS[budget["period"]])
    return period, budget["agent"] and agent, budget["user"] and user


def get_local_time():
    return datetime.now(UTC).astimezone(ZONE)


class Simulation:
    """Applies random operations to both the tracker and the reference model."""

    def __init__(self, api, clock, random):
        self.api = api
        self.clock = clock
        self.random = random
        self.budgets = []
        self.calls = []
        self.runs = []
        self.seen_statuses = set()

    def sample_calls(self, *states):
        calls = [call for call in self.calls if call.state in states]
        return self.random.sample(calls, min(len(calls), self.random.randint(1, 3)))

    def make_call(self):
        random = self.random
        if not self.runs or random.random() < 0.2:
            self.runs.append(make_agent_step(random.choice("ab"), user=random.choice([None, "x", "y"])))
            self.api.send(as_running(self.runs[-1]))
        run = random.choice(self.runs[-3:])
        usage = Usage(random.randint(1, 2000), random.randint(1, 1000))
        start_us = int(get_local_time().timestamp() * 10**6)
        step = make_model_step(run, *usage, agent=random.choice("ab"), user=run["user"], start_us=start_us)
        return Call(step=step, run_agent=run["agent"], billed_at=get_local_time(), held=usage)

    def compute_balance(self, budget, partition_key):
        calls = [call for call in self.calls if get_partition_key(budget, call) == partition_key]
        return Balance(
            spent=sum(compute_amount(budget, call.spent) for call in calls),
            held=sum(compute_amount(budget, call.held) for call in calls if call.state == "held"),
        )

    def compute_balances(self, budget):
        partition_keys = {get_partition_key(budget, call) for call in self.calls} - {None}
        return [self.compute_balance(budget, partition_key) for partition_key in partition_keys]

    def predict_status(self, call):
        status = "granted"
        for budget in self.budgets:
            partition_key = get_partition_key(budget, call)
            if budget["action"] != "stop" or not partition_key:
                continue
            balance = self.compute_balance(budget, partition_key)
            needed = compute_amount(budget, call.held)
            if balance.spent + needed > budget["limit"]:
                return "refused"
            if balance.spent + balance.held + needed > budget["limit"]:
                status = "wait"
        return status

    def request_new_hold(self):
        call = self.make_call()
        expected = self.predict_status(call)
        assert request_hold(self.api, call.step, run_agent=call.run_agent, ttl_s=6)["status"] == expected
        self.seen_statuses.add(expected)
        if expected == "granted":
            self.calls.append(call)

    def repeat_requests(self):
        for call in self.sample_calls("held", "settled"):
            assert request_hold(self.api, call.step)["status"] == ("granted" if call.state == "held" else "refused")

    def settle_calls(self):
        """Settle in any order, including after expiry, and sometimes for more than the hold."""
        calls = self.sample_calls("held", "expired")
        for call in calls:
            call.spent = Usage(call.held.input_tokens, self.random.randint(0, call.held.output_tokens + 100))
            call.step["call"]["usage"]["output_tokens"] = call.spent.output_tokens
            call.state = "settled"
        self.api.send(*(call.step for call in calls))

    def resend_steps(self):
        calls = self.sample_calls("settled")
        self.api.send(*(self.random.choice([call.step, as_running(call.step)]) for call in calls))

    def spend_without_hold(self):
        call = self.make_call()
        call.spent = call.held
        call.state = "settled"
        self.calls.append(call)
        self.api.send(call.step)

    def release_holds(self):
        for call in self.sample_calls("held"):
            self.api.post("/holds/release", build_hold_keys(call.step))
            call.state = "released"

    def expire_holds(self):
        renewed_calls = self.sample_calls("held")
        advance_tracker_clock(self.api, self.clock, 12, renewing=[call.step for call in renewed_calls])
        for call in self.calls:
            if call.state == "held" and call not in renewed_calls:
                call.state = "expired"
                call.spent = call.held

    def simulate_outage(self):
        self.clock.shift(self.random.choice([600, 1800, 3600]))
        server_heartbeat.record_heartbeat()
        expiry.expire_holds_and_approvals()
        rollups.merge_pending_deltas()

    def create_budget(self):
        random = self.random
        fields = {
            "agent": random.choice([None, "*", "a"]),
            "user": random.choice([None, None, "*", "x"]),
            "period": random.choice(list(PERIOD_FORMATS)),
            "action": "alert" if len(self.budgets) == 2 else "stop",
            random.choice(["limit_usd", "limit_tokens"]): 1,
        }
        fields["sub_agents"] = fields["agent"] != "*"  # otherwise one call would count in two partitions
        self.budgets.append(self.api.post("/budgets", fields))
        return self.budgets[-1]

    def set_limit(self):
        random = self.random
        if len(self.budgets) < 5 and (not self.budgets or random.random() < 0.7):
            budget = self.create_budget()
        else:
            budget = random.choice(self.budgets)
        max_spent = max((balance.spent for balance in self.compute_balances(budget)), default=0)
        limit = max_spent // random.choice([1, 1, 2]) + compute_amount(budget, Usage(1000, 500)) * random.randint(1, 6)
        budget["limit"] = limit
        fields = {"limit_usd": to_usd(limit)} if budget["unit"] == "usd" else {"limit_tokens": limit}
        self.api.patch(f"/budgets/{budget['id']}", fields)

    def assert_balances_match(self, budget):
        parse_amount = to_nanos if budget["unit"] == "usd" else int
        periods = self.api.get(f"/budgets/{budget['id']}/periods")["results"]
        reported = [Balance(parse_amount(period["spent"]), parse_amount(period["held"])) for period in periods]
        expected = sorted(balance for balance in self.compute_balances(budget) if balance.spent)
        assert sorted(balance for balance in reported if balance.spent) == expected


# The days before daylight saving time ends, which also ends a month and a week, and before it starts.
@pytest.mark.parametrize("start_date", [(2026, 10, 31), (2026, 3, 7)])
@pytest.mark.parametrize("seed", range(3))
def test_holds_and_counters_agree_with_the_reference_model(api, clock, start_date, seed):
    Project.objects.update(time_zone=ZONE.key, policy_version=new_version())
    clock.move_to(datetime(*start_date, 21, 50, tzinfo=ZONE).timestamp())
    random = Random(f"{start_date} {seed}")
    simulation = Simulation(api, clock, random)
    operations = [
        *[simulation.request_new_hold] * 9,
        *[simulation.settle_calls, simulation.simulate_outage, simulation.set_limit] * 2,
        simulation.repeat_requests,
        simulation.resend_steps,
        simulation.spend_without_hold,
        simulation.release_holds,
        simulation.expire_holds,
    ]
    simulation.set_limit()
    for _ in range(9):
        for operation in random.sample(operations, len(operations)):
            operation()
            simulation.assert_balances_match(random.choice(simulation.budgets))
    assert simulation.seen_statuses == {"granted", "wait", "refused"}
    assert get_local_time().utcoffset() != datetime(*start_date, tzinfo=ZONE).utcoffset()
    assert not list(find_mismatches())
